"""ONNX's own backend tests, as plain data."""

import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test import loader
from onnx.backend.test.runner import Runner

from benchmarks.models import cache


class Case(NamedTuple):
    model: bytes
    data_sets: list[tuple[list[Any], list[Any]]]
    rtol: float
    atol: float


def _plain(values):
    return [
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value for value in values
    ]


def _generate_node_cases(target):
    with np.errstate(all="ignore"):
        tests = loader.load_model_tests(kind="node")
    cases = {
        test.name: (
            test.model.SerializeToString(),
            [tuple(map(_plain, pair)) for pair in test.data_sets],
            test.rtol,
            test.atol,
        )
        for test in tests
    }
    target.write_bytes(pickle.dumps(cases))


def node_cases():
    """The package computes these, which takes longer than running them, so they are kept."""
    name = f"onnx-{onnx.__version__}-numpy-{np.__version__}.pickle"
    path = cache.ensure(cache.folder("conformance") / name, _generate_node_cases)
    return {name: Case(*fields) for name, fields in pickle.loads(path.read_bytes()).items()}


def _read_values(folder, stem, infos):
    values = []
    for index, path in enumerate(sorted(folder.glob(f"{stem}_*.pb"))):
        Runner._load_proto(None, str(path), values, infos[index].type)
    return values


def simple_cases():
    cases = {}
    for test in loader.load_model_tests(kind="simple"):
        model = onnx.load(Path(test.model_dir, "model.onnx"))
        data_sets = [
            (
                _read_values(folder, "input", model.graph.input),
                _read_values(folder, "output", model.graph.output),
            )
            for folder in Path(test.model_dir).glob("test_data_set_*")
        ]
        cases[test.name] = Case(model.SerializeToString(), data_sets, test.rtol, test.atol)
    return cases


def light_cases():
    """Whole networks whose weights are constants, so that their files are small."""
    cases = {}
    for test in loader.load_model_tests(kind="real"):
        path = Path(loader.DATA_DIR, "light", Path(test.url).name)
        model = onnx.load(path)
        stored = {tensor.name for tensor in model.graph.initializer}
        inputs = [
            Runner.generate_dummy_data(info, name=test.model_name)
            for info in model.graph.input
            if info.name not in stored
        ]
        outputs = _read_values(path.parent, f"{path.stem}_output", model.graph.output)
        cases[test.name] = Case(model.SerializeToString(), [(inputs, outputs)], test.rtol, test.atol)
    return cases
