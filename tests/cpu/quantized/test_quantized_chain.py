"""Convolutions of bytes run in chains. Scales are powers of two, so the float graph is an exact oracle."""

import math

import numpy as np
import pytest

import tolva
from tests.passes.quantized.support import quantized_model, random_bytes, working_steps
from tests.support import run_oracle

CHAIN = "QuantizedConvChain"


class Network:
    """Writes a QDQ graph as text, with weights that keep the bytes spread over their range."""

    def __init__(self, *shape, weight_dtype=np.int8):
        self.feed = {"bytes": random_bytes(*shape, spread=60)}
        self.channels = {"x": shape[1]}
        self.weight_dtype = weight_dtype
        self.lines = ["x = DQ[mid](bytes)"]
        self.constants = {}

    def add(self, op, *inputs, channels=None, then="Identity"):
        name = f"t{len(self.lines)}"
        self.lines.append(
            f"{name}_a = {op}({', '.join(inputs)})  {name}_b = {then}({name}_a)  {name} = QDQ[mid]({name}_b)"
        )
        self.channels[name] = channels or self.channels[inputs[0]]
        return name

    def conv(self, x, outputs, kernel=1, stride=1, *, group=1, dilation=1, then="Identity"):
        shape = (outputs, self.channels[x] // group, kernel, kernel)
        w = f"w{len(self.lines)}"
        exponent = round(math.log2(74 * math.sqrt(math.prod(shape[1:]))))
        zero_points = random_bytes(outputs, spread=9) * (self.weight_dtype == np.uint8)
        self.constants |= {
            f"{w}_8": random_bytes(*shape, dtype=self.weight_dtype, seed=len(self.lines)),
            f"{w}_scale": 2.0 ** -np.float32(exponent + np.arange(outputs) % 2),
            f"{w}_zero": zero_points.astype(self.weight_dtype),
            f"{w}_bias": random_bytes(outputs, dtype=np.int8, seed=1) / np.float32(128),
        }
        self.lines.append(f"{w} = DequantizeLinear<axis=0>({w}_8, {w}_scale, {w}_zero)")
        window = f"strides={[stride] * 2}, dilations={[dilation] * 2}, pads={[kernel // 2 * dilation] * 4}"
        return self.add(f"Conv<{window}, group={group}>", x, w, f"{w}_bias", channels=outputs, then=then)

    def depthwise(self, x, *window, **options):
        return self.conv(x, self.channels[x], *(window or [3]), group=self.channels[x], **options)

    def block(self, x, expanded, *window, outputs=None, **options):
        filtered = self.depthwise(self.conv(x, expanded, then="Relu"), *window, **options)
        narrow = self.conv(filtered, outputs or self.channels[x])
        return narrow if outputs else self.add("Add", narrow, x)

    def check(self, *outputs, **options):
        """Returns the types of the steps."""
        wanted = [f"{name}_8" for name in outputs]
        text = "\n".join(self.lines)
        model = quantized_model(text, self.feed, self.constants, outputs=wanted, **options)
        expected = run_oracle(model, self.feed)
        assert all(len(np.unique(array)) > 20 for array in expected)
        for threads in (1, 2, 7):
            built = tolva.Model(model, tolva.Context(threads=threads))
            for actual, array in zip(built.run(self.feed), expected, strict=True):
                np.testing.assert_array_equal(actual, array)
        return working_steps(built)


@pytest.mark.parametrize(
    ("shape", "expanded"),
    [
        ((1, 24, 150, 90), 144),
        ((1, 40, 14, 14), 250),
        ((3, 21, 7, 5), 67),
        ((1, 6, 1, 300), 13),
        ((2, 96, 5, 5), 580),
    ],
)
@pytest.mark.parametrize("weight_dtype", [np.int8, np.uint8])
def test_an_inverted_residual_block_is_one_chain(shape, expanded, weight_dtype):
    network = Network(*shape, weight_dtype=weight_dtype)
    assert network.check(network.block("x", expanded)) == [CHAIN]


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"),
    [(3, 2, 1), (5, 1, 1), (5, 2, 1), (7, 1, 1), (2, 3, 1), (3, 1, 6), (1, 4, 1), (1, 1, 1)],
)
def test_bands_meet_under_every_window(kernel, stride, dilation):
    network = Network(1, 8, 75, 83)
    assert network.check(network.block("x", 200, kernel, stride, outputs=19, dilation=dilation)) == [CHAIN]


@pytest.mark.parametrize("shape", [(1, 24, 150, 70), (3, 21, 7, 5), (1, 48, 14, 14)])
def test_a_shortcut_from_inside_does_not_end_a_chain(shape):
    network = Network(*shape)
    filtered = network.depthwise("x")
    mixed = network.conv(network.conv(filtered, 2 * shape[1], then="Relu"), shape[1])
    stem = network.conv("x", 20, 3, 2)
    outputs = (
        network.add("Add", mixed, filtered),
        network.add("Add", network.conv(network.depthwise(stem, 5), 20), stem),
    )
    assert network.check(*outputs) == [CHAIN, CHAIN]


@pytest.mark.parametrize(
    "pool",
    [
        "kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]",
        "kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1",
        "kernel_shape=[2, 5], pads=[0, 4, 1, 2]",
    ],
)
@pytest.mark.parametrize("shape", [(2, 3, 120, 151), (1, 12, 9, 5)])
def test_a_stem_takes_its_pooling(pool, shape):
    network = Network(*shape)
    assert network.check(network.add(f"MaxPool<{pool}>", network.conv("x", 70, 7, 2))) == [CHAIN]


@pytest.mark.parametrize("shape", [(1, 24, 90, 70), (1, 40, 7, 7)])
def test_tables_and_later_biases_do_not_end_a_chain(shape):
    network = Network(*shape)
    network.constants["offsets"] = random_bytes(200, 1, 1, dtype=np.int8) / np.float32(64)
    wide = network.add("Abs", network.add("Add", network.conv("x", 200), "offsets"))
    assert network.check(
        network.add("Neg", network.conv(network.add("Neg", network.depthwise(wide)), 21))
    ) == [CHAIN]


def test_sizes_may_be_symbolic():
    network = Network(2, 16, 20, 9)
    assert network.check(network.block("x", 48), shapes={"bytes": ["n", 16, "h", "w"]}) == [CHAIN]


def test_a_tensor_that_is_wanted_ends_a_chain():
    network = Network(1, 8, 12, 12)
    wide = network.conv("x", 32)
    assert network.check(network.conv(network.depthwise(wide), 8), wide) == ["QuantizedConv", CHAIN]


def test_chains_and_convolutions_write_into_a_concatenation():
    network = Network(2, 16, 11, 9)
    parts = network.block("x", 40, outputs=12), network.conv("x", 5, 3), network.depthwise("x")
    joined = network.add("Concat<axis=1>", *parts, channels=33)
    network.check(network.conv(joined, 40, 3), network.block(joined, 50))
