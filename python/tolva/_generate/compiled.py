"""The compiled cache: a model's `.tolva` file with packed weights, which a later start only has to map.

An entry is named `<what>-<version>.tolva`. The first part stands for the model, its options and this build of
tolva, and the second for the state of the model's files. The cache only saves time: without an entry, or with
a damaged one, the model is built from its source and gives the same bits.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from tolva import _core
from tolva._base.build import build_info
from tolva._base.errors import Error, ModelError
from tolva._base.log import logger
from tolva._base.progress import Progress
from tolva._generate.user_cache import cache_folder, digest
from tolva._runtime.context import Context, default_context
from tolva._runtime.model import Model
from tolva._runtime.precision import precision_options, weights_options

# A smaller model is built about as soon as it is loaded.
_MIN_SOURCE_BYTES = 16 << 20
_MAX_CACHE_BYTES = 32 << 30
_MAX_IDLE_SECONDS = 30 * 24 * 3600
# By then, whoever began to write a draft has been killed.
_MAX_DRAFT_SECONDS = 3600
# The options that a file holds. With any other but `mmap`, the source is compiled as it is.
_STORED_OPTIONS = ("precision", "config", "weights")


def _versions(files: Iterable[Path]) -> list[tuple[int, ...]]:
    """The time of the last change tells apart even files whose time of modification was set back."""
    return [(info.st_size, info.st_ino, info.st_mtime_ns, info.st_ctime_ns) for info in map(os.stat, files)]


def _this_build() -> object:
    return build_info(), _versions([Path(_core.__file__), *sorted(Path(__file__).parent.glob("*.py"))])


def _prune(kept: Path) -> None:
    """Removes the entry's older versions, then what has lain unused or no longer fits, the oldest first."""
    files = {path: path.stat() for path in kept.parent.iterdir()}
    last_use = {path: max(info.st_atime, info.st_mtime) for path, info in files.items()}
    taken = sum(info.st_size for info in files.values())
    limit = min(_MAX_CACHE_BYTES, (taken + shutil.disk_usage(kept.parent).free) // 2)
    for path in sorted(files.keys() - {kept}, key=last_use.__getitem__):
        idle = time.time() - last_use[path]
        is_replaced = path.name.partition("-")[0] == kept.name.partition("-")[0]
        is_entry = path.suffix == ".tolva" and (is_replaced or taken > limit or idle > _MAX_IDLE_SECONDS)
        if is_entry or (path.name.startswith(".tolva-") and idle > _MAX_DRAFT_SECONDS):
            path.unlink(missing_ok=True)
            taken -= files[path].st_size


def _write(entry: Path, source: object, context: Context, rules: Mapping[str, Any]) -> None:
    def compile_draft(draft: str) -> _core.Model:
        return Model(draft, context)._native

    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with Progress("compiling the model, which later starts will not have to"):
        graph = _core.derive(source, **rules)
        _core.save_container(graph, context._native, str(entry), set(), True, compile_draft)


def _load(entry: Path, context: Context | None, mmap: bool) -> Model | None:
    try:
        model = Model(entry, context, mmap=mmap)
    except (ModelError, OSError):
        return None
    with contextlib.suppress(OSError):
        # Setting the time of modification would look like a change to a process that is reading the file.
        os.utime(entry, ns=(time.time_ns(), entry.stat().st_mtime_ns))
    return model


def compile_source(source: object, context: Context | None, options: Mapping[str, Any]) -> Model:
    """Without the cache. A graph in memory has no file that `mmap` could keep."""
    return Model(
        source, context, **{**options, "mmap": isinstance(source, Path) and options.get("mmap", False)}
    )


def _can_be_stored(context: object, options: Mapping[str, Any]) -> bool:
    usual = Model.__init__.__kwdefaults__ or {}
    others = options.keys() - {*_STORED_OPTIONS, "mmap"}
    is_plain = isinstance(context, Context) and len(context.devices) == 1 and not context._default_precision
    return is_plain and all(name in usual and options[name] is usual[name] for name in others)


def compile_cached(
    source: Callable[[], object], files: list[Path], context: Context | None, options: Mapping[str, Any]
) -> Model:
    """As `compile_source`. The source depends on nothing but `files`, of which the first identifies it."""
    folder, versions, used = cache_folder("compiled"), _versions(files), context or default_context()
    is_large = sum(size for size, *_ in versions) >= _MIN_SOURCE_BYTES
    if folder is None or not is_large or not _can_be_stored(used, options):
        return compile_source(source(), context, options)

    rules = precision_options(options.get("precision"), options.get("config"))
    rules |= weights_options(options.get("weights"))
    files = [path.absolute() for path in files]
    what = digest(files[0], {**rules, "warn": None}, _this_build())
    entry = folder / f"{what}-{digest(files, versions)}.tolva"
    mmap = options.get("mmap", True)
    if model := _load(entry, context, mmap):
        return model
    try:
        _write(entry, source(), used, rules)
    except (Error, OSError) as error:  # If the fault is the model's, compiling it will report that.
        logger.info("the compiled model is not cached: %s", error)
    with contextlib.suppress(OSError):  # Another process may be pruning too.
        _prune(entry)
    return _load(entry, context, mmap) or compile_source(source(), context, options)
