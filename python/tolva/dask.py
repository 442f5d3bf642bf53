"""Running a model over Dask arrays, on one machine or many.

The model enters Dask's graph once, as a parcel of bytes that each chunk's task depends on. So the scheduler
brings it to whichever worker needs it, also to one that joins later or replaces one that died, and the first
task there builds it.
"""

import itertools
import math
import operator
import os
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tolva._base.errors import ConfigError, InputError, ShapeError
from tolva._base.info import Named
from tolva._custom import registry
from tolva._graph.graph import Graph, load
from tolva._runtime.context import _MAX_CORES, Context, whole_number
from tolva._runtime.feed import by_name
from tolva._runtime.model import Model

try:
    import cloudpickle
    import dask.array as da
    from dask.base import tokenize
    from dask.delayed import delayed
    from dask.system import CPU_COUNT
except ImportError as error:
    raise ImportError("tolva.dask needs Dask: pip install 'tolva[dask]'") from error

__all__ = ["predict"]

_KEPT_MODELS = 4  # In each process, so that the stages of a pipeline do not push each other out.
_TRIAL_ROWS = 2  # With one, an output's axis of size 1 would pass for the rows.
_INTERPRETER = uuid.uuid4().hex  # Process ids repeat across machines.

_built: dict[tuple[str, int], Model] = {}
_building = threading.Lock()


def _this_process() -> str:
    return f"{_INTERPRETER}-{os.getpid()}"


def _operators(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        yield registry._full_name(node.type, node.domain)
        for value in node.attrs.values():
            if isinstance(value, Graph):
                yield from _operators(value)


def _task_threads() -> int:
    """How many tasks Dask runs at once here, which is this process's share of the cores."""
    try:
        from distributed import get_worker

        return int(get_worker().state.nthreads)
    except (ImportError, ValueError):
        return int(CPU_COUNT)


def _pickled(value: object) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:  # Pickling runs the objects' own code.
        raise ConfigError(f"a custom operator or a device cannot be sent to the workers: {error}") from error


class _Parcel:
    """All that another process needs to build a model, custom operators included."""

    def __init__(self, model: Model) -> None:
        state = model.__getstate__()
        self.source = state.pop("source")
        self.origin = _this_process()
        self.operators = sorted(set(_operators(load(model._native))))
        state["context"] = model.context._settings
        self.settings = _pickled(state)
        self.registrations = _pickled(registry.registrations(self.operators))
        self.token = tokenize(self.source, self.settings, self.registrations)

    def __sizeof__(self) -> int:
        return len(self.source)  # The scheduler weighs transfers by it.

    def _build(self, threads: int) -> Model:
        settings = cloudpickle.loads(self.settings)
        settings["context"] = Context(**settings["context"] | {"threads": threads})
        is_home = self.origin == _this_process()
        if is_home and _pickled(registry.registrations(self.operators)) == self.registrations:
            return Model(self.source, **settings)
        with registry.repeated(cloudpickle.loads(self.registrations)):
            return Model(self.source, **settings)

    def model(self, threads: int) -> Model:
        key = self.token, threads
        with _building:
            model = _built[key] = _built.pop(key) if key in _built else self._build(threads)
            for unused in list(_built)[:-_KEPT_MODELS]:
                del _built[unused]
        return model


@dataclass(frozen=True)
class _Job:
    """What is done to each chunk. `rows` has, for each output, an empty array of its type and shape."""

    inputs: tuple[str, ...]
    rows: dict[str, NDArray[Any]] = field(repr=False)
    batch: int | None
    is_padded: bool
    threads: int | None
    chunks: int

    def _run(self, model: Model, whole: dict[str, Any], arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        count = len(arrays[0])
        if self.is_padded and self.batch and count < self.batch:
            arrays = [array[np.minimum(np.arange(self.batch), count - 1)] for array in arrays]
        result = model.run(whole | dict(zip(self.inputs, arrays, strict=True)), list(self.rows))
        for name, empty in self.rows.items():
            if result[name].shape != (shape := (len(arrays[0]), *empty.shape[1:])):
                raise ShapeError(
                    f"output {name!r} has shape {result[name].shape} for one chunk, and not {shape}; "
                    "a Dask array needs rows of one shape, one for each row of the input"
                )
        return [array[:count] for array in result]

    def __call__(self, parcel: _Parcel, whole: dict[str, Any], *arrays: Any) -> tuple[NDArray[Any], ...]:
        count = len(arrays[0])
        if any(len(array) != count for array in arrays):
            raise InputError(f"the inputs' chunks have different lengths: {[len(array) for array in arrays]}")
        if count == 0:
            return tuple(self.rows.values())
        model = parcel.model(self.threads or max(1, _task_threads() - self.chunks + 1))
        step = self.batch or count
        starts = range(0, count, step)
        parts = [self._run(model, whole, [array[i : i + step] for array in arrays]) for i in starts]
        return tuple(parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True)))


