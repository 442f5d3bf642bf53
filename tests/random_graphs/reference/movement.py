"""Rules for operators that move elements or make sizes."""

import functools
import math

import numpy as np

from tests.random_graphs.bounds import Bounds, moved
from tests.random_graphs.reference.rules import RULES, integers, rule


@rule("Reshape")
def reshape(x, shape, allowzero=0):
    sizes = integers(shape).tolist()
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(sizes)])


@rule("Gather")
def gather(x, indices, axis=0):
    # An empty result reads nothing, so no index is checked.
    return x.moved(lambda array: array.take(integers(indices), axis, mode="raise" if array.size else "clip"))


@rule("Squeeze")
def squeeze(x, axes=None):
    return x.moved(lambda array: array.squeeze(None if axes is None else tuple(integers(axes))))


@rule("Slice")
def slicing(x, starts, ends, axes, steps=None):
    index = [slice(None)] * x.rank
    steps = np.ones(axes.shape) if steps is None else steps
    for start, end, axis, step in zip(*map(integers, (starts, ends, axes, steps)), strict=True):
        # Backwards from before the first element, ONNX starts at that element, and Python takes none.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


@rule("Split")
def split_up(x, split, axis=0):
    before, sizes = (slice(None),) * (axis % x.rank), integers(split)
    return [x[*before, end - size : end] for size, end in zip(sizes, sizes.cumsum(), strict=True)]


@rule("Pad")
def pad(x, pads, value=None, mode="constant"):
    sides = integers(pads).reshape(2, -1).T
    kept = tuple(slice(-min(a, 0), size + min(b, 0)) for (a, b), size in zip(sides, x.shape, strict=True))

    def padded(array, value):
        options = {"constant_values": value} if mode == "constant" else {}
        return np.pad(array[kept], sides.clip(0), mode, **options)

    return moved(padded, x, x.like(0) if value is None else value)


@rule("ScatterND")
def scatter_nd(x, indices, updates, reduction="none"):
    return scattered(x, tuple(np.moveaxis(integers(indices), -1, 0)), updates, reduction)


@rule("ScatterElements")
def scatter_elements(x, indices, updates, reduction="none"):
    return scattered(x, (integers(indices), *np.indices(indices.shape)[1:]), updates, reduction)


def scattered(x, index, updates, reduction):
    """No index may come twice."""
    if x.low.size == 0:
        return x

    def written(array, values):
        array = array.copy()
        array[index] = values
        return array

    return moved(written, x, updates if reduction == "none" else RULES[reduction.title()](x[index], updates))


@rule("GatherElements")
def gather_elements(x, indices, axis=0):
    index = list(np.indices(indices.shape))
    index[axis] = integers(indices)
    return x[tuple(index)]


@rule("DepthToSpace")
def depth_to_space(x, blocksize, mode):
    batch, channels, height, width = x.shape
    block, channels = (blocksize, blocksize), channels // blocksize**2
    split, order = (
        ((*block, channels), (3, 4, 1, 5, 2)) if mode == "DCR" else ((channels, *block), (1, 4, 2, 5, 3))
    )
    y = transpose(x.reshape(batch, *split, height, width), (0, *order))
    return y.reshape(batch, channels, height * blocksize, width * blocksize)


@rule("Transpose")
def transpose(x, perm=None):
    return x.moved(lambda array: array.transpose(perm))


@rule("Concat")
def concat(*parts, axis):
    return moved(lambda *arrays: np.concatenate(arrays, axis), *parts)


@rule("Expand")
def expand(x, shape):
    return x.moved(
        functools.partial(np.broadcast_to, shape=np.broadcast_shapes(x.shape, tuple(integers(shape))))
    )


RULES |= {
    "Compress": lambda x, keep, axis: x.moved(lambda array: array.compress(keep.low > 0, axis)),
    "ConstantOfShape": lambda shape, value: Bounds.of(np.full(integers(shape), value[0])),
    "Dropout": lambda x: x,
    "Flatten": lambda x, axis: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "GatherND": lambda x, indices: x[tuple(np.moveaxis(integers(indices), -1, 0))],
    "Identity": lambda x: x,
    "NonZero": lambda x: Bounds.of(np.array(x.low.nonzero())),
    "Range": lambda *limits: Bounds.of(np.arange(*map(integers, limits))),
    "Shape": lambda x: Bounds.of(np.array(x.shape, np.int64)),
    "Tile": lambda x, repeats: x.moved(lambda array: np.tile(array, integers(repeats))),
    "Trilu": lambda x, k, upper: x.moved(lambda array: (np.triu if upper else np.tril)(array, integers(k))),
    "Unsqueeze": lambda x, axes: x.moved(lambda array: np.expand_dims(array, tuple(integers(axes)))),
}
