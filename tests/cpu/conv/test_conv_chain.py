"""Runs of convolutions fuse into chains, which give what the separate nodes give."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

import tolva
from tests.support import assert_close, check_model, parse_model, random, run_oracle


class Network:
    """Writes nodes as text, with weights that keep the values near one."""

    def __init__(self, *shape):
        self.feed = {"x": random(*shape)}
        self.channels = {"x": shape[1]}
        self.lines = []
        self.constants = {}

    def add(self, op, *inputs, channels=None):
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name} = {op}({', '.join(inputs)})")
        self.channels[name] = channels or self.channels[inputs[0]]
        return name

    def conv(self, x, outputs, kernel=1, stride=1, group=1, dilation=1, padding=None):
        shape = (outputs, self.channels[x] // group, kernel, kernel)
        w, b = f"w{len(self.lines)}", f"b{len(self.lines)}"
        self.constants[w] = random(*shape, seed=len(self.lines)) / math.sqrt(math.prod(shape[1:]))
        self.constants[b] = random(outputs, seed=len(self.lines))
        padding = padding or f"pads={[kernel // 2 * dilation] * 4}"
        op = f"Conv<strides={[stride] * 2}, dilations={[dilation] * 2}, group={group}, {padding}>"
        return self.add(op, x, w, b, channels=outputs)

    def depthwise(self, x, kernel=3, **options):
        return self.conv(x, self.channels[x], kernel, group=self.channels[x], **options)

    def excite(self, x, mean="GlobalAveragePool"):
        squeezed = self.add("Relu", self.conv(self.add(mean, x), 6))
        return self.add("Mul", x, self.add("Sigmoid", self.conv(squeezed, self.channels[x])))

    def block(self, expanded, *, excites=False, outputs=None, **window):
        t = self.add("HardSwish", self.depthwise(self.add("Relu", self.conv("x", expanded)), **window))
        t = self.conv(self.excite(t) if excites else t, outputs or self.channels["x"])
        return t if outputs else self.add("Add", t, "x")

    def mixer(self, x):
        """Two pointwise layers, and a shortcut around them."""
        wide = self.add("Relu", self.conv(x, 2 * self.channels[x]))
        return self.add("Add", self.conv(wide, self.channels[x]), x)

    def shortcuts(self):
        """Blocks that add their own tensor: from a depthwise layer, a stem, a gate and a pointwise layer."""
        stem = self.add("HardSwish", self.conv("x", 20, 3, 2))
        wide = self.conv("x", 50)
        return (
            self.mixer(self.depthwise("x")),
            self.add("Add", self.conv(self.depthwise(stem, 5), 20), stem),
            self.mixer(self.excite("x")),
            self.add("Add", self.conv(self.depthwise(self.conv(wide, 70), dilation=2), 50), wide),
        )

    def model(self, *outputs, dtype=np.float32, **options):
        feed = {"x": self.feed["x"].astype(dtype)}
        constants = {name: array.astype(dtype) for name, array in self.constants.items()}
        return parse_model("\n".join(self.lines), feed, outputs, constants, **{"opset": 22, **options}), feed

    def check(self, *outputs, **options):
        """Returns the types of the steps."""
        return [step.type for step in check_model(*self.model(*outputs, **options)).plan.steps]


def chains(types):
    return sum("ConvChain" in name for name in types)


@pytest.mark.parametrize(
    ("shape", "expanded"),
    [
        ((1, 24, 90, 70), 144),
        ((1, 40, 14, 14), 250),
        ((3, 21, 7, 5), 67),
        ((1, 6, 1, 300), 13),
        ((2, 96, 5, 5), 580),
    ],
)
@pytest.mark.parametrize("excites", [False, True])
def test_an_inverted_residual_block_is_one_chain_or_two_around_its_gate(shape, expanded, excites):
    network = Network(*shape)
    types = network.check(network.block(expanded, excites=excites))
    assert (chains(types), len(types)) == ((2, 4) if excites else (1, 1))


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"),
    [(3, 2, 1), (5, 1, 1), (5, 2, 1), (7, 1, 1), (2, 3, 1), (3, 1, 6), (1, 4, 1)],
)
def test_bands_meet_under_every_window(kernel, stride, dilation):
    network = Network(1, 8, 75, 83)
    output = network.block(200, outputs=19, kernel=kernel, stride=stride, dilation=dilation)
    assert chains(network.check(output)) == 1


@pytest.mark.parametrize("outputs", [1, 4, 12, 24, 40, 70, 150])
def test_each_image_has_its_own_gate_where_that_goes_into_the_weights(outputs):
    network = Network(3, 48, 30, 25)
    network.feed["x"] += 3 * random(3, 48, 1, 1, seed=1)
    assert "Mul" not in network.check(network.conv(network.excite("x"), outputs))


@pytest.mark.parametrize("shape", [(1, 24, 150, 70), (3, 21, 7, 5), (1, 48, 14, 14), (2, 8, 1, 40)])
def test_a_shortcut_from_inside_does_not_end_a_chain(shape):
    network = Network(*shape)
    outputs = network.shortcuts()
    types = network.check(*outputs)
    assert (chains(types), "Mul" in types, "Add" in types) == (4, False, False)
    model, feed = network.model(*outputs)
    teams = [tolva.Model(model, tolva.Context(threads=threads)).run(feed) for threads in (1, 2, 7)]
    assert len({b"".join(array.tobytes() for array in results) for results in teams}) == 1


def test_a_tensor_that_is_wanted_beyond_the_shortcut_ends_a_chain():
    network = Network(1, 8, 12, 12)
    filtered, other = network.depthwise("x"), network.depthwise("x", 5)
    outputs = network.mixer(filtered), network.add("Neg", filtered), network.mixer(other), other
    assert network.check(*outputs).count("ConvChain") == 2


@pytest.mark.parametrize("pool", ["pads=[1,1,1,1]", "ceil_mode=1", 'auto_pad="SAME_LOWER"'])
@pytest.mark.parametrize("symbolic", [False, True])
def test_a_stem_takes_its_pooling_where_the_padding_is_known(pool, symbolic):
    network = Network(2, 3, 120, 151)
    output = network.add(f"MaxPool<kernel_shape=[3,3], strides=[2,2], {pool}>", network.conv("x", 70, 7, 2))
    types = network.check(output, shapes={"x": ["n", 3, "h", "w"]} if symbolic else None)
    assert chains(types) == (not symbolic or "pads" in pool)


def test_pooling_in_a_chain_keeps_a_nan():
    network = Network(1, 3, 20, 20)
    network.feed["x"][0, 1, 9, 9] = np.nan
    model, feed = network.model(network.add("MaxPool<kernel_shape=[2,2]>", network.conv("x", 70)))
    assert np.isnan(tolva.Model(model).run(feed)[0]).sum() == 4 * 70


@pytest.mark.parametrize(
    "mean", ["GlobalAveragePool", "ReduceMean<axes=[2,3]>", "ReduceMean<axes=[-1,2], keepdims=0>"]
)
def test_a_global_average_joins_the_convolution_before_it(mean):
    network = Network(2, 20, 9, 11)
    image = network.conv("x", 90)
    types = network.check(network.add(mean, image), image, opset=17)
    assert chains(types) == 1
    assert not any("Pool" in name or "Reduce" in name for name in types)


def test_other_averages_and_products_stay_outside():
    network = Network(1, 8, 8, 8)
    image = network.conv("x", 8)
    gated = network.add("Mul", image, network.add("ReduceMean<axes=[1,2]>", image))
    assert chains(network.check(network.conv(gated, 4), opset=17)) == 0


def test_a_tensor_that_is_also_an_output_ends_a_chain():
    network = Network(1, 8, 12, 12)
    expanded = network.conv("x", 32)
    assert len(network.check(network.conv(network.depthwise(expanded), 8), expanded)) == 2


def test_a_chain_reads_some_channels_of_a_wider_image():
    network = Network(2, 8, 12, 12)
    network.lines.append(f"left, right = Split<axis=1, num_outputs=2>({network.conv('x', 58)})")
    network.channels["right"] = 29
    assert chains(network.check(network.conv(network.depthwise(network.conv("right", 29)), 29), "left")) == 1


def test_one_model_takes_images_of_every_size_on_any_team():
    network = Network(1, 16, 8, 8)
    model, _ = network.model(network.block(96, excites=True, kernel=5), shapes={"x": ["n", 16, "h", "w"]})
    teams = [tolva.Model(model, tolva.Context(threads=threads)) for threads in (1, 2, 5, 8)]
    for batch, size in itertools.product((1, 2, 6), ((1, 1), (2, 9), (33, 4), (70, 30))):
        feed = {"x": random(batch, 16, *size)}
        results = [team.run(feed)[0] for team in teams]
        assert_close(results[0], run_oracle(model, feed)[0])
        assert all(result.tobytes() == results[0].tobytes() for result in results)
    assert teams[1].run({"x": random(0, 16, 4, 4)})[0].shape == (0, 16, 4, 4)


def test_an_image_smaller_than_a_window_is_refused():
    network = Network(1, 8, 9, 9)
    output = network.depthwise(network.conv("x", 16), 5, padding='auto_pad="VALID"')
    model, _ = network.model(output, shapes={"x": [1, 8, "h", "w"]})
    with pytest.raises(tolva.Error, match="has no output"):
        tolva.Model(model).run({"x": random(1, 8, 9, 3)})


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 3e-3), (ml_dtypes.bfloat16, 3e-2)])
@pytest.mark.parametrize("shape", [(1, 24, 70, 20), (2, 21, 7, 7)])
def test_chains_run_in_sixteen_bits(shape, dtype, tolerance):
    network = Network(*shape)
    stem = network.conv(network.depthwise(network.conv("x", 40, 3, 2)), 18)
    alone = network.add("MaxPool<kernel_shape=[2,2]>", "x"), network.depthwise("x", 5)
    outputs = network.block(100, excites=True), network.block(75), stem, *alone, *network.shortcuts()
    expected = [array.astype(dtype) for array in run_oracle(*network.model(*outputs))]
    check_model(*network.model(*outputs, dtype=dtype), expected=expected, tolerance=tolerance)


def test_float16_overflows_inside_a_chain_only_where_the_user_asks_for_it():
    feed = {"x": np.full((1, 1, 4, 4), 700, np.float16)}
    constants = {
        "up": np.full((2, 1, 1, 1), 100, np.float16),
        "down": np.full((1, 2, 1, 1), 0.01, np.float16),
    }
    source = parse_model("t = Conv(x, up)  y = Conv(t, down)", feed, constants=constants)
    for precision, expected in [("float16", np.inf), (None, 1400)]:
        model = tolva.Model(source, precision=precision)
        assert chains(step.type for step in model.plan.steps) == 1
        assert (model.run(feed)[0] == expected).all()


def test_transposes_around_each_convolution_do_not_break_a_chain():
    network = Network(1, 24, 24, 24)

    def channels_last(x, make):
        return network.add("Transpose<perm=[0,2,3,1]>", make(network.add("Transpose<perm=[0,3,1,2]>", x)))

    t = network.add("Relu", channels_last("x", lambda x: network.conv(x, 72)))
    t = network.add("Relu", channels_last(t, network.depthwise))
    t = network.add("Add", channels_last(t, lambda x: network.conv(x, 24)), "x")
    assert [step for step in network.check(t) if step != "Transpose"] == ["ConvChain"]
