"""Rules for products, convolutions, pooling, resampling, recurrences and attention."""

import functools
import itertools
import math

import numpy as np

from tests.random_graphs.bounds import ARITHMETIC, between, either, moved, product
from tests.random_graphs.reference.elementwise import sigmoid, tanh, where
from tests.random_graphs.reference.movement import concat, transpose
from tests.random_graphs.reference.reductions import picked, softmax
from tests.random_graphs.reference.rules import along, integers, rule


@rule("MatMul")
def matmul(a, b, independent=False):
    # What the run did not show may be the weights of an attention, unless it is a recurrent state.
    return product(np.matmul, a if a.exact or independent else a.flushable(), b, a.shape[-1], independent)


def biased(y, bias):
    return y if bias is None else y + bias


@rule("Gemm")
def gemm(a, b, c=None, alpha=1.0, beta=1.0, transA=0, transB=0):
    a = transpose(a) if transA else a
    y = matmul(a, transpose(b) if transB else b) * alpha
    return biased(y, c and c * beta)


@rule("Einsum")
def einsum(a, b, equation):
    left, right, kept = equation.replace("->", ",").split(",")
    sizes = dict(zip(left, a.shape, strict=True)), dict(zip(right, b.shape, strict=True))
    summed = [[side.get(letter, 1) for side in sizes] for letter in {*left, *right} - {*kept}]
    result = product(functools.partial(np.einsum, equation), a, b, math.prod(map(max, summed)))
    # An axis that only one side has may be summed before an infinity multiplies it, or after.
    is_open = not (a.finite and b.finite) and any(first != second for first, second in summed)
    return result.forgotten(np.bool_(is_open))


