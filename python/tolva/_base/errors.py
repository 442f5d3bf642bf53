"""The exceptions. Each derives from `Error` and from the built-in that Python users would catch."""

from typing import TYPE_CHECKING

from tolva._base.text import printable

if TYPE_CHECKING:
    from tolva._runtime.plan import Step


class Error(Exception):
    """The base of all tolva's exceptions. `node` is the name of the node at fault, where that is known."""

    node: str | None = None

    def _add_context(self, context: str) -> None:
        self.args = (f"{printable(context)}: {self}",)


class ModelError(Error, ValueError):
    """The graph or its file is invalid, or the model is closed."""


class ShapeError(Error, ValueError):
    """Sizes that cannot work together."""


class InputError(Error, ValueError):
    """A feed or an argument does not fit the model."""


class ConfigError(Error, ValueError):
    """A setting is wrong."""


class UnsupportedError(Error, NotImplementedError):
    """The model is valid, but beyond this engine."""


class DeviceError(Error, RuntimeError):
    """A device is missing or failed."""


class RunError(Error, RuntimeError):
    """A value met while running is wrong, such as an index out of range."""


class Stopped(Error, RuntimeError):
    """A hook or a timeout ended the run. `step` says where, or is None if that was between steps."""

    step: "Step | None" = None


class LimitError(Error, MemoryError):
    """Out of memory, or past a stated limit."""


_KINDS: list[type[Error]] = [Error, *Error.__subclasses__()]
_CLASSES = {error.__name__: error for error in _KINDS}
for _error in _CLASSES.values():
    _error.__module__ = "tolva"


def from_status(class_name: str, message: str) -> Error:
    """The exception for an error of the engine, whose message may quote anything from a model."""
    return _CLASSES[class_name]("\n".join(map(printable, message.split("\n"))))
