"""A trained ResNet-18 and two photographs, for the notebooks that need a real image network."""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_images

import tolva
from tolva import ops

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def graph():
    """The network, built from its published weights."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def layer(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        pads = [kernel.shape[-1] // 2] * 4
        x = ops.Conv(x, kernel, strides=[stride, stride], pads=pads, name=conv.replace(".", "/"))
        statistics = (weights[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var"))
        return ops.BatchNormalization(x, *statistics, name=norm.replace(".", "/"))

    def block(x, key, stride):
        name = key.replace(".", "/")
        y = ops.Relu(layer(x, f"{key}.conv1", f"{key}.bn1", stride), name=f"{name}/relu")
        y = layer(y, f"{key}.conv2", f"{key}.bn2")
        if stride > 1:
            x = layer(x, f"{key}.downsample.0", f"{key}.downsample.1", stride)
        return ops.Relu(ops.Add(x, y, name=f"{name}/add"), name=f"{name}/out")

    image = ops.Data("image", ["batch", 3, 288, 288], format="NCHW")
    x = ops.Relu(layer(image, "conv1", "bn1", stride=2), name="relu")
    x = ops.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, name="maxpool")
    for stage in (1, 2, 3, 4):
        x = block(x, f"layer{stage}.0", stride=1 if stage == 1 else 2)
        x = block(x, f"layer{stage}.1", stride=1)
    x = ops.Flatten(ops.GlobalAveragePool(x, name="pool"), name="flatten")
    matrix = ops.Const(weights["fc.weight"], name="fc/weight")
    logits = ops.Gemm(x, matrix, weights["fc.bias"], transB=1, name="fc")
    return tolva.Graph("resnet18", [image], {"logits": logits})


def labels():
    """ImageNet's classes."""
    config = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text("utf-8"))
    return [config["id2label"][str(index)].split(",")[0] for index in range(1000)]


def photographs():
    """scikit-learn's two, cut to 288 by 288 pixels: as pictures, and as the network's input."""
    tower, flower = load_sample_images().images
    rows = np.linspace(0, len(tower) - 1, 288).astype(int)
    pictures = np.stack([tower[rows][:, rows], flower[rows][:, rows + 106]])
    return pictures, ((pictures / np.float32(255) - MEAN) / DEVIATION).transpose(0, 3, 1, 2)
