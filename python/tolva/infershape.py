"""The shape toolkit that built-in operators use, for the inference functions of custom ones.

A shape is a tuple. A dimension is an integer from 0 up, -1 (or None) if unknown, or a symbol's name. A shape
of unknown rank is None (or [-2]). The functions infer what can be inferred, mark the rest unknown, and raise
`ShapeError` only for what is certainly wrong.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, SupportsIndex

from tolva import _core
from tolva._base.errors import ConfigError, ShapeError
from tolva._base.info import Shape

__all__ = ["broadcast", "elewise", "expand_to_format", "is_static", "is_unknown_rank", "reduce"]

_ShapeLike = Sequence[SupportsIndex | str | None] | None


def broadcast(*shapes: _ShapeLike, conservative: bool = False) -> Shape:
    """The shape that all broadcast to, aligned from the right.

    An unknown size with 3 gives 3, since no other size could run. `conservative` leaves it unknown.
    """
    return _core.broadcast_shapes(shapes, conservative)


def elewise(*shapes: _ShapeLike, conservative: bool = False) -> Shape:
    """The result of an elementwise operator: the broadcast of all its inputs."""
    return _core.broadcast_shapes(shapes, conservative)


def reduce(
    shape: _ShapeLike,
    axes: SupportsIndex | Iterable[SupportsIndex] | None = None,
    keepdims: bool = False,
    *,
    empty_axes: Literal["all", "none"] = "all",
    assume_rank: int | None = None,
) -> Shape:
    """The shape without the axes, or with ones in their place. Negative axes count from the end.

    `empty_axes` says what no axes mean. Where the rank is unknown, `assume_rank` proceeds as if it were that.
    """
    if empty_axes not in ("all", "none"):
        raise ConfigError(f"empty_axes is 'all' or 'none', not {empty_axes!r}")
    if assume_rank is not None and assume_rank < 0:
        raise ShapeError(f"assume_rank cannot be {assume_rank}")
    several = isinstance(axes, Iterable) and getattr(axes, "ndim", 1) != 0
    listed = [] if axes is None else list(axes) if several else [axes]  # type: ignore[arg-type]
    return _core.reduce_shape(
        shape, listed, keepdims, empty_axes == "none", -1 if assume_rank is None else assume_rank
    )


def expand_to_format(shape: _ShapeLike, format: str) -> Shape:
    """The shape padded with ones to the format's rank: (16,) in "NHWC" is (1, 1, 1, 16)."""
    return _core.declare(None, shape, format).info("").shape


def is_unknown_rank(shape: _ShapeLike) -> bool:
    return expand_to_format(shape, "ND") is None


def is_static(shape: _ShapeLike) -> bool:
    """Whether the rank and every size are known numbers."""
    sizes = expand_to_format(shape, "ND")
    return sizes is not None and all(isinstance(size, int) and size >= 0 for size in sizes)
