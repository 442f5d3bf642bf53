import numpy as np
import pytest

import tolva
from tests.passes.rewriting import floats, steps_of
from tests.support import parse_model, random

IMAGE = {"x": random(2, 8, 20, 20), "r": random(2, 20, 20, 20)}
ROWS = {"x": random(2, 20, 8), "r": random(2, 20, 20)}
CONSTANTS = {
    "w": random(20, 8, 3, 3),
    "spread": random(8, 20, 3, 3),
    "m": random(8, 20),
    "mt": random(20, 8),
    "b": random(20),
    "planes": random(20, 1, 1) + 3,
    "gain": random(20, seed=1),
    "mean": random(20, seed=2),
    "variance": random(20, seed=3) ** 2,
} | floats(zero=0, one=1, six=6, slope=0.3)
CONV = "p = Conv<pads=[1,1,1,1]>(x, w, b)"
TRANSPOSED = "p = ConvTranspose<pads=[1,1,1,1]>(x, spread)"
NORM = "BatchNormalization(p, gain, b, mean, variance)"
IMAGE_TAILS = [
    f"y = {NORM}",
    f"n = {NORM}  s = Add(r, n)  y = Relu(s)",
    "a = Mul(planes, p)  c = Sub(a, planes)  d = Div(c, planes)  y = Clip(d, zero, six)",
    "h = HardSwish(p)  a = Mul(h, slope)  y = Add(a, six)",
    "s = Add(p, r)  y = Mul(s, slope)",
    "h = HardSigmoid(p)  y = Mul(p, h)",
    "s = Sigmoid(p)  y = Mul(p, s)",
    "y = LeakyRelu<alpha=0.2>(p)",
    "y = PRelu(p, slope)",
    "y = Gelu(p)",
    "y = Tanh(p)",
]


@pytest.mark.parametrize("tail", IMAGE_TAILS)
@pytest.mark.parametrize(("product", "step"), [(CONV, "FusedConv"), (TRANSPOSED, "FusedConvTranspose")])
def test_a_convolution_takes_over_what_follows(product, step, tail):
    assert steps_of(f"{product} {tail}", IMAGE, CONSTANTS) == [step]


@pytest.mark.parametrize(
    "tail", ["a = Add(b, p)  y = Gelu(a)", "a = Add(p, b)  y = Add(a, r)", "a = Mul(p, gain)  y = Sub(a, b)"]
)
def test_a_matrix_product_takes_over_what_follows(tail):
    shapes = {"x": ["batch", "length", 8], "r": ["batch", "length", 20]}
    assert steps_of(f"p = MatMul(x, m) {tail}", ROWS, CONSTANTS, shapes=shapes) == ["FusedMatMul"]


def test_a_fused_step_lists_its_nodes_in_order():
    model = parse_model(f"{CONV} {IMAGE_TAILS[1]}", IMAGE, constants=CONSTANTS)
    (step,) = tolva.Model(model).plan.steps
    assert (step.name, list(step.nodes)) == ("Conv_0", ["Conv_0", "BatchNormalization_1", "Add_2", "Relu_3"])


@pytest.mark.parametrize(
    "tail",
    [
        "y = Add(p, b)",  # Along the width, which is as long as the channels.
        "y = Mul(p, gain)",
        "y = Sub(one, p)",
        "y = Div(planes, p)",
        "y = Add(p, p)",
        "a = Relu(p)  y = Add(a, r)",
        "a = Relu(p)  y = Mul(a, planes)",
        "a = Add(p, r)  y = Mul(a, planes)",
        "a = Relu(p)  y = Add(a, p)",
        "a = Mul(p, slope)  c = Relu(a)  d = Mul(c, slope)  y = Sigmoid(d)",
        "y = PRelu(p, planes)",
        "y = Clip(p, six, one)",
        "g = GlobalAveragePool(r)  y = Add(p, g)",
    ],
)
def test_what_does_not_fit_the_form_keeps_its_meaning(tail):
    steps_of(f"{CONV} {tail}", IMAGE, CONSTANTS, tolerance=1e-2 if "Div" in tail else 1e-5)


@pytest.mark.parametrize(
    "tail",
    [
        "t = Transpose<perm=[0,2,3,1]>(p)  a = Add(t, b)  c = Add(a, r)  y = Relu(c)",
        "t = Reshape(p, flat)  a = Mul(t, column)  y = Relu(a)",
        "t = Flatten(p)  a = Mul(t, slope)  y = Tanh(a)",
    ],
)
def test_an_epilogue_passes_through_a_view(tail):
    constants = CONSTANTS | {"flat": [2, 20, 400], "column": random(20, 1)}
    assert set(steps_of(f"{CONV} {tail}", IMAGE, constants)) <= {"FusedConv", "Transpose", "Reshape"}


