"""The cache outside the source tree: ``~/.cache/tolva``, or wherever ``TOLVA_CACHE`` points."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]


def folder(name: str) -> Path:
    """Returns a folder of the cache, made if need be."""
    path = Path(os.environ.get("TOLVA_CACHE") or Path.home() / ".cache" / "tolva").resolve() / name
    path.mkdir(parents=True, exist_ok=True)
    return path


def ensure(path: Path, make: Callable[[Path], object]) -> Path:
    """Returns `path`, first calling ``make(temporary)`` if it is absent. It never appears half written."""
    if not path.exists():
        temporary = path.with_name(f"partial{os.getpid()}_{path.name}")
        try:
            make(temporary)
            temporary.replace(path)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)  # It may be a folder or a file.
            temporary.unlink(missing_ok=True)
    return path
