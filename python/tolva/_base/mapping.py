"""What `mmap=True` does, for a model and for a graph."""

import os

from tolva import _core
from tolva._base.errors import ConfigError


def mapped(source: object) -> _core.Graph:
    """The graph of a file that stays mapped."""
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"mmap=True needs the path of a file, not {type(source).__name__}")
    return _core.load_graph(source, True)