def test_a_reshape_that_mixes_channels_hides_them():
    constants = CONSTANTS | {"mixed": [2, 400, 20]}
    assert "Add" in steps_of(f"{CONV}  t = Reshape(p, mixed)  y = Add(t, b)", IMAGE, constants)


def test_a_residual_that_turns_out_to_broadcast_is_still_right():
    shapes = {"x": ["batch", "length", 8], "r": ["batch", "other", 20]}
    steps_of("p = MatMul(x, m)  y = Add(p, r)", ROWS | {"r": random(2, 1, 20)}, CONSTANTS, shapes=shapes)


def test_convolutions_that_share_weights_keep_their_own_norms():
    text = f"{CONV}  y = {NORM}  q = Conv(x, w)  z = BatchNormalization(q, mean, gain, b, variance)"
    assert steps_of(text, IMAGE, CONSTANTS, ("y", "z")) == ["FusedConv", "FusedConv"]


def test_a_product_that_is_an_output_is_not_swallowed():
    assert steps_of(f"{CONV}  y = Relu(p)", IMAGE, CONSTANTS, ("y", "p")) == ["Conv", "Relu"]


def test_a_factor_that_raises_the_rank_stays():
    constants = CONSTANTS | {"deep": np.full((1, 1, 1, 1), 2, np.float32)}
    assert steps_of("p = MatMul(x, m)  y = Mul(p, deep)", ROWS, constants) == ["MatMul", "Mul"]


def test_an_infinite_factor_is_not_folded_into_weights():
    steps_of("p = MatMul(x, m)  y = Mul(p, huge)", ROWS, CONSTANTS | floats(huge=np.inf))


@pytest.mark.parametrize(
    ("pads", "steps"), [([0, 0, 1, 2, 0, 0, 0, 3], 1), ([0, 0, -1, 2, 0, 0, 0, 3], 2), ([1] + [0] * 7, 2)]
)
def test_zero_padding_moves_into_a_convolution(pads, steps):
    text = "t = Pad(x, pads)  y = Conv<pads=[1,0,0,1]>(t, w)"
    assert len(steps_of(text, IMAGE, CONSTANTS | {"pads": pads})) == steps


@pytest.mark.parametrize("pad", ["Pad(x, pads, one)", 'Pad<mode="reflect">(x, pads)'])
def test_other_padding_stays(pad):
    constants = CONSTANTS | {"pads": [0, 0, 1, 1, 0, 0, 1, 1]}
    assert steps_of(f"t = {pad}  y = Conv(t, w)", IMAGE, constants) == ["Pad", "Conv"]


def test_a_flattened_linear_layer_loses_its_reshapes():
    text = (
        "f = Reshape(x, flat)  p = Gemm<transB=1>(f, mt, b)  s = Shape(r)  t = Reshape(p, s)  y = Add(t, r)"
    )
    shapes = {"x": ["batch", "length", 8], "r": ["batch", "length", 20]}
    assert steps_of(text, ROWS, CONSTANTS | {"flat": [-1, 8]}, shapes=shapes) == ["FusedMatMul"]


@pytest.mark.parametrize(
    "gemm", ["Gemm<alpha=2.0>(x, m, b)", "Gemm<beta=0.5>(x, m, b)", "Gemm(x, m, column)"]
)
def test_a_gemm_with_factors_keeps_them(gemm):
    steps_of(f"p = {gemm}  y = Relu(p)", {"x": random(20, 8)}, CONSTANTS | {"column": random(20, 1)})


ONE_HOT = "e = Equal(x, keys)  h = Cast<to=1>(e)  p = MatMul(h, m)  a = Add(p, b)  y = Gelu(a)"
TOKENS = {"x": np.int32([0, 7, 3, -1, -5, 8, 1000]).reshape(1, 7, 1)}


def test_a_one_hot_product_is_a_lookup():
    assert steps_of(ONE_HOT, TOKENS, CONSTANTS | {"keys": np.arange(8, dtype=np.int32)})[-1] == "Gather"


def test_other_keys_or_an_infinite_table_keep_the_product():
    keys = np.arange(8, dtype=np.int32)
    assert "Gather" not in steps_of(ONE_HOT, TOKENS, CONSTANTS | {"keys": keys // 2})
    table = np.where(np.eye(8, 20) > 0, np.float32("inf"), CONSTANTS["m"])
    text = "e = Equal(x, keys)  h = Cast<to=1>(e)  y = MatMul(h, m)"
    assert "Gather" not in steps_of(text, TOKENS, {"keys": keys, "m": table})
