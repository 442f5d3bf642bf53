"""The peers' own tools for narrower models, each set up as its makers advise.

``python -m benchmarks.harness.quantizers TASK QUANTIZER TARGET`` writes one file. A tool that calibrates gets
the task's tuning feeds, as `tolva.tune` does.
"""

import dataclasses
import functools
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.harness.accuracy import worst_error
from benchmarks.models import cache, sources
from benchmarks.models.quantized import Reader, with_channel_scales
from benchmarks.models.tasks import MAX_ERROR, TASKS, Task

LINEAR_LAYERS = ["MatMul", "Gemm"]
RANKING_FEEDS = 2


def folder_of(package: str, task: Task) -> Path:
    return cache.folder(f"converted/{package}-{importlib.metadata.version(package)}/{task.case.name}")


def preprocessed(task: Task):
    """With constants and batch norms folded, as ONNX Runtime's quantisers ask."""
    import onnx
    from onnxruntime.quantization import quant_pre_process

    def write(target):
        onnx.save(with_channel_scales(task.case.model()), target)
        quant_pre_process(target, target, skip_symbolic_shape=True)

    return onnx.load(cache.ensure(folder_of("onnxruntime", task) / "preprocessed.onnx", write))


def onnxruntime_dynamic(task: Task, target: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(preprocessed(task), target, op_types_to_quantize=LINEAR_LAYERS, per_channel=True)


def onnxruntime_static(task: Task, target: Path, method: str = "MinMax") -> None:
    """All of a convolutional network, but of a transformer only what its linear layers read."""
    from onnxruntime.quantization import CalibrationMethod, QuantType, quantize_static

    linear_layers_only = {
        "op_types_to_quantize": LINEAR_LAYERS,
        "extra_options": {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": LINEAR_LAYERS},
    }
    quantize_static(
        preprocessed(task),
        target,
        Reader(task.feeds("tuning")),
        per_channel=True,
        activation_type=QuantType.QUInt8,
        calibrate_method=CalibrationMethod[method],
        **(linear_layers_only if task.is_transformer else {}),
    )


def onnxruntime_blocks(task: Task, target: Path) -> None:
    """MatMulNBits in 8 bits. At accuracy level 4 the activations get a scale for each block, as in tolva."""
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    # Preprocessing turns products of fixed shapes into Gemm, which this tool passes over.
    source = with_channel_scales(task.case.model())
    quantizer = MatMulNBitsQuantizer(source, 8, 128, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    if not any(node.op_type == "MatMulNBits" for node in quantizer.model.nodes()):
        raise ValueError("the tool found nothing to quantise")
    onnx.save(quantizer.model.model, target)


def with_nncf(compress: Callable) -> Callable[[Task, Path], None]:
    """A writer of OpenVINO's format, from ``compress(nncf, model, task)``."""

    def write(task: Task, target: Path) -> None:
        import nncf
        import openvino

        model = openvino.Core().read_model(task.case.model())
        model.reshape({name: openvino.PartialShape(value.shape) for name, value in task.case.feed().items()})
        # The weights go to their final place at once; they count for nothing until the .xml is there.
        weights = target.with_name(target.name.partition("_")[2]).with_suffix(".bin")
        openvino.serialize(compress(nncf, model, task), target, weights)

    return write


def nncf_options(nncf, task: Task) -> dict:
    """The transformer mode spares norms and residuals, and smooths the activations."""
    feeds = task.feeds("tuning")
    return {
        "calibration_dataset": nncf.Dataset(feeds),
        "subset_size": len(feeds),
        "model_type": nncf.ModelType.TRANSFORMER if task.is_transformer else None,
        "preset": nncf.QuantizationPreset.MIXED,
    }


@with_nncf
def nncf_static(nncf, model, task: Task):
    return nncf.quantize(model, **nncf_options(nncf, task))


@with_nncf
def nncf_weights(nncf, model, _task: Task):
    """OpenVINO rounds the activations of such a layer as it runs, in groups."""
    return nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_SYM)


def nncf_controlled(max_error: float, nncf, model, task: Task):
    """NNCF's counterpart of `tolva.tune`: it gives layers back to floats until the error is small enough."""
    import openvino

    exact = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    pairs = [(feed, exact(feed).to_tuple()) for feed in task.feeds("tuning")]

    def quality(compiled, some_pairs):
        scores = [1 - worst_error(compiled(feed).to_tuple(), expected) for feed, expected in some_pairs]
        return float(np.min(scores)), scores

    return nncf.quantize_with_accuracy_control(
        model,
        validation_dataset=nncf.Dataset(pairs, lambda pair: pair[0]),
        validation_fn=quality,
        max_drop=max_error,
        advanced_accuracy_restorer_parameters=nncf.AdvancedAccuracyRestorerParameters(
            ranking_subset_size=RANKING_FEEDS, num_ranking_workers=1
        ),
        **nncf_options(nncf, task),
    )


@dataclasses.dataclass(frozen=True)
class Quantizer:
    package: str
    write: Callable[[Task, Path], None]
    for_transformers: bool = True
    for_convolutions: bool = True
    is_fallback: bool = False  # Slower than the package's earlier forms, so only for when none of them fits.

    def suits(self, task: Task) -> bool:
        return self.for_transformers if task.is_transformer else self.for_convolutions

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


def controlled(share: float) -> Quantizer:
    """NNCF stops once its own samples are within the limit, so unseen ones need a margin below the budget.

    It compiles the model several times for each layer, which would take too long for a transformer.
    """
    write = with_nncf(functools.partial(nncf_controlled, share * MAX_ERROR))
    return Quantizer("nncf", write, for_transformers=False, is_fallback=True)


QUANTIZERS = {
    "dynamic": Quantizer("onnxruntime", onnxruntime_dynamic, for_convolutions=False),
    "static": Quantizer("onnxruntime", onnxruntime_static),
    "percentile": Quantizer(
        "onnxruntime", functools.partial(onnxruntime_static, method="Percentile"), for_transformers=False
    ),
    "MatMulNBits": Quantizer("onnxruntime", onnxruntime_blocks, for_convolutions=False),
    "NNCF static": Quantizer("nncf", nncf_static),
    "NNCF weights": Quantizer("nncf", nncf_weights, for_convolutions=False),
    "NNCF controlled": controlled(0.8),
    "NNCF strict": controlled(0.5),
}


def quantized_file(task: Task, name: str, may_make: bool = True) -> Path:
    """Made once, in another process. Raises UnavailableError if the tool fails, or may not run."""
    package = QUANTIZERS[name].package

    def make(target):
        if not may_make:
            raise sources.UnavailableError("its file is not in the cache")
        command = [sys.executable, "-m", __spec__.name, task.case.name, name, target]
        sources.run(command, f"quantise {task.case.name} ({name})")

    return cache.ensure(folder_of(package, task) / f"{name}.{'xml' if package == 'nncf' else 'onnx'}", make)


if __name__ == "__main__":
    task_name, quantizer_name, path = sys.argv[1:]
    QUANTIZERS[quantizer_name].write(TASKS[task_name], Path(path))
