"""The tensors of a folder's safetensors files, as constants of a graph."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tolva import _core, ops
from tolva._base.errors import ModelError, UnsupportedError
from tolva._base.text import listing, printable
from tolva._graph.node import Node

# Each with its size in bytes.
_DTYPES = {"F32": ("float32", 4), "F16": ("float16", 2), "BF16": ("bfloat16", 2)}
# Older checkpoints hold the rotary frequencies, which follow from the settings.
_DERIVED = ".rotary_emb.inv_freq"


class _Stored(NamedTuple):
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


def _tensors_of(path: Path) -> Iterator[tuple[str, _Stored]]:
    """The library checks that tensors fill the file's end without gaps, so their order gives the offsets."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            found = [(name, part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()]
    except SafetensorError as error:
        cause = printable(str(error))
        raise ModelError(f"{str(path)!r} is damaged, cut short or a Git LFS pointer: {cause}") from None
    offset = path.stat().st_size
    for name, code, shape in reversed(found):
        if code not in _DTYPES:
            known = listing(list(_DTYPES))
            raise UnsupportedError(f"tensor {name!r} of {path.name!r} has type {code}; tolva reads {known}")
        dtype, size = _DTYPES[code]
        offset -= size * math.prod(shape)
        yield name, _Stored(path, offset, dtype, shape)


class Weights:
    """Hands out each tensor once. A large one stays in its file until a kernel packs it."""

    def __init__(self, files: list[Path]) -> None:
        self._unused: dict[str, _Stored] = {}
        for path in files:
            for name, stored in _tensors_of(path.absolute()):
                if (other := self._unused.setdefault(name, stored)) is not stored:
                    raise ModelError(f"tensor {name!r} is in both {other.path.name!r} and {path.name!r}")

    def take(self, name: str, *shape: int) -> Node:
        """The tensor, which must have that shape. It counts as float32, but stays as narrow as it is."""
        stored = self._unused.pop(name, None)
        if stored is None:
            raise ModelError(f"config.json calls for a tensor {name!r}, which the safetensors do not have")
        if stored.shape != shape:
            raise ModelError(f"tensor {name!r} has shape {stored.shape}, but config.json calls for {shape}")
        constant = ops.Const(name=name)
        declared = _core.declare("float32", shape, "ND")
        constant._store_value(_core.weights_in_file(declared, stored.dtype, str(stored.path), stored.offset))
        return constant

    def take_embeddings(self, vocabulary: int, width: int, is_tied: bool) -> tuple[Node, Node]:
        """The table of the tokens, and the last layer's matrix. If they are tied, a file may have either."""
        names = ["model.embed_tokens.weight", "lm_head.weight"]
        if is_tied:
            names = [name for name in names if name in self._unused] or names
        taken = [self.take(name, vocabulary, width) for name in names]
        return taken[0], taken[-1]

    def check_all_taken(self) -> None:
        """A tensor that is left over belongs to some computation that the graph lacks."""
        if unused := sorted(name for name in self._unused if not name.endswith(_DERIVED)):
            raise UnsupportedError(f"config.json describes no use for these tensors: {listing(unused, 4)}")
