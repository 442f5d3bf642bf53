"""Each engine's fastest way to decode, keeping the cache to itself.

A loader takes a model file and a thread count, and returns a function that starts a sequence. That gives a
function from the next tokens' feed, without any past, to their logits.
"""

import functools
from pathlib import Path

import numpy as np

from benchmarks.models import cache


def present_of(past: str) -> str:
    return past.replace("past_key_values", "present")


def token_feed(ids: np.ndarray, position: int) -> dict:
    end = position + len(ids)
    return {
        "input_ids": np.int64(ids)[None],
        "attention_mask": np.ones((1, end), np.int64),
        "position_ids": np.arange(position, end)[None],
    }


def load_tolva(path, threads, **options):
    import tolva

    model = tolva.Model(path, tolva.Context(threads=threads), **options)

    def start():
        state = model.stateful()
        return lambda feed: state.run(feed)[0]

    return start


def load_onnxruntime(path, threads):
    """With IO binding: each present is bound as the next past, and never becomes an array."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    pasts = {info.name: info.shape for info in session.get_inputs() if info.name.startswith("past")}

    def start():
        empty = [np.zeros((1, shape[1], 0, shape[3]), np.float32) for shape in pasts.values()]
        memory = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, empty))

        def step(feed):
            binding = session.io_binding()
            for name, array in feed.items():
                binding.bind_cpu_input(name, array)
            binding.bind_output("logits")
            for name, value in zip(pasts, memory, strict=True):
                binding.bind_ortvalue_input(name, value)
                binding.bind_output(present_of(name))
            session.run_with_iobinding(binding)
            logits, *memory[:] = binding.get_outputs()
            return logits.numpy()

        return step

    return start


def openvino_request(model, threads):
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    return openvino.Core().compile_model(model, "CPU", settings).create_infer_request()


def load_openvino(path, threads):
    """The model as it is, with each present fed back as the next past."""
    request = openvino_request(path, threads)
    pasts = {port.any_name: port.partial_shape for port in request.model_inputs if "past" in port.any_name}

    def start():
        memory = {
            name: np.zeros((1, shape[1].min_length, 0, shape[3].min_length), np.float32)
            for name, shape in pasts.items()
        }

        def step(feed):
            results = request.infer(feed | memory, share_inputs=True)
            memory.update({name: results[present_of(name)] for name in pasts})
            return results["logits"]

        return step

    return start


def load_stateful_openvino(path, threads):
    """In its stateful form, with the reordering of beams that its fused attention looks for."""
    import openvino
    from openvino import opset13
    from openvino._offline_transformations import apply_make_stateful_transformation

    model = openvino.Core().read_model(path)
    pasts = [port for port in model.inputs if port.any_name.startswith("past")]
    beams = opset13.parameter([-1], np.int32, name="beams")
    beams.output(0).set_names({"beams"})
    model.add_parameters([beams])
    for port in pasts:
        readers = port.get_target_inputs()
        reordered = opset13.gather(port, beams, opset13.constant(0))
        for reader in readers:
            reader.replace_source_output(reordered.output(0))
    apply_make_stateful_transformation(model, {port.any_name: present_of(port.any_name) for port in pasts})
    batch = opset13.shape_of(beams)
    for node in model.get_ops():
        if node.get_type_name() == "ReadValue":
            rest = np.int64([size.min_length for size in node.get_output_partial_shape(0)][1:])
            shape = opset13.concat([batch, opset13.constant(rest)], axis=0)
            node.set_arguments([opset13.broadcast(opset13.constant(np.float32(0)), shape)])
    model.validate_nodes_and_infer_types()
    request = openvino_request(model, threads)

    def start():
        request.reset_state()
        first_beam = {"beams": np.zeros(1, np.int32)}
        return lambda feed: request.infer(feed | first_beam, share_inputs=True, share_outputs=True)[0]

    return start


def with_matmul_nbits(path: Path, accuracy_level: int) -> Path:
    """The model as ONNX Runtime's quantiser writes it, in 4 bits and blocks of 32."""

    def quantize(target):
        import onnx
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=32, accuracy_level=accuracy_level)
        quantizer.process()
        onnx.save(quantizer.model.model, target)

    return cache.ensure(cache.folder("models") / f"{path.stem}_nbits{accuracy_level}.onnx", quantize)


def on_matmul_nbits(load, accuracy_level):
    return lambda path, threads: load(with_matmul_nbits(path, accuracy_level), threads)


# "w4a8" is 4-bit weights with 8-bit activations. Accuracy level 4 asks for those too.
DECODERS = {
    "tolva": load_tolva,
    "onnxruntime": load_onnxruntime,
    "openvino": load_openvino,
    "openvino:stateful": load_stateful_openvino,
    **{f"tolva:{form}": functools.partial(load_tolva, weights=form) for form in ("float16", "int8", "int4")},
    "tolva:w8a8": functools.partial(load_tolva, weights="int8", precision="int8"),
    "tolva:w4a8": functools.partial(load_tolva, weights="int4", precision="int8"),
    "tolva:nbits": on_matmul_nbits(load_tolva, 0),
    "tolva:nbits-int8": on_matmul_nbits(load_tolva, 4),
    "onnxruntime:nbits": on_matmul_nbits(load_onnxruntime, 0),
    "onnxruntime:nbits-int8": on_matmul_nbits(load_onnxruntime, 4),
}
