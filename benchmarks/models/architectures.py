"""Networks of other kinds than the benchmark's, to show whether its gains are general.

`make bench-architectures` times them all.
"""

import numpy as np
import onnx
from onnx import helper

from benchmarks.models import samples
from benchmarks.models.cases import GPT2, Case, by_name, decoder_feed, image_feed
from benchmarks.models.sources import Source, exported

TO_CHANNELS_FIRST = [0, 3, 1, 2]
TO_CHANNELS_LAST = [0, 2, 3, 1]
SPATIAL = {"Conv", "MaxPool", "AveragePool", "GlobalAveragePool"}


def channels_last(source: Source) -> Source:
    """The form that a converter from TensorFlow leaves: images are NHWC, and transposed around each window.

    The network must have nothing else that knows an axis.
    """

    def write(target):
        source(target)
        model = onnx.load(target)
        nodes = []
        for node in model.graph.node:
            if node.op_type not in SPATIAL:
                nodes.append(node)
                continue
            image, result = node.input[0], node.output[0]
            node.input[0], node.output[0] = f"{result}/in", f"{result}/out"
            nodes.append(helper.make_node("Transpose", [image], node.input[:1], perm=TO_CHANNELS_FIRST))
            nodes.append(node)
            nodes.append(helper.make_node("Transpose", node.output[:1], [result], perm=TO_CHANNELS_LAST))
        (declared,) = model.graph.input
        shape = [declared.type.tensor_type.shape.dim[axis].dim_value for axis in TO_CHANNELS_LAST]
        image = helper.make_tensor_value_info(declared.name, onnx.TensorProto.FLOAT, shape)
        graph = helper.make_graph(
            nodes, "channels last", [image], model.graph.output, model.graph.initializer
        )
        onnx.save(
            helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version), target
        )

    return write


def network(name: str, title: str, model: str, shape: tuple[int, ...], form: str) -> Case:
    """`form` is "torchscript" or "dynamo", PyTorch's two exporters, or "channels-last"."""
    described = f"{model}@{'x'.join(map(str, shape))}"
    if form == "channels-last":
        source = channels_last(exported("network", described))
        shape = tuple(shape[axis] for axis in TO_CHANNELS_LAST)
    else:
        source = exported("network", described, form)
    return Case(
        name, title, source, lambda _: {"input": np.random.default_rng(0).standard_normal(shape, np.float32)}
    )


def text_encoder(name: str, title: str, repository: str, attention: str, exporter: str) -> Case:
    def make_feed(_model, batch=1, length=128):
        ids = samples.tokens(repository, batch, length)
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    return Case(name, title, exported("text_encoder", f"{repository}@{attention}", exporter), make_feed)


IMAGE = (1, 3, 224, 224)

CONVOLUTIONAL = by_name(
    network("densenet", "DenseNet-121", "timm/densenet121", IMAGE, "torchscript"),
    network("resnext", "ResNeXt-26", "timm/resnext26ts", (1, 3, 256, 256), "torchscript"),
    network("regnet", "RegNetY-400MF", "timm/regnety_004", IMAGE, "dynamo"),
    network("shufflenet", "ShuffleNetV2", "torchvision/shufflenet_v2_x1_0", IMAGE, "dynamo"),
    network("inception", "Inception-v3", "timm/inception_v3", (1, 3, 299, 299), "torchscript"),
    network("ghostnet", "GhostNet, odd size", "timm/ghostnet_100", (1, 3, 199, 251), "torchscript"),
    network("mnasnet", "MnasNet, channels-last", "timm/mnasnet_100", IMAGE, "channels-last"),
    network("convnext", "ConvNeXt-Nano", "timm/convnext_nano", IMAGE, "torchscript"),
    network("unet", "U-Net", "unet", (1, 3, 200, 264), "dynamo"),
    network("detector", "YOLO-style detector", "detector", (1, 3, 480, 640), "torchscript"),
    network("deeplab", "DeepLabV3", "deeplab", (1, 3, 321, 321), "torchscript"),
    network("vocoder", "Vocoder", "vocoder", (1, 80, 100), "torchscript"),
    network("video", "R(2+1)D-18", "torchvision/r2plus1d_18", (1, 3, 8, 64, 64), "torchscript"),
    network("video3d", "R3D-18", "torchvision/r3d_18", (1, 3, 8, 64, 64), "dynamo"),
)

TRANSFORMERS = by_name(
    text_encoder("distilbert", "DistilBERT", "distilbert/distilbert-base-uncased", "sdpa", "dynamo"),
    text_encoder("mpnet", "MPNet", "sentence-transformers/all-mpnet-base-v2", "eager", "torchscript"),
    text_encoder("t5", "Flan-T5-small encoder", "google/flan-t5-small", "eager", "torchscript"),
    Case(
        "dinov2",
        "DINOv2-small",
        exported("signal_encoder", "facebook/dinov2-small@1x3x224x224", "dynamo"),
        image_feed,
    ),
    Case(
        "wav2vec2",
        "wav2vec 2.0",
        exported("signal_encoder", f"facebook/wav2vec2-base-960h@1x{2 * samples.SPEECH_RATE}"),
        lambda _model: {"input": samples.speech()[None, : 2 * samples.SPEECH_RATE]},
        # It amplifies rounding: ONNX Runtime's own optimised and unoptimised runs differ by 6e-5.
        tolerance=2e-4,
    ),
    network("swin", "Swin-T", "timm/swin_tiny_patch4_window7_224", IMAGE, "torchscript"),
    Case(
        "distilgpt2", "DistilGPT-2 prompt", exported("decoder", "distilbert/distilgpt2"), decoder_feed(GPT2)
    ).resized(past=0, length=64),
)

ARCHITECTURES = CONVOLUTIONAL | TRANSFORMERS

if __name__ == "__main__":
    print(",".join(CONVOLUTIONAL), ",".join(TRANSFORMERS))
