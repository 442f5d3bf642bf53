"""Guesses the sizes that a model's inputs leave free."""

from tolva._base.info import TensorInfo

_FREE_SIZE = 64  # A fair length for text, and a side that image networks can halve five times.
_IMAGE_SIDE = 224


def _guess_size(info: TensorInfo, axis: int) -> int:
    shape = info.shape or ()
    size = shape[axis]
    if isinstance(size, int) and size >= 0:
        return size
    if axis == 0 or "batch" in str(size).lower():
        return 1
    # With nothing in a KV cache, a mask over the past and the new tokens is as long as the new tokens.
    if str(size).startswith("past") and "+" not in str(size):
        return 0
    is_image = len(shape) == 4 and 3 in (shape[1], shape[3])
    return _IMAGE_SIDE if is_image else _FREE_SIZE


def guess_shape(info: TensorInfo) -> tuple[int, ...]:
    """The input's shape, with a likely value for each size that is not fixed."""
    return tuple(_guess_size(info, axis) for axis in range(len(info.shape or ())))
