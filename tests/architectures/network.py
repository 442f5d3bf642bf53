"""Writing a seeded ONNX network as one would write its forward pass: `(x @ net.weights(8, 8)).Relu()`."""

import functools
import itertools
import math

import numpy as np
from onnx import TensorProto, helper

from tests.support import make_model

END = np.iinfo(np.int64).max


class Tensor:
    """A method with a capital letter adds a node of that operator, with this tensor as its first input."""

    __array_ufunc__ = None  # `array + tensor` comes to __radd__.

    def __init__(self, net, name):
        self.net, self.name = net, name

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return functools.partial(self.net.node, op, self)

    def __add__(self, other):
        return self.Add(other)

    def __radd__(self, other):
        return self.net.node("Add", other, self)

    def __sub__(self, other):
        return self.Sub(other)

    def __rsub__(self, other):
        return self.net.node("Sub", other, self)

    def __mul__(self, other):
        return self.Mul(other)

    def __rmul__(self, other):
        return self.net.node("Mul", other, self)

    def __truediv__(self, other):
        return self.Div(other)

    def __rtruediv__(self, other):
        return self.net.node("Div", other, self)

    def __matmul__(self, other):
        return self.MatMul(other)

    def size(self, axis):
        return self.Shape().Gather(axis, axis=0)

    def unsqueeze(self, axis):
        return self.Unsqueeze([axis]) if self.net.opset >= 13 else self.Unsqueeze(axes=[axis])

    def squeeze(self, axis):
        return self.Squeeze([axis]) if self.net.opset >= 13 else self.Squeeze(axes=[axis])

    def permute(self, *axes):
        return self.Transpose(perm=axes)

    def reshape(self, *sizes):
        return self.Reshape(self.net.shape(*sizes))

    def expand(self, *sizes):
        """As PyTorch exports it, with arithmetic that turns a size of -1 into 1."""
        shape = self.net.node("Reshape", self.net.shape(*sizes), [-1])
        ones = shape.Shape().ConstantOfShape(value=helper.make_tensor("one", TensorProto.INT64, [1], [1]))
        return self.Expand(shape.Equal(ones * -1).Where(ones, shape))


class Network:
    """The nodes, weights and inputs so far. A node is named after its operator, as in "Conv_3"."""

    def __init__(self, opset):
        self.opset = opset
        self.random = np.random.default_rng(0)
        self.numbers = itertools.count()
        self.nodes, self.constants, self.feed, self.shapes = [], {}, {}, {}

    def input(self, name, values, declared=None):
        self.feed[name] = values
        self.shapes[name] = declared or values.shape
        return Tensor(self, name)

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def weights(self, *shape, depth=None):
        """Values that keep the scale of a sum of `depth` terms: by default, the rows of a matrix."""
        return self.normal(*shape) / np.float32(math.sqrt(depth or shape[0]))

    def bias(self, *shape):
        return self.normal(*shape) / 10

    def gain(self, *shape):
        return 1 + self.bias(*shape)

    def shape(self, *sizes):
        """A list of sizes, each a number or a tensor without axes."""
        if all(isinstance(size, int) for size in sizes):
            return list(sizes)
        parts = [[size] if isinstance(size, int) else size.unsqueeze(0) for size in sizes]
        return self.node("Concat", *parts, axis=0)

    def node(self, op, *inputs, outputs=1, **attributes):
        name = f"{op}_{next(self.numbers)}"
        results = [f"{name}:{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, map(self._name_of, inputs), results, name, **attributes))
        tensors = [Tensor(self, result) for result in results]
        return tensors[0] if outputs == 1 else tensors

    def branch(self, build):
        """The nodes that `build` adds, as a body for If."""
        first = len(self.nodes)
        outputs = [helper.make_empty_tensor_value_info(tensor.name) for tensor in build()]
        body = helper.make_graph(self.nodes[first:], "branch", [], outputs)
        del self.nodes[first:]
        return body

    def model(self, *outputs):
        """The ONNX model with these outputs, and its feed."""
        names = [tensor.name for tensor in outputs]
        model = make_model(self.nodes, self.feed, names, self.constants, opset=self.opset, shapes=self.shapes)
        return model, self.feed

    def _name_of(self, operand):
        if isinstance(operand, Tensor):
            return operand.name
        array = np.asarray(operand)
        name = f"constant_{len(self.constants)}"
        self.constants[name] = array.astype(np.float32) if array.dtype == np.float64 else array
        return name


def conv(x, inputs, outputs, kernel=1, stride=1, *, groups=1, axes=2, bias=True, **attributes):
    """A square window, padded to keep the size unless the attributes say otherwise."""
    net = x.net
    window = [kernel] * axes
    weights = net.weights(outputs, inputs // groups, *window, depth=inputs // groups * math.prod(window))
    if "auto_pad" not in attributes:
        attributes.setdefault("pads", [kernel // 2] * 2 * axes)
    operands = [weights, net.bias(outputs)] if bias else [weights]
    return x.Conv(*operands, kernel_shape=window, strides=[stride] * axes, group=groups, **attributes)


def linear(x, inputs, outputs):
    return x.net.bias(outputs) + x @ x.net.weights(inputs, outputs)


def gemm(x, inputs, outputs):
    return x.Gemm(x.net.weights(outputs, inputs, depth=inputs), x.net.bias(outputs), transB=1)


def gelu(x):
    return x * ((x / math.sqrt(2)).Erf() + 1.0) * 0.5


def silu(x):
    return x * x.Sigmoid()


def layer_norm(x, width):
    """One operator since opset 17, and nine before."""
    gain, bias = x.net.gain(width), x.net.bias(width)
    if x.net.opset >= 17:
        return x.LayerNormalization(gain, bias, axis=-1, epsilon=1e-5)
    centred = x - x.ReduceMean(axes=[-1])
    return centred / (centred.Pow(2.0).ReduceMean(axes=[-1]) + 1e-5).Sqrt() * gain + bias
