"""Interval arithmetic that allows for rounding: what each element of a tensor may be, if it is right.

Every operation widens its result in proportion to the magnitudes that went into that element, so a large
value elsewhere in the tensor excuses nothing. The two ends are kept in float64, and they also say where
non-finite values belong:

| Low, high   | The element                                                                |
|-------------|----------------------------------------------------------------------------|
| finite      | must be finite, and between them                                           |
| inf, inf    | must be that infinity                                                      |
| finite, inf | may have overflowed, but is no NaN                                         |
| NaN, NaN    | must be NaN                                                                |
| -inf, inf   | is unknown, and may be NaN too: rounding decides, or ONNX does not say     |
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

# The errors allowed, in roundings.
ARITHMETIC = 4  # A fusion may multiply by a reciprocal, or take factors in another order.
FUNCTION = 16  # Exp, Tanh and their like are approximations.
# From here on float32 holds only whole numbers.
ROUNDING_OFFSET = 2.0**23


def summing(count):
    """The roundings allowed to a sum, relative to the sum of its terms' magnitudes.

    Each addition may round at the size of the total, and equal terms all round the same way. The allowance
    stops growing at one block, since a longer sum has to be taken in blocks.
    """
    return 16 + min(count, 256)


def drifting(count):
    """Further roundings of a product's result. Up to 8,192 terms, the engine adds them in one chain."""
    return max(count - 256, 0) if count <= 8192 else 0


class Format(NamedTuple):
    rounding: float  # The relative error of one rounding.
    tiny: float  # The spacing of subnormal numbers.
    largest: float


HALF = Format(2.0**-11, 2.0**-24, 65504.0)
SINGLE = Format(2.0**-24, 2.0**-149, float(np.finfo(np.float32).max))
# ONNX's attributes are float32, so the constants of a pattern that becomes an operator are no finer.
DOUBLE = Format(2.0**-26, 2.0**-1074, float(np.finfo(np.float64).max))


