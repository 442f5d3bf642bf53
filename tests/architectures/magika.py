"""Magika, as it comes from JAX by way of TensorFlow: every function is spelled out, broadcasts included."""

import numpy as np
from onnx import TensorProto

from tests.architectures.network import Network


def gelu(x):
    return x * (0.5 * (1.0 + (0.7978846 * (x + x * (x * (0.044715 * x)))).Tanh()))


def magika(length=512, width=16, filters=64, labels=50):
    def shape(*sizes):
        return batch.Concat(*np.int32(sizes)[:, None], axis=0).Cast(to=TensorProto.INT64)

    def broadcast(x, *sizes):
        return x.Reshape(shape(*sizes)).Expand(shape(*sizes))

    def normalize(x, count, *kept):
        """Over axis 1, which has `count` elements. `kept` are the sizes after it."""
        mean, square = (part.ReduceSum([1], keepdims=0) * (1 / count) for part in (x, x * x))
        variance = net.node("Max", 0.0, square - mean * mean)
        gain, bias = (make(1, count, *[1] * len(kept)) for make in (net.gain, net.bias))
        factor = (broadcast(variance, 1, *kept) + 1e-6).Sqrt().Reciprocal() * gain
        return (x - broadcast(mean, 1, *kept)) * factor + bias

    net = Network(opset=15)
    data = net.input("bytes", net.random.integers(0, 257, (1, length), np.int32), ["batch", length])
    batch = data.Shape().Cast(to=TensorProto.INT32).Slice([0], [1], [0])
    codes = np.arange(257, dtype=np.int32).reshape(1, 1, -1)
    one_hot = data.reshape(-1, length, 1).Expand(shape(length, 1)).Equal(codes).Cast(to=TensorProto.FLOAT)
    x = gelu(one_hot @ net.normal(257, width) + net.bias(1, 1, width))
    x = normalize(x.Reshape(shape(length // 4, 4 * width)), length // 4, 4 * width)
    x = x.unsqueeze(3).Slice(*np.int32([[0] * 4, [10**9] * 4, [0, 2, 1, 3], [1] * 4])).permute(0, 2, 1, 3)
    x = x.Conv(net.weights(filters, 4 * width, 5, 1, depth=20 * width))
    x = x.Slice([0] * 4, [2**31 - 1] * 3 + [1], [0, 1, 2, 3]).squeeze(3)
    x = normalize(gelu(x + net.bias(1, filters, 1)).GlobalMaxPool().squeeze(2), filters)
    x = x @ net.weights(filters, labels) + net.bias(1, labels)
    powers = (x - broadcast(net.node("Max", -np.inf, x.ReduceMax(axes=[1], keepdims=0)), 1)).Exp()
    return net.model(powers / broadcast(powers.ReduceSum([1], keepdims=0), 1))
