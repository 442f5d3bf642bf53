"""Where the unrounded weights of a model with narrow ones can be found again, for checks to compare with."""

import os
from typing import Self

from tolva import _core
from tolva._base.errors import ConfigError

# A larger source is not kept in memory, which is what narrow weights are there to save.
_MAX_KEPT_BYTES = 16 << 20


def _version(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Original:
    """A source's file for as long as that is unchanged, or a small source that was given in memory."""

    def __init__(self, source: object) -> None:
        self._path = os.path.abspath(os.fsdecode(source)) if isinstance(source, str | os.PathLike) else None
        self._version = self._path and _version(self._path)
        self._graph: _core.Graph | None = None

    def read(self, source: object) -> object:
        """The source to build the model from."""
        return source if self._path else _core.snapshot(source)

    def keep(self, source: object) -> Self:
        """Takes what `read` gave, once the model has turned out to round it."""
        if self._path is None and _core.census(source)[2] <= _MAX_KEPT_BYTES:
            self._graph = _core.load_graph(source)
        return self

    def source(self) -> object:
        if self._graph is not None:
            return self._graph
        if self._path and self._version and self._version == _version(self._path):
            return self._path
        raise ConfigError(
            "the model holds only its rounded weights, so give its source and options in its place"
        )
