"""What the random graphs are fed: normal values, or the kinds of data on which shortcuts go wrong.

Each function changes an array of normal values, in float64. It gets the builder for its random numbers
and for the graph's float type.
"""

import numpy as np


def region(b, shape):
    """Indexes a hole, the tail of a sequence, the padding around an image, or scattered elements."""
    kind = b.choice(["hole", "hole", "tail", "padding", "scattered"])
    if kind == "scattered" or not shape:
        return b.numpy.random(shape) < b.choice([0.02, 0.5])
    inside = np.zeros(shape, bool)
    # Every channel of an image has the same region.
    axes = range(2, len(shape)) if len(shape) > 2 and b.chance(0.8) else [b.randrange(len(shape))]
    index = [slice(None)] * len(shape)
    for axis in axes:
        size = shape[axis]
        start = b.randint(size // 8, size // 2)
        index[axis] = slice(start, None if kind == "tail" else start + b.randint(size // 3, size // 2) + 1)
    inside[tuple(index)] = True
    return ~inside if kind == "padding" else inside


def spots(b, shape):
    """Indexes a few elements, or a region."""
    if b.chance(0.3):
        return region(b, shape)
    chosen = np.zeros(shape, bool)
    chosen.flat[b.numpy.integers(0, chosen.size, b.randint(1, 3))] = True
    return chosen


def masked(b, x):
    return np.where(region(b, x.shape), 0, x)


def with_outliers(b, x):
    factor = b.choice([30, 300] if b.float == np.float16 else [8, 50, 1e3, 1e5, 1e9])
    return np.where(spots(b, x.shape), x * factor, x)


def whole(b, x):
    """Masks, counts, and pixels with flat areas."""
    x = b.choice([np.ones_like(x), np.rint(x * 2), np.rint(np.abs(x) * (5 if b.float == np.float16 else 80))])
    return np.where(region(b, x.shape), b.choice([0, 0, 7]), x)


def non_finite(b, x):
    return np.where(spots(b, x.shape), b.choice([np.nan, np.nan, np.inf, -np.inf]), x)


def far_from_zero(b, x):
    """Whatever takes the mean off cancels."""
    return x + b.choice([20, 200] if b.float == np.float16 else [100, 1e4]) * b.choice([1, -1])


def scaled(b, x):
    """Squares and products leave the type's range, or come out subnormal."""
    return x * b.choice(
        [1e-3, 40, 300] if b.float == np.float16 else [1e-39, 1e-20, 1e-6, 40, 1e6, 1e18, 1e30]
    )


KINDS = [masked, with_outliers, whole, non_finite, far_from_zero, scaled]
