"""Builds cases from a few nodes, for benchmarks of one thing at a time."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.harness.measure import Settings, measure_all
from benchmarks.harness.reference import reference_for
from benchmarks.models.cases import Case

OPSET = 17
IR_VERSION = 8


def synthetic_case(name: str, shape: tuple[int, ...], make_graph, dtype: str = "float32") -> Case:
    """``make_graph()`` gives nodes that lead from "x", which has `shape`, to "y", and their weights."""

    def write(target):
        nodes, weights = make_graph()
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        graph = helper.make_graph(
            nodes,
            name,
            [helper.make_tensor_value_info("x", element, shape)],
            [helper.make_tensor_value_info("y", element, None)],
            [numpy_helper.from_array(value, weight) for weight, value in weights.items()],
        )
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION
        )
        onnx.save(onnx.shape_inference.infer_shapes(model), target)

    return Case(name, name, write, lambda _: {"x": np.random.default_rng(0).standard_normal(shape, dtype)})


def time_case(case: Case, settings: Settings) -> dict[str, float]:
    """Gives each engine's seconds, and ends the program if one fails."""
    results = measure_all(case, reference_for(case), settings)
    return {engine: result["seconds"] for engine, result in results.items()}
