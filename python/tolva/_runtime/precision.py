"""The `precision`, `config` and `weights` arguments. The engine parses files and matches rules to nodes."""

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tolva import _core
from tolva._base.errors import ConfigError
from tolva._base.text import decoded, printable

Precision = str | Mapping[str, str]
Weights = str | Mapping[str, str]
Config = str | os.PathLike[str]

_MAX_CONFIG_BYTES = 64 << 20


def _spelled(dtype: Any) -> Any:
    is_numpys = isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic))
    return np.dtype(dtype).name if is_numpys else dtype


def _storage_name(weights: Any) -> str:
    name = _spelled(weights)
    if not isinstance(name, str):
        raise ConfigError(f"weights must be a string such as 'int8', not {type(weights).__name__}")
    with contextlib.suppress(ConfigError):
        return dtype_name(name)
    return printable(name.lower())


def dtype_name(dtype: Any) -> str:
    """NumPy's name for a precision, which may be given by any usual name or as a NumPy type."""
    dtype = _spelled(dtype)
    if not isinstance(dtype, str):
        raise ConfigError(f"a precision is 'float32', 'float16', 'bfloat16' or 'int8', not {dtype!r}")
    return _core.precision_name(printable(dtype.strip()))


def _rules(
    argument: str, rules: Mapping[str, str], name: Callable[[Any], str]
) -> tuple[tuple[str, str], ...]:
    for key in rules:
        if not isinstance(key, str) or "\0" in key:
            raise ConfigError(f"a key of {argument} is a node's name, a glob or 'type:Op', not {key!r}")
    return tuple((key, name(dtype)) for key, dtype in rules.items())


def _read(config: Config | None) -> bytes:
    """The file's text in UTF-8, which is what the engine parses."""
    if config is None:
        return b""
    if not isinstance(config, str | os.PathLike):
        raise ConfigError(f"config is the path of a file, not a {type(config).__name__}; see precision=")
    if "\n" in os.fsdecode(config) and not os.path.exists(config):
        raise ConfigError("config is the path of a file, not its text")
    with open(config, "rb") as file:
        contents = file.read(_MAX_CONFIG_BYTES + 1)
    if len(contents) > _MAX_CONFIG_BYTES:
        raise ConfigError(f"{os.fsdecode(config)!r} is too large to be a config file")
    # A character that cannot be decoded does no harm in a comment, and in a rule it matches no node.
    return decoded(contents).encode()


def _warn(message: str) -> None:
    from tolva._base.log import logger

    logger.warning("%s", printable(message))
    warnings.warn(printable(message), stacklevel=3)


def precision_options(precision: Precision | None, config: Config | None) -> dict[str, Any]:
    """The engine's options for these arguments. They replace any precision that a source was saved with."""
    if precision is None and config is None:
        return {}
    options = {"config": _read(config), "warn": _warn}
    if isinstance(precision, Mapping):
        return options | {"rules": _rules("precision", precision, dtype_name)}
    return options | {"precision": None if precision is None else dtype_name(precision)}


def weights_options(weights: Weights | None) -> dict[str, Any]:
    """The engine's options for `weights`. They replace the rules that a source was saved with."""
    if isinstance(weights, Mapping):
        return {"weights": "float32", "weights_rules": _rules("weights", weights, _storage_name)}
    return {} if weights is None else {"weights": _storage_name(weights)}
