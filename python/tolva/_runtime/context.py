"""Where models run: devices, threads, cores and working memory."""

import operator
import sys
import warnings
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

from tolva import _core
from tolva._base.errors import ConfigError
from tolva._base.read_only import read_only
from tolva._base.text import byte_size, printable
from tolva._runtime.devices import Device, FallbackWarning, checked, up_to_the_cpu

Affinity = str | int | Iterable[int] | None

_CORE_CLASSES: dict[object, int] = {None: 0, "big": 1, "little": 2, 0: 0, 1: 1, 2: 2}
_MAX_CORES = 1024


def whole_number(value: Any, what: str, low: int, high: int) -> int:
    """The value of a setting that is an integer within bounds."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not low <= operator.index(value) <= high:
        raise ConfigError(f"{what} must be a whole number from {low} to {high}, not {value!r}")
    return operator.index(value)


def _byte_limit(value: Any, what: str) -> int:
    """0 stands for the default."""
    return 0 if value is None else whole_number(value, what, 1, sys.maxsize)


class Allocator:
    """Working memory. Models that share one, and run in turn, need the largest of their arenas, not the sum.

    A run that would take more than `limit` bytes in all, or `max_block` in one piece, is a LimitError. By
    default both are the memory that the process may use.
    """

    def __init__(self, limit: int | None = None, max_block: int | None = None) -> None:
        self._limits = (limit, max_block)
        self._native = _core.Allocator(_byte_limit(limit, "limit"), _byte_limit(max_block, "max_block"))

    @property
    def limit(self) -> int:
        return self._native.usage()["limit"]

    @property
    def max_block(self) -> int:
        return self._native.usage()["max_block"]

    @property
    def in_use(self) -> int:
        """The bytes that runs hold now."""
        return self._native.usage()["in_use"]

    @property
    def peak(self) -> int:
        """The most bytes that were ever in use at once."""
        return self._native.usage()["peak"]

    @property
    def reserved(self) -> int:
        """The bytes in use, and those kept for the next run."""
        return self._native.usage()["reserved"]

    def trim(self) -> None:
        """Gives the bytes that are not in use back to the system."""
        self._native.trim()

    def __reduce__(self) -> tuple[Any, ...]:
        return Allocator, self._limits

    def __repr__(self) -> str:
        counts = ", ".join(f"{name} {byte_size(count)}" for name, count in self._native.usage().items())
        return f"<tolva.Allocator: {counts}>"


def _chosen_cores(affinity: Affinity) -> tuple[int, tuple[int, ...]]:
    """The class of cores to pin threads to, or a list of them."""
    if isinstance(affinity, Iterable) and not isinstance(affinity, str):
        cores = tuple(sorted({whole_number(core, "a core", 0, _MAX_CORES - 1) for core in affinity}))
        if not cores:
            raise ConfigError("affinity must list at least one core")
        return 0, cores
    if isinstance(affinity, bool) or affinity not in _CORE_CLASSES:
        raise ConfigError(f"affinity is None, 'big', 'little', 0, 1, 2 or a list of cores, not {affinity!r}")
    return _CORE_CLASSES[affinity], ()


class Context:
    """The devices, threads and memory that models run with. Models that share a context share its threads.

    Each node goes to the first of `devices` that supports it, and else to the CPU. With `strict`, a missing
    device, or tensor arithmetic that falls to a later one, is a DeviceError.

    `threads` counts the caller; by default it is what the affinity mask and the cgroup's quota allow.
    `affinity` is "big", "little" or a list of cores. `parallel` also runs independent branches side by side.
    Without an `allocator`, each model has its own working memory.
    """

    _default_precision: str | None = None  # The pytest plugin's way to try a test's models in each precision.

    def __init__(
        self,
        devices: Iterable[Device | str] | Device | str | None = None,
        *,
        threads: int | None = None,
        affinity: Affinity = None,
        parallel: bool = False,
        allocator: Allocator | None = None,
        strict: bool = False,
    ) -> None:
        if not isinstance(allocator, Allocator | None):
            raise ConfigError(f"allocator must be a tolva.Allocator, not {type(allocator).__name__}")
        listed = checked(devices)
        core_class, cores = _chosen_cores(affinity)
        count = 0 if threads is None else whole_number(threads, "threads", 1, _MAX_CORES)
        # As given, so that a copy in another process works out its own defaults.
        self._settings: dict[str, Any] = {
            "devices": listed,
            "threads": threads,
            "affinity": affinity
            if isinstance(affinity, str) or not isinstance(affinity, Iterable)
            else list(cores),
            "parallel": bool(parallel),
            "allocator": allocator,
            "strict": bool(strict),
        }
        candidates, entries = zip(*up_to_the_cpu(listed), strict=True)
        self._native = _core.Context(
            entries, count, core_class, cores, parallel, allocator._native if allocator else None, strict
        )
        problems = [self._native.missing(place) for place in range(len(entries))]
        for problem in filter(None, problems):
            warnings.warn(f"{printable(problem)}; later devices do its work", FallbackWarning, stacklevel=2)
        self._devices = tuple(
            device
            for device, problem in zip(candidates, problems, strict=True)
            if device is not None and not problem
        )

    @property
    def devices(self) -> tuple[Device, ...]:
        """Those that are present, in order of preference. The last is the CPU."""
        return self._devices

    @property
    def strict(self) -> bool:
        return bool(self._settings["strict"])

    @property
    def threads(self) -> int:
        return self._native.threads()

    @property
    def affinity(self) -> Affinity:
        affinity: Affinity = read_only(self._settings["affinity"])
        return affinity

    @property
    def parallel(self) -> bool:
        return bool(self._settings["parallel"])

    @property
    def allocator(self) -> Allocator | None:
        allocator: Allocator | None = self._settings["allocator"]
        return allocator

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Context, **self._settings), ()

    def __repr__(self) -> str:
        settings = self._settings | {"threads": self.threads}
        return f"Context({', '.join(f'{name}={value!r}' for name, value in settings.items() if value)})"


_defaults: weakref.WeakValueDictionary[tuple[int, ...], Context] = weakref.WeakValueDictionary()


def default_context() -> Context:
    """The context of models that were given none. Sharing it keeps their threads from fighting for cores."""
    cores = _core.cores(0)
    return _defaults.get(cores) or _defaults.setdefault(cores, Context())
