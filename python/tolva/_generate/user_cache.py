"""Where tolva keeps what it can make again. The engine keeps its OpenCL programs beside it."""

import hashlib
import os
from pathlib import Path

_ROOTS = (("TOLVA_CACHE_DIR", ""), ("XDG_CACHE_HOME", "tolva"), ("HOME", ".cache/tolva"))


def cache_folder(name: str) -> Path | None:
    """It may not exist yet. None if the environment names no place for it."""
    roots = (Path(os.environ[variable], below) for variable, below in _ROOTS if os.environ.get(variable))
    return next((root / name for root in roots), None)


def digest(*facts: object) -> str:
    """A part of a file's name that stands for these facts."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]
