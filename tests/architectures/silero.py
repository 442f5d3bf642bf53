"""Silero's voice detector: a spectrum by convolution, and a spelled-out LSTM cell, for each of two rates."""

import numpy as np
from onnx import TensorProto

from tests.architectures.network import END, Network, conv, gemm

HIDDEN = 32


def detect(sound, state, window):
    net, bins = sound.net, window // 2 + 1
    pads = net.node("Concat", [0, window // 4], [0, 0], axis=0).reshape(-1, 2)
    pads = pads.Slice([-1], [-END], [0], [-1]).permute(1, 0).reshape(-1).Cast(to=TensorProto.INT64)
    x = sound.Pad(pads, mode="reflect").unsqueeze(1)
    x = conv(x, 1, 2 * bins, window, window // 2, axes=1, bias=False, pads=[0, 0])
    real, imaginary = (
        x.Slice([a], [b], [1], [1]).Cast(to=TensorProto.FLOAT) for a, b in [(0, bins), (bins, END)]
    )
    x = (real.Pow(2.0) + imaginary.Pow(2.0)).Sqrt()
    for inputs, stride in (bins, 1), (HIDDEN, 2), (HIDDEN, 2), (HIDDEN, 1):
        x = conv(x, inputs, HIDDEN, 3, stride, axes=1).Relu()
    x, hidden, cell = x.Gather(0, axis=2), state.Gather(0, axis=0), state.Gather(1, axis=0)
    gates = gemm(hidden, HIDDEN, 4 * HIDDEN) + gemm(x, HIDDEN, 4 * HIDDEN)
    admit, forget, new, emit = gates.Split([HIDDEN] * 4, axis=1, outputs=4)
    cell = forget.Sigmoid() * cell + admit.Sigmoid() * new.Tanh()
    hidden = emit.Sigmoid() * cell.Tanh()
    speech = conv(hidden.unsqueeze(-1).Cast(to=TensorProto.FLOAT).Relu(), HIDDEN, 1, axes=1).Sigmoid()
    speech = speech.squeeze(1).ReduceMean(axes=[1], keepdims=0).unsqueeze(1)
    return speech, hidden.unsqueeze(0).Concat(cell.unsqueeze(0), axis=0)


def inputs():
    net = Network(opset=16)
    sound = net.input("input", net.normal(1, 144), ["batch", "samples"])
    return net, sound, net.input("state", net.normal(2, 1, HIDDEN), [2, "batch", HIDDEN])


def silero_vad():
    net, sound, state = inputs()
    wide = net.branch(lambda: detect(sound, state, 64))
    narrow = net.branch(lambda: detect(sound, state, 32))
    rate = net.input("sr", np.array(16000))
    return net.model(*rate.Equal(16000).If(then_branch=wide, else_branch=narrow, outputs=2))


def silero_vad_branch():
    """A plan shows an If as one step, so this is the branch that the benchmark takes, by itself."""
    net, sound, state = inputs()
    return net.model(*detect(sound, state, 64))
