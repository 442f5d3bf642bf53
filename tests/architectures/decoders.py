"""Decoders of one layer, as PyTorch exports those of the transformers library, fed a token and a cache."""

import numpy as np
from onnx import TensorProto

from tests.architectures.network import END, Network, layer_norm, silu

WIDTH, HEADS, DEPTH, WORDS, PAST = 128, 4, 32, 200, 128


def inputs(cached_heads):
    net = Network(opset=17)
    cache = net.normal(2, 1, cached_heads, PAST, DEPTH)
    axes = ["batch", cached_heads, "past_length", DEPTH]
    return (
        net.input("input_ids", np.int64([[7]]), ["batch", "length"]),
        net.input("attention_mask", np.ones((1, PAST + 1), np.int64), ["batch", "total_length"]),
        net.input("position_ids", np.int64([[PAST]]), ["batch", "length"]),
        net.input("past_key_values.0.key", cache[0], axes),
        net.input("past_key_values.0.value", cache[1], axes),
    )


def causal_mask(padding, x, keys):
    """Whether each query may see each key. The library indexes the padding by ranges over every axis."""

    def count(size):
        return x.net.node("Range", 0, size.Cast(to=TensorProto.INT64), 1)

    batch, length, past = x.size(0), x.size(1), keys.size(2)
    padding = padding.Cast(to=TensorProto.BOOL)
    row = count(batch).unsqueeze(1).unsqueeze(2).unsqueeze(3)
    query = (count(length) + past).unsqueeze(0).unsqueeze(1).unsqueeze(3)
    key = count(past + length).unsqueeze(0).unsqueeze(1).unsqueeze(2)
    causal = x.net.node("And", True, key.LessOrEqual(query).Cast(to=TensorProto.BOOL))
    index = key + row * padding.Shape().Gather([1], axis=0)
    present = padding.Flatten(axis=2).Gather(index, axis=0).reshape(-1).Reshape(index.Shape())
    return causal.And(present.Cast(to=TensorProto.BOOL)).expand(batch, -1, length, past + length)


def split_heads(x):
    return x.reshape(x.size(0), x.size(1), -1, DEPTH).permute(0, 2, 1, 3)


def attend(q, k, v, mask):
    scores = (q * DEPTH**-0.25) @ (k.permute(0, 1, 3, 2) * DEPTH**-0.25)
    weights = (scores + mask.Where([0.0], [-np.inf])).Softmax(axis=-1)
    y = weights.IsNaN().Where([0.0], weights) @ v
    y = y.reshape(y.size(0), -1, q.size(2), v.size(3)).permute(0, 2, 1, 3)
    return y.reshape(y.size(0), y.size(1), -1)


def gpt2():
    def project(x, inputs, outputs):
        rows = x.reshape(-1, x.Shape().Slice([-1], [END], [0]).squeeze(0))
        return rows.Gemm(net.weights(inputs, outputs), net.bias(outputs)).reshape(
            x.size(0), x.size(1), outputs
        )

    def gelu(x):
        return x * 0.5 * (((x + x.Pow(3.0) * 0.044715) * 0.7978846).Tanh() + 1.0)

    ids, padding, positions, keys, values = inputs(HEADS)
    net, length = ids.net, ids.size(1)
    ids = ids.reshape(-1, length)
    words = net.node("Gather", net.normal(WORDS, WIDTH), ids)
    x = words + net.node("Gather", net.normal(2 * PAST, WIDTH), positions).Cast(to=TensorProto.FLOAT)
    mask = causal_mask(padding.reshape(ids.size(0), -1), words, keys)
    packed = project(layer_norm(x, WIDTH), WIDTH, 3 * WIDTH)
    q, k, v = map(split_heads, packed.Split([WIDTH] * 3, axis=2, outputs=3))
    keys, values = keys.Concat(k, axis=-2), values.Concat(v, axis=-2)
    x = project(attend(q, keys, values, mask), WIDTH, WIDTH) + x
    x = x + project(gelu(project(layer_norm(x, WIDTH), WIDTH, 4 * WIDTH)), 4 * WIDTH, WIDTH)
    return net.model(
        layer_norm(x, WIDTH).reshape(-1, length, WIDTH) @ net.weights(WIDTH, WORDS), keys, values
    )


def smollm2(shared=2):
    """`shared` query heads read each head of the cache."""

    def rms_norm(x):
        x = x.Cast(to=TensorProto.FLOAT)
        inverse = 1.0 / (x.Pow(2.0).ReduceMean(axes=[-1], keepdims=1) + 1e-5).Sqrt()
        return net.gain(WIDTH) * (x * inverse).Cast(to=TensorProto.FLOAT)

    def rotate(x):
        half = (x.size(3) / 2).Cast(to=TensorProto.INT64).unsqueeze(0)
        low, high = x.Slice([0], half, [3], [1]), x.Slice(half, [END], [3], [1])
        return x * cos + high.Neg().Concat(low, axis=-1) * sin

    def repeat(x):
        batch, heads, length, depth = map(x.size, range(4))
        x = x.unsqueeze(2).expand(batch, heads, shared, length, depth)
        return x.reshape(batch, heads * shared, length, depth)

    ids, padding, positions, keys, values = inputs(HEADS // shared)
    net = ids.net
    x = net.node("Gather", net.normal(WORDS, WIDTH), ids)
    mask = causal_mask(padding, x, keys)
    angles = positions.unsqueeze(2).Cast(to=TensorProto.FLOAT) * 1e5 ** -np.linspace(0, 1, DEPTH // 2)
    angles = angles.Concat(angles, axis=-1)
    cos, sin = ((wave * 1.0).Cast(to=TensorProto.FLOAT).unsqueeze(1) for wave in (angles.Cos(), angles.Sin()))
    y = rms_norm(x)
    q, k, v = (
        split_heads(y @ net.weights(WIDTH, width)) for width in (WIDTH, WIDTH // shared, WIDTH // shared)
    )
    q, keys, values = rotate(q), keys.Concat(rotate(k), axis=-2), values.Concat(v, axis=-2)
    x = x + attend(q, repeat(keys), repeat(values), mask) @ net.weights(WIDTH, WIDTH)
    y = rms_norm(x)
    y = silu(y @ net.weights(WIDTH, 2 * WIDTH)) * (y @ net.weights(WIDTH, 2 * WIDTH))
    x = x + y @ net.weights(2 * WIDTH, WIDTH)
    return net.model(rms_norm(x) @ net.weights(WIDTH, WORDS), keys, values)
