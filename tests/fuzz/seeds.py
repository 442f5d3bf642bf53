"""A pytest plugin that keeps the small models that the tests run, as seeds for the fuzzers:

    pytest -p tests.fuzz.seeds --seeds FOLDER

Each input gets what it was fed as its default, so that a mutation of the file also reaches run-time values.
"""

import contextlib
import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import tolva

MAX_BYTES = 6000
CONTAINER_SHARE = 8
CONFIGS = [
    "[execution_plan]\nconv1=data_type:float16\nhead/*=data_type:float32\n",
    "\ufeff# note\r\n[other]\r\na=1\r\n"
    "[execution_plan]\r\ntype:Conv = data_type:bf16 ; why\r\n*a*?=data_type:half",
    "[execution_plan]\nconv1=data_type:int8\ntype:MatMul=i8\n",
    '[execution_plan]\n"a=b [c]#2"=data_type:float16, format:NCHW\n',
    "“层/*”\xa0=\u3000'half' // größe\r\r\n\x1a",
]


def kind_of(model):
    """Models of one kind would reach much the same code."""
    nodes = [(n.op_type, len(n.input), [(a.name, a.s) for a in n.attribute]) for n in model.graph.node]
    tensors = [(tensor.data_type, len(tensor.dims)) for tensor in model.graph.initializer]
    return hashlib.sha1(repr((nodes, tensors)).encode()).hexdigest()


def keep(folder, source, feed):
    model = onnx.load_from_string(source)
    if not isinstance(feed, Mapping):
        feed = dict(zip((value.name for value in model.graph.input), feed, strict=False))
    arrays = {name: array for name, array in feed.items() if isinstance(array, np.ndarray | np.generic)}
    if len(source) + sum(array.nbytes for array in arrays.values()) > MAX_BYTES:
        return
    for name in sorted(arrays.keys() - {tensor.name for tensor in model.graph.initializer}):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(arrays[name]), name))
    model.ir_version = max(model.ir_version, 4)
    kind = kind_of(model)
    if not (folder / "model" / kind).exists():
        (folder / "model" / kind).write_bytes(model.SerializeToString())


def pytest_addoption(parser):
    parser.addoption("--seeds", type=Path, required=True)


def pytest_configure(config):
    folder = config.getoption("seeds").resolve()
    for name in ("model", "container", "config"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for index, text in enumerate(CONFIGS):
        (folder / "config" / str(index)).write_bytes(text.encode())
    create, run = tolva.Model.__init__, tolva.Model.run
    latest = {}

    def create_and_note(self, source, *arguments, **options):
        create(self, source, *arguments, **options)
        data = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
        latest.clear()
        if isinstance(data, bytes) and len(data) < MAX_BYTES:
            latest[id(self)] = data

    def run_and_keep(self, feed, *arguments, **options):
        if source := latest.pop(id(self), None):
            with contextlib.suppress(Exception):  # Tests also feed what is no tensor.
                keep(folder, source, feed)
        return run(self, feed, *arguments, **options)

    tolva.Model.__init__, tolva.Model.run = create_and_note, run_and_keep


def pytest_sessionfinish(session):
    folder = session.config.getoption("seeds").resolve()
    for index, path in enumerate(sorted((folder / "model").iterdir())[::CONTAINER_SHARE]):
        with contextlib.suppress(tolva.Error):
            weights = (None, None, "float16", "int8", "int4")[index % 5]
            tolva.convert(
                path, folder / "container" / f"{path.name}.tolva", weights=weights, packed=not weights
            )