@dataclass(frozen=True, eq=False)
class Bounds:
    low: np.ndarray
    high: np.ndarray
    dtype: np.dtype
    # Sums and products of whole numbers are whole, however they are ordered and rounded.
    made_of_whole: bool = False
    # The depth of the product that it comes from, whose sum may start from whatever is added to it.
    depth: int = 0

    __array_ufunc__ = None

    @classmethod
    def of(cls, array, dtype=None):
        array = np.asarray(array)
        value = array.astype(np.float64)
        return cls(value, value, array.dtype if dtype is None else np.dtype(dtype))

    @property
    def shape(self):
        return self.low.shape

    @property
    def rank(self):
        return self.low.ndim

    @property
    def format(self):
        """Of its arithmetic, which for float16 is float32."""
        return DOUBLE if self.dtype == np.float64 else SINGLE

    @property
    def exact(self):
        """Whether the values were given or seen, rather than computed."""
        return self.low is self.high

    @functools.cached_property
    def whole(self):
        if self.made_of_whole or self.dtype.kind != "f":
            return True
        if not self.exact or (self.low.size and self.low.item(0) % 1 > 0):
            return False
        return not (np.abs(self.low - np.rint(self.low)) > 0).any()

    @property
    def unknown(self):
        return (self.low == -np.inf) & (self.high == np.inf)

    @functools.cached_property
    def finite(self):
        return bool(np.isfinite(self.low if self.exact else self.high - self.low).all())

    @property
    def maybe_nan(self):
        return self.unknown | np.isnan(self.low)

    def like(self, value):
        return value if isinstance(value, Bounds) else Bounds.of(value, self.dtype)

    def moved(self, function):
        """For a function that only moves or picks elements."""
        return moved(function, self)

    def __getitem__(self, index):
        return self.moved(lambda array: array[index])

    def reshape(self, *shape):
        return self.moved(lambda array: array.reshape(*shape))

    def tightened(self):
        """Without the fractions that whole numbers cannot have."""
        if self.exact or not self.made_of_whole:
            return self
        return replace(self, low=np.ceil(self.low), high=np.floor(self.high))

    def forgotten(self, where):
        """Unknown at those elements."""
        if not np.any(where):
            return self
        return replace(self, low=np.where(where, -np.inf, self.low), high=np.where(where, np.inf, self.high))

    def widened(self, roundings, format=None):
        """By a relative error, which changes no sign, no zero and no infinity."""
        format = format or self.format
        relative, absolute = roundings * format.rounding, roundings * format.tiny / 2

        def slack(end):
            size = np.abs(end) if self.finite else np.minimum(np.abs(end), 1e300)
            return np.minimum(size * relative + absolute, size)

        below = slack(self.low)
        above = below if self.exact else slack(self.high)
        return Bounds(self.low - below, self.high + above, self.dtype, self.whole, self.depth)

    def overflowing(self, largest):
        """What passes the largest number may become infinite. A fusion may also have kept it finite."""
        over, under = self.high > largest, self.low < -largest
        if not (over.any() or under.any()):
            return self
        return replace(self, low=np.where(under, -np.inf, self.low), high=np.where(over, np.inf, self.high))

    def flushable(self):
        """For a power that is only a weight or a gate, and may count as 0 where it is nearly subnormal."""
        faint = (self.low > 0) & (self.low < self.format.tiny * 2**24)
        return replace(self, low=np.where(faint, 0, self.low)) if faint.any() else self

    def rounded(self, roundings=ARITHMETIC):
        return self.widened(roundings).overflowing(self.format.largest) if self.dtype.kind == "f" else self

    def rising(self, function):
        """For a function that never falls, and is computed without error."""
        low = np.asarray(function(self.low))
        return between(low, low if self.exact else function(self.high), self)

    def approximated(self, function):
        """For a function that never falls, and is approximated at an argument that was itself rounded."""
        return self.widened(ARITHMETIC).rising(function).rounded(FUNCTION)

    def clipped(self, least=-np.inf, most=np.inf):
        return self.rising(lambda array: np.minimum(np.maximum(array, least), most))

    def summed(self, add_up, count):
        """`add_up` takes sums of at most `count` elements of an array."""
        terms = self.widened(summing(count)) if self.dtype.kind == "f" else self
        low, high = add_up(terms.low), add_up(terms.high)
        largest = self.format.largest
        if (np.maximum(terms.high, -terms.low) > largest / max(count, 1)).any():
            # The terms of one sign may come first.
            low = np.where(add_up(np.minimum(terms.low, 0)) < -largest, low - np.inf, low)
            high = np.where(add_up(np.maximum(terms.high, 0)) > largest, high + np.inf, high)
        return between(low, high, dtype=self.dtype, whole=self.whole)

    def __neg__(self):
        high = -self.low
        return replace(self, low=high if self.exact else -self.high, high=high)

    def __abs__(self):
        if self.exact:
            return self.rising(np.abs)
        return between(
            np.maximum(np.maximum(self.low, -self.high), 0), np.maximum(self.high, -self.low), self
        )

    def __add__(self, other):
        other = self.like(other)
        result = _sum(self._as_term_beside(other), other._as_term_beside(self)).rounded()
        # Graphs add such an offset for the sake of its rounding, so that must be IEEE's and no other.
        for offset in (self, other):
            if self.dtype == np.float32 and offset.exact and (np.abs(offset.low) >= ROUNDING_OFFSET).any():
                strict = _sum(self, other).rising(lambda array: array.astype(np.float32).astype(np.float64))
                swamps = (np.abs(offset.low) >= ROUNDING_OFFSET) & np.isfinite(strict.high - strict.low)
                result = moved(functools.partial(np.where, swamps), strict, result)
        return replace(result, made_of_whole=self.whole and other.whole, depth=max(self.depth, other.depth))

    def _as_term_beside(self, other):
        if self.dtype.kind != "f":
            return self
        if other.depth:
            return self.widened(summing(other.depth) + drifting(other.depth))
        # A fusion may multiply a number out, as when (x + 3) / 6 becomes x / 6 + 0.5.
        return self.widened(ARITHMETIC) if self.low.size == 1 else self

    def __sub__(self, other):
        return self + -self.like(other)

    def __rsub__(self, other):
        return -self + other

    def __mul__(self, other):
        other = self.like(other)
        a, b = (abs(self), abs(self)) if other is self else (self, other)
        result = at_corners(np.multiply, a, b).rounded()
        return replace(result, made_of_whole=a.whole and b.whole, depth=max(a.depth, b.depth))

    def __truediv__(self, other):
        other = self.like(other)
        quotient = replace(at_corners(np.divide, self, other).rounded(), depth=self.depth)
        return quotient if other.exact else quotient.forgotten((other.low <= 0) & (other.high >= 0))

    def __rtruediv__(self, other):
        return self.like(other) / self

    __radd__ = __add__
    __rmul__ = __mul__


