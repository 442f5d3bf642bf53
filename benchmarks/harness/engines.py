"""Each engine, set up for the lowest latency in float32.

A loader takes a model file, a feed, the outputs' names and a thread count, imports its engine, and returns
a function that runs the feed once and gives the outputs in order. Those of tolva, ONNX Runtime and OpenVINO
read the feed's dict anew in each run, so its arrays may be replaced with others of the same shapes.
"""

import dataclasses
import importlib.metadata
from collections.abc import Callable

import numpy as np

# Peers take shortcuts of their own, such as Winograd with large tiles; above this they are wrong.
PEER_TOLERANCE = 1e-3
TOLVA_TOLERANCE = 1e-4


def load_tolva(path, feed, _outputs, threads, precision=None):
    import tolva

    model = tolva.Model(path, tolva.Context(threads=threads), precision=precision)
    return lambda: model.run(feed)


def load_onnxruntime(path, feed, outputs, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(outputs, feed)


def load_openvino(path, feed, _outputs, threads, precision="float32"):
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    # A decoder's lengths change with every token, so fixing them would time what nobody can run.
    if not any(name.startswith("past") for name in feed):
        model.reshape({name: openvino.PartialShape(value.shape) for name, value in feed.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    if precision != "default":  # Left alone, it takes bfloat16 where the processor has it.
        settings["INFERENCE_PRECISION_HINT"] = {"float32": "f32", "bfloat16": "bf16"}[precision]
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


def load_ncnn(path, feed, outputs, threads):
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = threads
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage", "vulkan_compute"):
        setattr(net.opt, f"use_{option}", False)
    if net.load_param(f"{path}/model.param") != 0 or net.load_model(f"{path}/model.bin") != 0:
        raise RuntimeError("cannot load the converted model")
    arrays = [narrow_integers(value)[0] for value in feed.values()]  # ncnn has no batch axis.

    def run():
        with net.create_extractor() as extractor:
            for index, array in enumerate(arrays):
                extractor.input(f"in{index}", ncnn.Mat(array).clone())
            results = [extractor.extract(f"out{index}") for index in range(len(outputs))]
            if any(status != 0 for status, _ in results):
                raise RuntimeError("the run failed")
            return [np.array(result)[None] for _, result in results]

    return run


def load_mnn(path, feed, outputs, threads):
    from MNN import expr, nn

    runtime = nn.create_runtime_manager(({"backend": 0, "precision": "high", "numThread": threads},))
    net = nn.load_module_from_file(f"{path}/model.mnn", list(feed), outputs, runtime_manager=runtime)
    arrays = [narrow_integers(value) for value in feed.values()]
    inputs = [
        expr.const(array, list(array.shape), expr.NCHW, expr.int if array.dtype.kind == "i" else expr.float)
        for array in arrays
    ]
    results = []  # `read` gives views, so their owners must outlive the call.

    def run():
        results[:] = [expr.convert(result, expr.NCHW) for result in net.forward(inputs)]
        return [result.read() for result in results]

    return run


def narrow_integers(array: np.ndarray) -> np.ndarray:
    return array.astype(np.int32) if array.dtype == np.int64 else array


@dataclasses.dataclass(frozen=True)
class Engine:
    title: str
    package: str
    load: Callable
    tolerance: float = PEER_TOLERANCE

    @property
    def version(self) -> str:
        try:
            return importlib.metadata.version(self.package)
        except importlib.metadata.PackageNotFoundError:
            return importlib.import_module(self.package).__version__


ENGINES = {
    "tolva": Engine("tolva", "tolva", load_tolva, TOLVA_TOLERANCE),
    "onnxruntime": Engine("ONNX Runtime", "onnxruntime", load_onnxruntime),
    "openvino": Engine("OpenVINO", "openvino", load_openvino),
    "ncnn": Engine("ncnn", "ncnn", load_ncnn),
    "mnn": Engine("MNN", "MNN", load_mnn),
}
