"""What a case should give and what it must cost, from one unoptimised run of ONNX Runtime."""

import dataclasses
import json
import math
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness.accuracy import as_array, worst_error
from benchmarks.models import cache
from benchmarks.models.cases import Case
from benchmarks.models.quantized import FLOAT_CASES
from benchmarks.models.tasks import Task

# A quantised model magnifies rounding, so engines disagree with each other by about as much as each
# does with float32. One passes if it is at most this much further from float32 than the reference is.
QUANTISED_SLACK = 1.25

# Multiply-adds by the direct method, from the shapes of the first two inputs and of the output.
MULTIPLIES = {
    "Conv": lambda x, weight, y: math.prod(y) * math.prod(weight[1:]),
    "ConvTranspose": lambda x, weight, y: math.prod(x) * math.prod(weight[1:]),
    "Gemm": lambda a, b, y: math.prod(a) * y[1],
    "MatMul": lambda a, b, y: math.prod(y) * a[-1],
}


@dataclasses.dataclass
class Reference:
    outputs: Path  # An .npz of the outputs, in order.
    names: list[str]
    operations: int  # Floating-point operations in convolutions and matrix products.
    weight_bytes: int  # Of those same nodes: rows of an embedding that are not looked up cost nothing.
    tolerance: float | None = None  # Set where the usual one does not apply.


def load_outputs(path: Path) -> list:
    return list(np.load(path).values())


def count_work(trace: list[dict]) -> dict:
    operations = weight_bytes = 0
    for node in (event["args"] for event in trace if event["name"].endswith("_kernel_time")):
        if node["op_name"] in MULTIPLIES:
            tensors = node["input_type_shape"][:2] + node["output_type_shape"]
            shapes = [shape for tensor in tensors for shape in tensor.values()]
            operations += 2 * MULTIPLIES[node["op_name"]](*shapes)
            weight_bytes += int(node["parameter_size"])
    return {"operations": operations, "weight_bytes": weight_bytes}


def unoptimised():
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def record(case: Case, outputs: Path, facts: Path) -> None:
    import onnxruntime

    with tempfile.TemporaryDirectory() as scratch:
        options = unoptimised()
        options.enable_profiling = True
        options.profile_file_prefix = f"{scratch}/trace"
        # Packed weights are missing from the trace.
        options.add_session_config_entry("session.disable_prepacking", "1")
        session = onnxruntime.InferenceSession(case.model(), options)
        np.savez(outputs, *map(as_array, session.run(None, case.feed())))
        trace = json.loads(Path(session.end_profiling()).read_text())
    names = [output.name for output in session.get_outputs()]
    facts.write_text(json.dumps({"names": names} | count_work(trace)))


def reference_for(case: Case) -> Reference:
    outputs = cache.folder("references") / f"{case.key}.npz"
    facts = cache.ensure(outputs.with_suffix(".json"), lambda target: record(case, outputs, target))
    own = Reference(outputs, tolerance=case.tolerance, **json.loads(facts.read_text()))
    if case.float_twin is None:
        return own
    exact = reference_for(FLOAT_CASES[case.float_twin].resized(**case.sizes)).outputs
    tolerance = QUANTISED_SLACK * worst_error(load_outputs(outputs), load_outputs(exact))
    # The machine's limits are measured for float32, and say nothing of integer arithmetic.
    return Reference(exact, own.names, operations=0, weight_bytes=0, tolerance=tolerance)


def unseen_outputs(task: Task) -> Path:
    """An .npz of the outputs in order, each stacked over the task's unseen feeds."""

    def write(target):
        import onnxruntime

        session = onnxruntime.InferenceSession(task.case.model(), unoptimised())
        results = [session.run(None, feed) for feed in task.feeds("unseen")]
        np.savez(target, *map(np.stack, zip(*results, strict=True)))

    return cache.ensure(cache.folder("references") / f"{task.case.name}_unseen.npz", write)
