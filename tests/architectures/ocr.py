"""PaddleOCR's detector and recogniser, as Paddle exports them: with separate biases, and Identity nodes."""

import numpy as np

from tests.architectures.network import Network, conv, gelu, layer_norm, linear, silu


def biased(x, channels):
    return (x + x.net.bias(1, channels, 1, 1)).Identity()


def layer(x, inputs, outputs, *window, **attributes):
    return biased(conv(x, inputs, outputs, *window, bias=False, **attributes), outputs)


def gate(means, channels):
    x = layer(layer(means, channels, channels // 4).Relu(), channels // 4, channels)
    return x.HardSigmoid(alpha=1 / 6, beta=0.5)


def mix_channels(x, inputs, outputs):
    y = layer(gelu(layer(x, inputs, 2 * inputs).Identity()), 2 * inputs, outputs)
    return (x + y).Identity() if inputs == outputs else y


def backbone(x):
    """Features of 48 channels at a quarter of the image's size, and of 96 at an eighth."""
    x = layer(x, 3, 24, 3, 2).Relu()
    y = layer(layer(x, 24, 12, 2, auto_pad="SAME_UPPER").Relu(), 12, 24, 2, auto_pad="SAME_UPPER").Relu()
    x = x.MaxPool(kernel_shape=[2, 2], auto_pad="SAME_UPPER").Identity().Concat(y.Identity(), axis=1)
    x = layer(layer(x.Identity(), 48, 24, 3, 2).Relu(), 24, 48).Relu()
    x = layer(x, 48, 48, 3, groups=48)
    x = mix_channels((x * gate(x.ReduceMean(axes=[2, 3], keepdims=1), 48)).Identity(), 48, 48)
    fine = mix_channels(layer(x, 48, 48, 3, groups=48), 48, 48)
    return fine, mix_channels(layer(fine, 48, 48, 3, 2, groups=48), 48, 96)


def ocr_det():
    def excite(x, channels):
        return (x + (x * gate(x.GlobalAveragePool(), channels)).Identity()).Identity()

    def enlarge(x):
        modes = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return x.Resize(np.float32([]), [1.0, 1.0, 2.0, 2.0], **modes)

    def smooth(x):
        return excite(conv(layer(x, 64, 64, 7, groups=64), 64, 32, bias=False), 32)

    def spread(x, inputs, outputs):
        return biased(x.ConvTranspose(net.weights(inputs, outputs, 2, 2), strides=[2, 2]).Identity(), outputs)

    net = Network(opset=11)
    fine, coarse = backbone(net.input("x", net.normal(1, 3, 96, 96), ["batch", 3, "height", "width"]))
    coarse = excite(conv(coarse, 96, 64, bias=False), 64)
    fine = (excite(conv(fine, 48, 64, bias=False), 64) + enlarge(coarse)).Identity()
    x = enlarge(smooth(coarse)).Identity().Concat(smooth(fine).Identity(), axis=1).Identity()
    x = layer(x, 64, 32, 3).Relu()
    return net.model(spread(spread(x, 32, 24).Relu(), 24, 1).Sigmoid())


def ocr_rec(width=60, heads=4):
    def normalized(x):
        statistics = net.gain(width), net.bias(width), net.bias(width), net.gain(width)
        return silu(x.BatchNormalization(*statistics))

    def attention(x):
        packed = linear(x, width, 3 * width).reshape(0, -1, 3, heads, width // heads).permute(2, 0, 3, 1, 4)
        q, k, v = (packed.Slice([part], [part + 1], [0], [1]).squeeze(0) for part in range(3))
        scores = (q * [(width // heads) ** -0.5] + 0.0).Identity() @ k.permute(0, 1, 3, 2)
        mixed = (scores.Softmax(axis=3).Identity() @ v).permute(0, 2, 1, 3)
        return linear(mixed.reshape(0, -1, width), width, width).Identity()

    net = Network(opset=11)
    _, x = backbone(net.input("x", net.normal(1, 3, 24, 320), ["batch", 3, 24, "width"]))
    x = x.AveragePool(kernel_shape=[3, 2], strides=[3, 2])
    skipped, x = (normalized(conv(x, 96, width, bias=False)) for _ in range(2))
    x = x + normalized(x.Conv(net.weights(width, 1, 1, 7, depth=7), group=width, pads=[0, 3, 0, 3]))
    columns = x.Shape().Slice([3], [4], [0], [1]).squeeze(0)
    x = x.Reshape(x.Shape().Slice([0], [2], [0]).Concat([-1], axis=0)).permute(0, 2, 1).Identity()
    x = (x + attention(layer_norm(x, width))).Identity()
    x = (x + linear(silu(linear(layer_norm(x, width), width, 2 * width)), 2 * width, width)).Identity()
    x = layer_norm(x, width).reshape(0, 1, columns, width).permute(0, 3, 1, 2) + skipped
    return net.model(linear(x.squeeze(2).permute(0, 2, 1), width, 200).Identity().Softmax(axis=2))
