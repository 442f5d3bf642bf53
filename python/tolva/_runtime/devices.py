"""The devices that a context can list."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from tolva import _core
from tolva._base.errors import ConfigError, DeviceError
from tolva._base.text import printable
from tolva.delegates import NPU, Delegate


class FallbackWarning(RuntimeWarning):
    """A device that a context lists is missing, so later ones do its work."""


@dataclass(frozen=True)
class CPU:
    """The host. `fp16` asks for float16 where that is faster; `provider` admits the kernels of that name."""

    fp16: bool = False
    provider: str | None = None

    name = "cpu"


@dataclass(frozen=True)
class OpenCL:
    """An OpenCL device, by its place in `tolva.devices()`, where GPUs come first.

    `fp16` keeps tensors and weights in float16 wherever that is safe. `tune` times the tilings of the matrix
    product once, and remembers the fastest on disk.
    """

    device_id: int = 0
    fp16: bool = False
    tune: bool = False

    name = "opencl"

    def __post_init__(self) -> None:
        if (
            isinstance(self.device_id, bool)
            or not isinstance(self.device_id, Integral)
            or not 0 <= int(self.device_id) < 1 << 31
        ):
            raise ConfigError(f"device_id must be a whole number from 0 up, not {self.device_id!r}")


@dataclass(frozen=True)
class _PluginDelegate:
    name: str


Device = CPU | OpenCL | Delegate | _PluginDelegate


@dataclass(frozen=True)
class DeviceInfo:
    """A device that is present. A context takes it, or its `device`."""

    type: str
    name: str
    kind: str
    device: Device
    memory: int | None = None
    fp16: bool = False
    driver: str = ""


def _processor_name() -> str:
    import platform

    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
            return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    except (OSError, StopIteration):
        return platform.machine()


def _opencl_devices() -> list[DeviceInfo]:
    return [
        DeviceInfo("opencl", name, kind, OpenCL(index), memory, fp16, f"{platform} {driver}")
        for index, (name, platform, driver, kind, memory, fp16) in enumerate(_core.opencl_devices())
    ]


def devices() -> list[DeviceInfo]:
    """The CPU, and then the OpenCL devices, GPUs first."""
    present = [DeviceInfo("cpu", _processor_name(), "cpu", CPU())]
    try:
        return present + _opencl_devices()
    except DeviceError:
        return present


_NAMED: dict[str, Callable[[], Device]] = {"cpu": CPU, "opencl": OpenCL, "gpu": OpenCL, "npu": NPU}


def _is_name(entry: str) -> bool:
    return entry.lower() in _NAMED or _core.has_plugin_delegate(entry)


def _named(entry: str) -> Device:
    return _NAMED[entry.lower()]() if entry.lower() in _NAMED else _PluginDelegate(entry)


def checked(listed: object) -> list[Device | str]:
    """A context's `devices` argument as a list."""
    if listed is None:
        return []
    entries: list[Any] = (
        list(listed) if isinstance(listed, Iterable) and not isinstance(listed, str) else [listed]
    )
    entries = [entry.device if isinstance(entry, DeviceInfo) else entry for entry in entries]
    for entry in entries:
        if not (_is_name(entry) if isinstance(entry, str) else isinstance(entry, Device)):
            names = ", ".join(map(repr, _NAMED)) + ", or the name of a plugin's delegate"
            raise ConfigError(f"a device is CPU(), OpenCL(), NPU(), a Delegate, {names}; not {entry!r}")
    return entries


class DeviceEntry(NamedTuple):
    """A device as the extension takes it."""

    name: str
    device_id: int = 0
    fp16: bool = False
    tune: bool = False
    provider: str | None = None
    delegate: Delegate | None = None
    missing: str | None = None


def _entry(device: Device, name: str) -> DeviceEntry:
    if isinstance(device, CPU):
        return DeviceEntry(name, fp16=device.fp16, provider=device.provider)
    if isinstance(device, OpenCL):
        return DeviceEntry(name, device.device_id, device.fp16, device.tune)
    if isinstance(device, _PluginDelegate):
        return DeviceEntry(name)
    device.open()
    return DeviceEntry(device.name, delegate=device)


def up_to_the_cpu(listed: Iterable[Device | str]) -> Iterator[tuple[Device | None, DeviceEntry]]:
    """Each device with its entry. Delegates are opened here, and one that is missing is None."""
    entries: list[Device | str] = [*listed, CPU()]
    for given in entries:
        name = given if isinstance(given, str) else given.name
        try:
            device = _named(given) if isinstance(given, str) else given
            entry = _entry(device, name)
        except DeviceError as error:
            yield None, DeviceEntry(name, missing=printable(str(error)))
            continue
        yield device, entry
        if isinstance(device, CPU):
            return