def _split(model: Model, inputs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The Dask arrays, chunked alike along their rows and along nothing else; and the other values."""
    if not isinstance(inputs, Mapping | list | tuple):
        inputs = [da.asarray(inputs)]
    named = by_name(inputs, model.inputs.keys(), model._optional)
    arrays = {name: value for name, value in named.items() if isinstance(value, da.Array)}
    if not arrays:
        raise InputError("no input is a Dask array, so there are no chunks; see dask.array.from_array")
    for name, array in arrays.items():
        if array.ndim == 0 or any(map(math.isnan, array.shape[1:])):
            raise InputError(f"input {name!r} has shape {array.shape}, but needs rows of a known shape")
    first = next(iter(arrays.values()))
    is_counted = not any(math.isnan(array.shape[0]) for array in arrays.values())
    lengths = {name: array.shape[0] if is_counted else array.numblocks[0] for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"the inputs need as many {'rows' if is_counted else 'chunks'} each, not {lengths}")
    rows = {0: first.chunks[0]} if is_counted else {}
    return (
        {name: a.rechunk(rows | dict.fromkeys(range(1, a.ndim), -1)) for name, a in arrays.items()},
        {name: value for name, value in named.items() if name not in arrays},
    )


def _fixed_batch(model: Model, names: Sequence[str]) -> int | None:
    sizes = (info.shape[0] for info in model.inputs if info.name in names and info.shape)
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def _try(model: Model, feed: dict[str, Any], outputs: Any, count: int) -> dict[str, NDArray[Any]]:
    """Runs on made-up rows, so that a wrong input fails here and now. Gives the outputs without rows."""
    result = model.run(feed, outputs)
    for name, value in result.items():
        if not isinstance(value, np.ndarray) or value.shape[:1] != (count,):
            found = f"has shape {value.shape}" if isinstance(value, np.ndarray) else "is no tensor"
            raise ShapeError(
                f"output {name!r} {found} for {count} rows of input, so chunks of it cannot be joined; "
                "choose others with outputs="
            )
    return {name: value[:0].copy() for name, value in result.items()}


def _lay_out(job: _Job, parcel: _Parcel, whole: dict[str, Any], arrays: Sequence[Any]) -> list[Any]:
    """Dask's graph: a task for each chunk, which gives all outputs, and for each output one that picks it."""
    arguments: list[Any] = []
    for value, token in ((parcel, parcel.token), (whole, tokenize(whole))):
        arguments += [delayed(value, name=f"tolva-shared-{token}", traverse=False), None]
    labels = itertools.count(1)  # The rows' is 0. No other axis is shared, and each is one chunk.
    for array in arrays:
        arguments += [array, (0, *itertools.islice(labels, array.ndim - 1))]
    options: dict[str, Any] = {"concatenate": True, "align_arrays": False, "meta": np.empty(0, object)}
    results = da.blockwise(job, (0,), *arguments, token="tolva-predict", **options)
    return [
        da.blockwise(
            operator.itemgetter(index),
            tuple(range(empty.ndim)),
            *(results, (0,)),
            new_axes=dict(enumerate(empty.shape[1:], 1)),
            token="tolva-output",
            meta=empty,
        )
        for index, empty in enumerate(job.rows.values())
    ]


def predict(
    model: object,
    inputs: Any,
    *,
    outputs: Sequence[str] | None = None,
    batch_size: int | None = None,
    threads: int | None = None,
) -> Any:
    """Runs a model, or a source of one, lazily over the first axis of a Dask array or of several by name.

    One output is a Dask array, and several are a sequence of them that also takes names. A named value that
    is no Dask array goes whole to every run. A run takes a chunk, or `batch_size` rows of it. By default it
    computes on its task's thread, and on those of the worker's that no chunk would use.
    """
    model = model if isinstance(model, Model) else Model(model)
    arrays, whole = _split(model, inputs)
    first = next(iter(arrays.values()))
    fixed = _fixed_batch(model, list(arrays))
    if batch_size is not None and whole_number(batch_size, "batch_size", 1, 1 << 62) != (fixed or batch_size):
        raise ConfigError(f"batch_size is {batch_size}, but the model takes {fixed} rows; resize it first")
    if threads is None:
        threads = model.context._settings["threads"]
    else:
        threads = whole_number(threads, "threads", 1, _MAX_CORES)

    count = fixed or _TRIAL_ROWS
    trial = {
        name: np.full((count, *array.shape[1:]), "1" if array.dtype.kind in "OUT" else 1, array.dtype)
        for name, array in arrays.items()
    }
    rows = _try(model, whole | trial, outputs, count)
    job = _Job(tuple(arrays), rows, fixed or batch_size, fixed is not None, threads, first.numblocks[0])

    made = _lay_out(job, _Parcel(model), whole, list(arrays.values()))
    return made[0] if len(made) == 1 else Named(list(rows), made)