def between(low, high, *operands, dtype=None, whole=False):
    """The result of an elementwise operation: unknown where an operand is, or where one end alone is NaN."""
    low, high = np.asarray(low), np.asarray(high)
    result = Bounds(low, high, operands[0].dtype if dtype is None else np.dtype(dtype), whole)
    if (low <= high).all() and all(operand.finite for operand in operands):
        return result
    lost = ~(low <= high) & ~(np.isnan(low) & np.isnan(high))
    return result.forgotten(functools.reduce(np.logical_or, [x.unknown for x in operands], lost))


def _sum(a, b):
    return between(a.low + b.low, a.high + b.high, a, b)


def moved(function, *tensors):
    low = np.asarray(function(*(x.low for x in tensors)))
    if all(x.exact for x in tensors):
        return Bounds(low, low, tensors[0].dtype)
    high = np.asarray(function(*(x.high for x in tensors)))
    return Bounds(low, high, tensors[0].dtype, all(x.whole for x in tensors), tensors[0].depth)


def ends(x):
    return [x.low] if x.exact else [x.low, x.high]


def at_corners(function, a, b):
    """For a function that is monotonic in each operand."""
    corners = [function(left, right) for left in ends(a) for right in ends(b)]
    return between(functools.reduce(np.fmin, corners), functools.reduce(np.maximum, corners), a, b)


def either(a, b):
    return between(np.fmin(a.low, b.low), np.maximum(a.high, b.high), a, b, whole=a.whole and b.whole)


class _Factor:
    """An operand of a product, as a middle and a radius. Its size and radius leave out what is not finite."""

    def __init__(self, x):
        self.middle = x.low if x.exact else x.low / 2 + x.high / 2
        self.radius = 0.0 if x.exact else x.high / 2 - x.low / 2
        self.size = np.abs(self.middle)
        self.unbounded = self.infinite = np.False_
        if not x.finite:
            self.unbounded = (np.isinf(x.low) | np.isinf(x.high)) & (x.low != x.high)
            self.middle = np.where(self.unbounded, 0, self.middle)
            self.infinite = np.isinf(self.middle)
            self.size, self.radius = (np.nan_to_num(a, posinf=0) for a in (self.size, self.radius))

    @property
    def signless(self):
        return (self.radius > 0) & (self.size <= self.radius)


def product(contract, a, b, count, independent=False, least_weight=0.0):
    """`contract` takes sums of `count` products of two arrays' elements, as `np.matmul` does.

    With `independent`, the errors that `a` brings are taken to add up as a root of squares. That is no bound,
    but the worst case grows without limit in a recurrence. For the errors, an element of `b` that is not zero
    counts as `least_weight` at least.
    """
    left, right = _Factor(a), _Factor(b)
    if least_weight:
        right.size = np.maximum(right.size, (right.size > 0) * least_weight)
    rounding = a.format.rounding if a.dtype.kind == "f" else 0
    error = summing(count) * rounding
    middle = contract(left.middle, right.middle)
    if independent and not a.exact:
        radius = contract(error * left.size, right.size) + contract(left.radius**2, right.size**2) ** 0.5
    else:
        radius = contract(left.radius + error * left.size, right.size)
    if not b.exact:
        radius = radius + contract(left.size + left.radius, right.radius)
    lost = radius > error * a.format.largest if error else np.False_
    radius = radius + (radius > 0) * (count * a.format.tiny)
    if drifting(count):
        radius = radius + np.nan_to_num(np.abs(middle), posinf=0) * (drifting(count) * rounding)
    if not (a.finite and b.finite):
        pairs = [
            (left.unbounded, np.True_),
            (np.True_, right.unbounded),
            (left.infinite, right.signless),
            (left.signless, right.infinite),
        ]
        for these, those in pairs:
            if these.any() and those.any():
                lost = lost | (contract(these * np.ones(a.shape), those * np.ones(b.shape)) > 0)
    result = between(middle - radius, middle + radius, dtype=a.dtype, whole=a.whole and b.whole)
    return replace(result.forgotten(lost), depth=count)
