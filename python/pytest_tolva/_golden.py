"""Golden outputs: what a model once gave, kept in a file beside its test.

The file holds the outputs of the graph run node by node on the CPU, so one serves all devices and precisions.
It also holds a few elements of every inner tensor. They decide nothing, but once an output is wrong they tell
at which node the model began to differ.

Inputs that were made up are in it too, so it does not matter how a later tolva would make them up. A file
without that entry was written with ones for all made-up integers, and is checked with those.
"""

import glob
import hashlib
import io
import json
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

import tolva
from pytest_tolva._checks import made_up, request_for, with_ones
from tolva import _core
from tolva._runtime.feed import Feed, by_name
from tolva.testing import Report, compare

_SAMPLES = 64  # Of each inner tensor: half a kilobyte, and a changed weight rarely misses them all.
_LONGEST_NAME = 120


def _safe(name: str) -> str:
    return re.sub(r"[^\w.\[\]=+-]", "_", name, flags=re.ASCII)[:_LONGEST_NAME]


def _file_name(name: str) -> str:
    """A name that any file system takes, and that no other test's name gives."""
    safe = _safe(name)
    return safe + ("" if safe == name else f"-{hashlib.sha256(name.encode()).hexdigest()[:8]}") + ".npz"


def _encode(value: Any, arrays: list[NDArray[Any]]) -> Any:
    """The value as JSON, with its arrays moved to a list in types that load without pickle."""
    if isinstance(value, dict):
        return {"map": [[key, _encode(item, arrays)] for key, item in value.items()]}
    if isinstance(value, list):
        return [_encode(item, arrays) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.hasobject:
        value = value.astype(str)
    elif value.dtype.type.__module__ != "numpy":
        value = value.astype(np.float32)
    arrays.append(value)
    return {"array": f"arr_{len(arrays) - 1}"}


def _decode(value: Any, arrays: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return arrays[value["array"]]
    return {key: _decode(item, arrays) for key, item in value["map"]}


def _write(path: Path, content: dict[str, Any]) -> None:
    arrays: list[NDArray[Any]] = []
    index = json.dumps(_encode(content, arrays))
    path.parent.mkdir(parents=True, exist_ok=True)
    archive = io.BytesIO()
    np.savez_compressed(archive, *arrays, index=np.frombuffer(index.encode(), np.uint8))
    _core.write_file(path, archive.getbuffer())


def _read(path: Path) -> Any:
    __tracebackhide__ = True
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            return _decode(json.loads(arrays["index"].tobytes()), arrays)
    except FileNotFoundError:
        problem = "does not exist"
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        problem = f"cannot be read ({error})"
    pytest.fail(f"{path} {problem}; write it with --tolva-update")


def lacks_inputs(folder: Path, test: str) -> bool:
    """Whether one of the test's files has no entry for inputs."""
    for path in folder.glob(f"{glob.escape(_safe(test))}[.-]*"):
        with suppress(pytest.fail.Exception):  # It fails when it is used.
            if "inputs" not in _read(path):
                return True
    return False


def _places(size: int) -> NDArray[np.intp]:
    """Scattered by the golden ratio, so that they do not keep to one row, column or channel."""
    return np.asarray(np.arange(_SAMPLES) * (5**0.5 - 1) / 2 % 1 * size, np.intp)


def _in_dtype_of(stored: Any, made: Any) -> Any:
    return [stored[0].astype(made[0].dtype)] if isinstance(made, list) else stored.astype(made.dtype)


def _fits(stored: Any, declared: tuple[int | str, ...] | None) -> bool:
    shape = np.shape(stored[0] if isinstance(stored, list) else stored)
    if declared is None:
        return True
    return len(shape) == len(declared) and all(
        isinstance(size, str) or size in (-1, found) for size, found in zip(declared, shape, strict=True)
    )


class _Run:
    """The graph run node by node on the CPU, in its own types."""

    def __init__(self, source: object, feed: Feed | None, shapes: Any) -> None:
        self.model = model = tolva.Model(source, shapes=shapes, precision={}, optimize=False, winograd=False)
        self.feed = made_up(model) if feed is None else by_name(feed, model.inputs.keys(), model._optional)

    def restore_feed(self, golden: dict[str, Any]) -> None:
        """Puts the file's inputs in place of those that were made up for the same seed and sizes."""
        for info in self.model.inputs:
            value = self.feed.get(info.name)
            request = request_for(value)
            if request and "inputs" not in golden:
                self.feed[info.name] = with_ones(value)
            elif request and info.name in golden["inputs"]:
                stored_request, stored = golden["inputs"][info.name]
                if request == stored_request and _fits(stored, info.shape):
                    self.feed[info.name] = _in_dtype_of(stored, value)

    def outputs(self) -> dict[str, Any]:
        return dict(self.model.run(self.feed).items())

    def inner(self) -> dict[str, NDArray[Any]]:
        tensors = tolva.load(self.model._native).tensors
        names = [name for name, tensor in tensors.items() if not tensor.node._is_source]
        return {
            name: value
            for name, value in self.model.run(self.feed, names).items()
            if isinstance(value, np.ndarray) and value.size and "float" in value.dtype.name
        }

    def record(self) -> dict[str, Any]:
        inner = self.inner()
        requests = {name: request_for(value) for name, value in self.feed.items()}
        return {
            "inputs": {name: [made, self.feed[name]] for name, made in requests.items() if made},
            "outputs": self.outputs(),
            "shapes": {name: list(value.shape) for name, value in inner.items()},
            "samples": np.array(
                [value.ravel()[_places(value.size)].astype(float) for value in inner.values()]
            ),
        }

    def as_recorded(self, golden: dict[str, Any]) -> dict[str, Any]:
        """Today's inner tensors, with the elements that the file holds put in their places."""
        inner, expected = self.inner(), {}
        for (name, shape), samples in zip(golden["shapes"].items(), golden["samples"], strict=True):
            if name in inner:
                same_shape = list(inner[name].shape) == shape
                expected[name] = inner[name].copy() if same_shape else np.zeros(shape)
                expected[name].flat[_places(expected[name].size)] = samples
        return expected


class Golden:
    """One test's golden files. Each call has the next file, unless it gives a `name`."""

    def __init__(self, folder: Path, test: str, context: tolva.Context, update: bool) -> None:
        self._folder, self._test, self._context, self._update = folder, test, context, update
        self._calls = 0

    def _path(self, name: str | None) -> Path:
        if name is None:
            self._calls += 1
            name = "" if self._calls == 1 else str(self._calls)
        return self._folder / _file_name(f"{self._test}.{name}" if name else self._test)

    def __call__(
        self, source: object, feed: Feed | None = None, *, name: str | None = None, **options: Any
    ) -> Report:
        __tracebackhide__ = True
        path = self._path(name)
        run = _Run(source, feed, options.get("shapes"))
        if self._update:
            _write(path, run.record())
        golden = _read(path)
        run.restore_feed(golden)
        advice = "If the change is intended, run pytest with --tolva-update."
        if (names := run.model.outputs.keys()) != list(golden["outputs"]):
            raise AssertionError(
                f"the outputs are {names}, but {path} has {list(golden['outputs'])}\n{advice}"
            )
        options = {"context": self._context} | options
        report = compare(source, run.feed, reference=golden["outputs"], **options)
        if not report.ok:
            report = compare(
                source, run.feed, reference=run.as_recorded(golden) | golden["outputs"], **options
            )
            raise AssertionError(f"the model differs from {path}\n{report}\n{advice}")
        return report
