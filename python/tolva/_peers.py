"""Imports other engines, which tolva needs only where the user asks for one."""

import importlib
from types import ModuleType

from tolva._errors import Error


def import_peer(name: str, requirement: str, failure: type[Error]) -> ModuleType:
    """Raises `failure` unless `name` is there, and is really another engine."""
    try:
        package = importlib.import_module(name)
    except ImportError as error:
        raise failure(f"this needs the package {name}: pip install {requirement}") from error
    if package.__name__ == "tolva.ort":
        raise failure(f"after tolva.ort.install(), {name} is tolva itself")
    return package
