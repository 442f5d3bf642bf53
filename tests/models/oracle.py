"""ONNX Runtime as the judge of whole models."""

import numpy as np
import onnxruntime

from benchmarks.harness.accuracy import relative_error

TOLERANCE = 1e-4


def run_onnxruntime(model, feeds, optimise=True):
    options = onnxruntime.SessionOptions()
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options)
    return [session.run(None, feed) for feed in feeds]


def assert_outputs_match(actual, expected, tolerance=TOLERANCE, where=""):
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"{where} output {index}"
        if theirs.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs, f"{where} output {index}")
        error = relative_error(ours, theirs)
        assert error <= tolerance, f"{where} output {index}: relative error {error:.2e}"


def check(run_tolva, case, sizes=({},)):
    """Compares a case at each of `sizes` in turn, with no call in between to announce them."""
    feeds = [case.make_feed(case.model(), **each) if each else case.feed() for each in sizes]
    results = zip(run_tolva(case.model(), feeds), run_onnxruntime(case.model(), feeds), strict=True)
    for each, (actual, expected) in zip(sizes, results, strict=True):
        assert_outputs_match(actual, expected, where=f"{case.name} {each}")