class Window:
    """The attributes that convolutions and poolings share."""

    def __init__(self, kernel_shape, strides=None, dilations=None, pads=None, auto_pad=None):
        rank = len(kernel_shape)
        self.kernel = np.array(kernel_shape)
        self.count = math.prod(kernel_shape)
        self.strides = np.array(strides or [1] * rank)
        self.dilations = np.array(dilations or [1] * rank)
        self.span = (self.kernel - 1) * self.dilations + 1
        self.pads = np.array(pads or [0] * 2 * rank).reshape(2, rank)
        self.auto_pad = auto_pad

    def pad_evenly(self, amounts):
        self.pads = np.array([amounts // 2, amounts - amounts // 2])[
            :: 1 if self.auto_pad == "SAME_UPPER" else -1
        ]

    def fit(self, image, ceil_mode=0):
        """Finds the sizes of the result."""
        image = np.array(image)
        if self.auto_pad:
            self.pad_evenly(((-(-image // self.strides) - 1) * self.strides + self.span - image).clip(0))
        room = image + self.pads.sum(0) - self.span
        self.sizes = (-(-room // self.strides) if ceil_mode else room // self.strides) + 1
        if ceil_mode:
            self.sizes -= (self.sizes - 1) * self.strides >= image + self.pads[0]
        return self

    def taps(self, sizes):
        """For each tap, its index in the weights and the pixels of the padded image that it meets."""
        axes = zip(*(a.tolist() for a in (self.kernel, self.dilations, self.strides, sizes)), strict=True)
        choices = [[(k, slice(k * d, k * d + n * s, s)) for k in range(kernel)] for kernel, d, s, n in axes]
        for choice in itertools.product(*choices):
            tap, pixels = zip(*choice, strict=True)
            yield (..., *tap), (..., *pixels)

    def slide(self, array, padding=0, beyond=0):
        """Each tap's index and what it reads. With `ceil_mode`, a window may reach beyond the padding."""
        image = array.shape[-len(self.kernel) :]
        sizes = image + self.pads.sum(0)
        padded = np.full((*array.shape[: -len(image)], *(sizes + self.strides)), beyond, np.float64)
        padded[..., *map(slice, sizes)] = padding
        padded[..., *map(slice, self.pads[0], self.pads[0] + image)] = array
        return [(tap, padded[pixels]) for tap, pixels in self.taps(self.sizes)]


def mix(weights, image):
    """(group, output, input) weights times a (batch, group, input, ...) image."""
    pixels = image.reshape(*image.shape[:3], math.prod(image.shape[3:]))
    mixed = weights * pixels if weights.shape[-1] == 1 else np.ascontiguousarray(weights) @ pixels
    return mixed.reshape(*mixed.shape[:3], *image.shape[3:])


def in_groups(array, axis, groups):
    return array.reshape(*array.shape[:axis], groups, array.shape[axis] // groups, *array.shape[axis + 1 :])


def mixes_taps(weights):
    """Whether a convolution is large enough that it may take Winograd's method."""
    return weights.dtype.kind == "f" and min(weights.shape[:2]) >= 4 and math.prod(weights.shape[2:]) > 1


def convolved(contract, x, weights, bias, group, count):
    def grouped(image, filters):
        return contract(in_groups(image, 1, group), in_groups(filters, 0, group))

    # Winograd's method mixes the taps, so an input that meets a small weight is rounded as with a usual one.
    y = product(
        grouped, x, weights, count, least_weight=np.abs(weights.low).mean() / 2 if mixes_taps(weights) else 0
    )
    if np.isinf(x.low).any():  # Merging branches changes which infinities cancel, as the rule for Add says.
        y = y.forgotten(np.isnan(y.low) & (grouped(np.isnan(x.low), np.ones(weights.shape)) == 0))
    y = y.reshape(y.shape[0], y.shape[1] * y.shape[2], *y.shape[3:])
    return biased(y, bias and along(1, bias, y))


@rule("Conv")
def convolution(x, weights, bias=None, group=1, **options):
    window = Window(**{"kernel_shape": weights.shape[2:]} | options).fit(x.shape[2:])

    def contract(image, filters):
        return functools.reduce(
            np.ndarray.__iadd__, (mix(filters[tap], read) for tap, read in window.slide(image))
        )

    return convolved(contract, x, weights, bias, group, math.prod(weights.shape[1:]))


@rule("ConvTranspose")
def transposed_convolution(x, weights, bias=None, group=1, output_padding=0, **options):
    window, image = Window(**options), np.array(x.shape[2:])
    sizes = (image - 1) * window.strides + window.span + output_padding
    if window.auto_pad:
        window.pad_evenly(sizes - image * window.strides)

    def contract(pixels, filters):
        y = np.zeros((len(pixels), group, filters.shape[2], *sizes))
        for tap, written in window.taps(image):
            y[written] += mix(filters[tap].swapaxes(1, 2), pixels)
        return y[..., *map(slice, window.pads[0], sizes - window.pads[1])]

    return convolved(contract, x, weights, bias, group, x.shape[1] // group * window.count)


@rule("MaxPool")
def max_pool(x, ceil_mode=0, **options):
    window = Window(**options).fit(x.shape[2:], ceil_mode)

    def pick(array):
        return functools.reduce(np.maximum, (read for _, read in window.slide(array, -np.inf, -np.inf)))

    return picked(x, pick)


@rule("AveragePool")
def average_pool(x, ceil_mode=0, count_include_pad=0, **options):
    window = Window(**options).fit(x.shape[2:], ceil_mode)

    def add_up(array, padding=0):
        return sum(read for _, read in window.slide(array, padding))

    return x.summed(add_up, window.count) / add_up(np.ones(x.shape[2:]), count_include_pad)


def cubic(distance):
    near = (1.25 * distance - 2.25) * distance**2 + 1
    far = -0.75 * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance < 1, near, far * (distance < 2))


def interpolated(x, axis, positions, mode):
    """A position is rounded, which moves weight to any pixel within reach, however large that pixel is."""
    size, reach = x.shape[axis], 2 if mode == "cubic" else 1
    pixels = np.arange(-reach - 1, size + reach + 1)
    distances = np.abs(positions[:, None] - pixels)
    edges = np.eye(size)[pixels.clip(0, size - 1)]
    weights = (cubic(distances) if mode == "cubic" else (1 - distances).clip(0)) @ edges
    near = (distances <= reach + 1e-4) @ edges
    error = near * (size + reach) * ARITHMETIC * x.format.rounding

    def contract(image, matrix):
        return np.moveaxis(np.tensordot(matrix, image, (1, axis)), 0, axis)

    # What is not finite may meet a weight of zero, or be skipped.
    x = x.forgotten(~np.isfinite(x.low))
    known = moved(functools.partial(np.where, np.isfinite(x.high - x.low)), x, x.like(0))
    y = product(contract, known, between(weights - error, weights + error, dtype=x.dtype), 2 * reach)
    return y.forgotten(contract(np.isinf(x.high - x.low) * 1.0, near) > 0)


@rule("Resize")
def resize(
    x, roi=None, scales=None, sizes=None, mode="nearest", nearest_mode="round_prefer_floor", **options
):
    sizes = integers(scales.low * x.shape if sizes is None else sizes)
    for axis, (old, new) in enumerate(zip(x.shape, sizes, strict=True)):
        if axis < 2 and old == new:
            continue
        index = np.arange(new)
        positions = {
            "half_pixel": (index + 0.5) * old / new - 0.5,
            "asymmetric": index * old / new,
            "align_corners": index * (old - 1) / max(new - 1, 1),
        }[options.get("coordinate_transformation_mode", "half_pixel")]
        if mode != "nearest":
            x = interpolated(x, axis, positions, mode)
            continue
        # Unless the scale is given, a tie is a matter of rounding.
        ties = [positions + shift for shift in ([0] if scales else [-1e-4, 1e-4])]
        nearest = [np.floor(tie) if nearest_mode == "floor" else np.ceil(tie - 0.5) for tie in ties]
        x = functools.reduce(
            either, [x[*[slice(None)] * axis, integers(n).clip(0, old - 1)] for n in nearest]
        )
    return x


def gates(x, count):
    size = x.shape[-1] // count
    return [x[..., index * size : (index + 1) * size] for index in range(count)]


def rnn_cell(fed, recall, h, c):
    return tanh(fed + recall(h)), c


def lstm_cell(fed, recall, h, c):
    sums = fed + recall(h)
    entering, leaving, kept, _ = gates(sigmoid(sums), 4)
    c = kept * c + entering * tanh(gates(sums, 4)[3])
    return leaving * tanh(c), c


def gru_cell(fed, recall, h, c, linear_before_reset):
    recalled = recall(h)
    update, reset, _ = gates(sigmoid(fed + recalled), 3)
    memory = reset * gates(recalled, 3)[2] if linear_before_reset else gates(recall(reset * h), 3)[2]
    new = tanh(gates(fed, 3)[2] + memory)
    return (1 - update) * new + update * h, c


def recurrence(
    cell, x, weights, recurrent, bias=None, lengths=None, first=None, *, direction, hidden_size, **flags
):
    def one_way(way, backwards):
        biases = gates(bias[way], 2) if bias else [None, None]
        fed, matrix = biased(matmul(x, transpose(weights[way])), biases[0]), transpose(recurrent[way])

        def recall(h):
            return biased(matmul(h, matrix, independent=True), biases[1])

        c = x.like(np.zeros((x.shape[1], hidden_size)))
        h, states = first[way] if first else c, {}
        for step in range(x.shape[0])[:: -1 if backwards else 1]:
            h, c = cell(fed[step], recall, h, c, **flags)
            states[step] = h[None, None]
        none = x.like(np.zeros((0, 1, *h.shape)))
        return concat(none, *(states[step] for step in sorted(states)), axis=0), h[None]

    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    sequences, lasts = zip(*itertools.starmap(one_way, enumerate(ways)), strict=True)
    return concat(*sequences, axis=1), concat(*lasts, axis=0)


for op, cell in {"RNN": rnn_cell, "LSTM": lstm_cell, "GRU": gru_cell}.items():
    rule(op)(functools.partial(recurrence, cell))


@rule("Attention")
def attention(query, key, value, mask=None, past_key=None, past_value=None, is_causal=0, scale=None):
    past = past_key.shape[2] if past_key else 0
    present = [concat(past_key, key, axis=2), concat(past_value, value, axis=2)] if past_key else [key, value]
    key, value = (x.moved(lambda array: array.repeat(query.shape[1] // array.shape[1], 1)) for x in present)
    scores = matmul(query, transpose(key, (0, 1, 3, 2))) * (scale or query.shape[-1] ** -0.5)
    if mask:
        bias = where(mask, scores.like(0), scores.like(-np.inf)) if mask.dtype == bool else mask
        # A mask that is shorter than the keys hides the rest.
        if 1 < bias.shape[-1] < scores.shape[-1]:
            hidden = np.full((*bias.shape[:-1], scores.shape[-1] - bias.shape[-1]), -np.inf)
            bias = concat(bias, scores.like(hidden), axis=-1)
        scores += bias
    if is_causal:
        scores += np.where(np.tri(*scores.shape[2:], past), 0, -np.inf)
    # ONNX gives zeros where all keys are masked, and does not say whether infinite scores count as masked.
    weights = softmax(scores, -1).forgotten((scores.low == -np.inf).all(-1, keepdims=True))
    return matmul(weights, value), *present
