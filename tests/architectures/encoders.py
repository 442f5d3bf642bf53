"""Transformer encoders of one layer, as PyTorch exports those of the transformers library."""

import numpy as np
from onnx import TensorProto

from tests.architectures.network import Network, conv, gelu, gemm, layer_norm, linear

WIDTH, HEADS, DEPTH = 64, 2, 32


def bert(net, lengths, embed, project):
    """`embed(indices, rows)` and `project(x, inputs, outputs)` are the layers that have large weights."""

    def heads(x):
        return x.reshape(x.size(0), x.size(1), HEADS, DEPTH)

    axes, shape = ["batch_size", "sequence_length"], (len(lengths), max(lengths))
    ids = net.input("input_ids", net.random.integers(0, 100, shape), axes)
    mask = net.input("attention_mask", np.int64(np.arange(shape[1]) < np.vstack(lengths)), axes)
    kinds = net.input("token_type_ids", np.zeros(shape, np.int64), axes)
    mask = (1.0 - mask.unsqueeze(1).unsqueeze(2).Cast(to=TensorProto.FLOAT)) * np.finfo(np.float32).min
    positions = net.node("Slice", np.arange(64)[None], [0], ids.size(1).unsqueeze(0), [1], [1])
    x = layer_norm(embed(ids, 100) + embed(kinds, 2) + embed(positions, 64), WIDTH)
    q, k, v = (heads(project(x, WIDTH, WIDTH)) for _ in range(3))
    scores = q.permute(0, 2, 1, 3) @ k.permute(0, 2, 3, 1) / DEPTH**0.5 + mask
    y = (scores.Softmax(axis=3) @ v.permute(0, 2, 1, 3)).permute(0, 2, 1, 3)
    x = layer_norm(project(y.reshape(y.size(0), y.size(1), WIDTH), WIDTH, WIDTH) + x, WIDTH)
    y = project(gelu(project(x, WIDTH, 4 * WIDTH)), 4 * WIDTH, WIDTH)
    return net.model(layer_norm(y + x, WIDTH))


def embedding(indices, rows):
    return indices.net.node("Gather", indices.net.normal(rows, WIDTH), indices)


def minilm_short():
    return bert(Network(opset=11), [16], embedding, linear)


def minilm_batch():
    return bert(Network(opset=11), [48, 21, 33], embedding, linear)


def minilm_int8():
    """After ONNX Runtime's dynamic quantisation, which quantises a tensor once for all that read it."""
    net = Network(opset=11)
    quantized = {}

    def embed(indices, rows):
        table = net.random.integers(0, 256, (rows, WIDTH), np.uint8)
        return net.node("Gather", table, indices).DequantizeLinear(0.01, np.uint8(128))

    def project(x, inputs, outputs):
        if x not in quantized:
            quantized[x] = x.DynamicQuantizeLinear(outputs=3)
        codes, scale, zero = quantized[x]
        weights = net.random.integers(-63, 64, (inputs, outputs), np.int8)
        scales = scale * (net.gain(outputs) / np.float32(36 * inputs**0.5))
        sums = codes.MatMulInteger(weights, zero, np.zeros(outputs, np.int8))
        return net.bias(outputs) + sums.Cast(to=TensorProto.FLOAT) * scales

    return bert(net, [48, 21, 33], embed, project)


def attend(q, k, v, length, scale):
    """scaled_dot_product_attention, which gives each of Q and K the root of the scale, and the projection."""
    q, k, v = (x.reshape(1, length, -1, DEPTH) for x in (q, k, v))
    scores = (q.permute(0, 2, 1, 3) * scale**0.5) @ (k.permute(0, 2, 3, 1) * scale**0.5)
    y = (scores.Softmax(axis=-1) @ v.permute(0, 2, 1, 3)).reshape(1, -1, length, DEPTH)
    return linear(y.permute(0, 2, 1, 3).reshape(1, length, -1), WIDTH, WIDTH)


def feed_forward(x):
    return linear(gelu(linear(layer_norm(x, WIDTH), WIDTH, 4 * WIDTH)), 4 * WIDTH, WIDTH)


def vit_base():
    net = Network(opset=17)
    x = conv(net.input("input", net.normal(1, 3, 64, 64)), 3, WIDTH, 16, 16, pads=[0] * 4)
    x = x.Reshape(x.Shape().Slice([0], [2], [0]).Concat([-1], axis=0)).permute(0, 2, 1)
    summary = net.node("Identity", net.normal(1, 1, WIDTH)).expand(1, -1, -1)
    x = summary.Concat(x, axis=1) + net.normal(1, 17, WIDTH)
    y = layer_norm(x, WIDTH)
    x = attend(*(linear(y, WIDTH, WIDTH) for _ in range(3)), 17, DEPTH**-0.5) + x
    x = layer_norm(feed_forward(x) + x, WIDTH)
    return net.model(gemm(x.Gather(0, axis=1), WIDTH, 100))


def whisper_encoder():
    net = Network(opset=17)
    x = gelu(conv(net.input("input_features", net.normal(1, 80, 200)), 80, WIDTH, 3, axes=1))
    x = gelu(conv(x, WIDTH, WIDTH, 3, 2, axes=1)).permute(0, 2, 1) + net.normal(100, WIDTH)
    y = layer_norm(x, WIDTH)
    q, k, v = linear(y, WIDTH, WIDTH) * DEPTH**-0.5, y @ net.weights(WIDTH, WIDTH), linear(y, WIDTH, WIDTH)
    x = x + attend(q, k, v, 100, 1.0)
    return net.model(layer_norm(x + feed_forward(x), WIDTH))
