"""Image classifiers, as PyTorch exports timm's: batch norms are already in the convolutions."""

import numpy as np

from tests.architectures.network import Network, conv, gemm, silu


def image(side):
    net = Network(opset=17)
    return net.input("input", net.normal(1, 3, side, side), ["batch", 3, side, side])


def classify(x, channels):
    return x.net.model(gemm(x.Flatten(axis=1), channels, 100))


def resnet_stem(channels):
    x = conv(image(112), 3, channels, 7, 2).Relu()
    return x.MaxPool(kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2])


def shortcut(x, inputs, outputs, stride):
    return x if (inputs, stride) == (outputs, 1) else conv(x, inputs, outputs, 1, stride)


def resnet18():
    x = resnet_stem(64)
    for inputs, outputs, stride in (64, 64, 1), (64, 128, 2):
        y = conv(conv(x, inputs, outputs, 3, stride).Relu(), outputs, outputs, 3)
        x = (y + shortcut(x, inputs, outputs, stride)).Relu()
    return classify(x.GlobalAveragePool(), 128)


def resnet50():
    x = resnet_stem(64)
    for inputs, middle, outputs, stride in (64, 64, 128, 1), (128, 96, 192, 2), (192, 96, 192, 1):
        y = conv(conv(x, inputs, middle).Relu(), middle, middle, 3, stride).Relu()
        x = (conv(y, middle, outputs) + shortcut(x, inputs, outputs, stride)).Relu()
    return classify(x.GlobalAveragePool(), 192)


def resnet50_int8():
    """In the QDQ form of ONNX Runtime's quantiser, which leaves each Relu to the range of its result."""
    x = image(64)
    net = x.net

    def rounded(x, relu):
        grid = np.float32(1 / 32), np.int8(-128 if relu else 0)
        return x.QuantizeLinear(*grid).DequantizeLinear(*grid)

    def operands(outputs, *shape):
        weights = net.weights(outputs, *shape, depth=np.prod(shape))
        scales = np.abs(weights).reshape(outputs, -1).max(1) / 127
        codes = np.int8(np.round(weights.T / scales).T)
        bias = np.int32(net.bias(outputs) / scales * 32)
        return (
            net.node("DequantizeLinear", codes, scales, np.zeros(outputs, np.int8), axis=0),
            net.node("DequantizeLinear", bias, scales / 32, np.zeros(outputs, np.int32), axis=0),
        )

    def layer(x, inputs, outputs, kernel=1, stride=1, relu=True):
        window = {"kernel_shape": [kernel] * 2, "pads": [kernel // 2] * 4, "strides": [stride] * 2}
        return rounded(x.Conv(*operands(outputs, inputs, kernel, kernel), **window), relu)

    x = layer(rounded(x, relu=False), 3, 32, 7, 2)
    x = rounded(x.MaxPool(kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2]), relu=True)
    for inputs, stride in (32, 2), (128, 1):
        y = layer(layer(layer(x, inputs, 32), 32, 32, 3, stride), 32, 128, relu=False)
        x = rounded(y + (x if stride == 1 else layer(x, inputs, 128, 1, stride, relu=False)), relu=True)
    x = rounded(rounded(x.GlobalAveragePool(), relu=True).Flatten(axis=1), relu=True)
    return net.model(rounded(x.Gemm(*operands(100, 128), transB=1), relu=False))


def inverted_residual(x, inputs, middle, outputs, kernel, stride, activation, gate=None):
    """`gate` makes the factors of a squeeze-and-excitation from the channels' means."""
    y = x if middle == inputs else activation(conv(x, inputs, middle))
    y = activation(conv(y, middle, middle, kernel, stride, groups=middle))
    if gate is not None:
        y = y * gate(y.ReduceMean(axes=[2, 3], keepdims=1), middle)
    y = conv(y, middle, outputs)
    return y + x if (inputs, stride) == (outputs, 1) else y


def mobilenetv2():
    def relu6(x):
        return x.Clip(0.0, 6.0)

    x = relu6(conv(image(64), 3, 32, 3, 2))
    for sizes in (32, 32, 16, 3, 1), (16, 96, 24, 3, 2), (24, 144, 24, 3, 1):
        x = inverted_residual(x, *sizes, relu6)
    return classify(relu6(conv(x, 24, 128)).GlobalAveragePool(), 128)


def mobilenetv3():
    def relu(x):
        return x.Relu()

    def hard_swish(x):
        return x.HardSwish()

    def gate(means, channels):
        return conv(conv(means, channels, 24).Relu(), 24, channels).HardSigmoid(alpha=1 / 6)

    x = conv(image(64), 3, 16, 3, 2).HardSwish()
    x = inverted_residual(x, 16, 16, 16, 3, 1, relu)
    x = inverted_residual(x, 16, 64, 24, 3, 2, relu)
    x = inverted_residual(x, 24, 72, 40, 5, 2, relu, gate)
    x = inverted_residual(x, 40, 120, 40, 5, 1, hard_swish, gate)
    x = conv(x, 40, 96).HardSwish().GlobalAveragePool()
    return classify(conv(x, 96, 128).HardSwish(), 128)


def efficientnet_b0():
    def gate(means, channels):
        return conv(silu(conv(means, channels, 8)), 8, channels).Sigmoid()

    x = silu(conv(image(64), 3, 32, 3, 2))
    for sizes in (32, 32, 16, 3, 1), (16, 96, 24, 3, 2), (24, 144, 24, 5, 1):
        x = inverted_residual(x, *sizes, silu, gate)
    return classify(silu(conv(x, 24, 128)).GlobalAveragePool(), 128)


def mnasnet_channels_last():
    """As a converter from TensorFlow leaves it: images are NHWC, and transposed around each window."""

    def layer(x, *sizes, **attributes):
        return conv(x.permute(0, 3, 1, 2), *sizes, **attributes).permute(0, 2, 3, 1)

    net = Network(opset=17)
    x = layer(layer(net.input("input", net.normal(1, 64, 64, 3)), 3, 32, 3, 2).Relu(), 32, 24)
    x = layer(layer(layer(x, 24, 72).Relu(), 72, 72, 5, groups=72).Relu(), 72, 24) + x
    x = layer(x, 24, 128).Relu().permute(0, 3, 1, 2).GlobalAveragePool().permute(0, 2, 3, 1)
    return classify(x, 128)


def repvgg():
    """For the fusions that no timed model needs: branches as they were trained, and a spelled-out softmax."""
    x = conv(image(56), 3, 64, 3, 2).Relu()
    net = x.net
    identity = x.BatchNormalization(net.gain(64), net.bias(64), net.bias(64), net.gain(64))
    x = (conv(x, 64, 64, 3) + conv(x, 64, 64) + identity).Relu()
    x = gemm(x.GlobalAveragePool().Flatten(axis=1), 64, 100)
    powers = (x - x.ReduceMax(axes=[1])).Exp()
    return net.model(powers / powers.ReduceSum([1]))
