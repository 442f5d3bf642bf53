"""The JSON files of a model's folder, with values that are checked as they are read."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, Self

from tolva._base.errors import ModelError, UnsupportedError

REQUIRED: Any = object()

_LARGEST = 2**31 - 1


def _is_whole(value: object, least: int = 0) -> bool:
    return type(value) is int and least <= value <= _LARGEST


def _is_wholes(value: object) -> bool:
    return isinstance(value, list) and all(map(_is_whole, value))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e38


class Settings:
    """One JSON object. A key that is null counts as absent, and `unread` has those that nobody asked for."""

    def __init__(self, values: Mapping[str, Any], source: str, prefix: str = "") -> None:
        self.values = values
        self.unread = {key for key, value in values.items() if value is not None}
        self._source = source
        self._prefix = prefix

    @classmethod
    def read(cls, path: Path) -> Self:
        """A file that is absent has no settings."""
        try:
            values = json.loads(path.read_bytes()) if path.is_file() else {}
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{str(path)!r} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise ModelError(f"{str(path)!r} must hold a JSON object, not {_shown(values)}")
        return cls(values, path.name)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, default: Any, fits: Callable[[Any], bool], expected: str) -> Any:
        self.unread.discard(key)
        if key not in self and default is REQUIRED:
            raise ModelError(f"{self._source} does not give {self._prefix + key!r}")
        if key in self and not fits(self.values[key]):
            raise self.invalid(key, f"it must be {expected}")
        return self.values[key] if key in self else default

    def count(self, key: str, default: int | None = REQUIRED, least: int = 1) -> Any:
        return self.get(
            key, default, lambda value: _is_whole(value, least), f"a whole number from {least} up"
        )

    def number(self, key: str, default: float | None = REQUIRED) -> Any:
        return self.get(key, default, _is_number, "a number that is not negative")

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.get(key, default, lambda value: value in (True, False), "true or false"))

    def text(self, key: str, default: str | None = REQUIRED) -> Any:
        return self.get(key, default, lambda value: isinstance(value, str), "a string")

    def tokens(self, key: str) -> tuple[int, ...]:
        """One token's id, or a list of them."""
        found = self.get(key, [], lambda value: _is_whole(value) or _is_wholes(value), "token ids")
        return tuple(found) if isinstance(found, list) else (found,)

    def section(self, key: str) -> "Settings":
        values = self.get(key, {}, lambda value: isinstance(value, dict), "an object")
        return Settings(values, self._source, f"{self._prefix}{key}.")

    def file(self, key: str, default: str | None = REQUIRED) -> Any:
        """The name of a file, which may not lead out of the folder."""
        return self.get(key, default, stays_inside, "the name of a file in the model's folder")

    def invalid(self, key: str, reason: str) -> ModelError:
        return ModelError(f"{self._sets(key)}, but {reason}")

    def unsupported(self, key: str, hint: str = "") -> UnsupportedError:
        return UnsupportedError(f"{self._sets(key)}, which tolva does not implement{hint}")

    def _sets(self, key: str) -> str:
        return f"{self._source} sets {self._prefix + key!r} to {_shown(self.values.get(key))}"


def stays_inside(name: object) -> bool:
    """Whether it is a relative path that leads only downwards, on any system."""
    if not isinstance(name, str) or not name or not name.isprintable():
        return False
    path = PureWindowsPath(name)
    return not path.anchor and ".." not in path.parts


def _shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
