import numpy as np
import pytest

from tests.passes.rewriting import floats, steps_of
from tests.support import random

X = {"x": random(2, 48, 48) + 3}
CONSTANTS = {"gain": random(48), "offset": random(1, 1, 48), "column": random(48, 1), "plane": random(48, 48)}
CONSTANTS |= floats(two=2, one=1, epsilon=1e-3)


def layer_norm(options="axes=[-1]", variance_options=None):
    return f"""m = ReduceMean<{options}>(x)  d = Sub(x, m)  p = Pow(d, two)
               v = ReduceMean<{variance_options or options}>(p)
               e = Add(v, epsilon)  s = Sqrt(e)  n = Div(d, s)"""


def steps(text, **options):
    return steps_of(text, X, CONSTANTS, opset=17, shapes={"x": ["batch", 48, 48]}, **options)


@pytest.mark.parametrize(
    ("axes", "tail"),
    [
        ("[-1]", "g = Mul(n, gain)  y = Add(g, offset)"),
        ("[2]", "y = Mul(gain, n)"),
        ("[-1]", "y = Add(n, offset)"),
        ("[-1]", "y = Identity(n)"),
        ("[1, 2]", "g = Mul(n, plane)  y = Add(g, column)"),
    ],
)
def test_layer_norm_takes_its_scale_and_bias(axes, tail):
    assert steps(f"{layer_norm(f'axes={axes}')} {tail}") == ["LayerNormalization"]


def test_a_factor_along_another_axis_stays_outside():
    assert steps(f"{layer_norm()} y = Mul(n, column)") == ["LayerNormalization", "Mul"]


def test_a_factor_after_the_bias_stays_outside():
    assert steps(f"{layer_norm()} b = Add(n, offset)  y = Mul(b, gain)") == ["LayerNormalization", "Mul"]


@pytest.mark.parametrize("norm", [layer_norm("axes=[1]"), layer_norm("axes=[-1]", "axes=[1, 2]")])
def test_other_axes_are_no_layer_norm(norm):
    assert "LayerNormalization" not in steps(f"{norm} y = Mul(n, gain)")


def test_without_keepdims_a_square_input_is_no_layer_norm():
    text = f"{layer_norm('axes=[-1], keepdims=0')} y = Mul(n, gain)"
    assert "LayerNormalization" not in steps_of(
        text, {"x": random(48, 48)}, CONSTANTS, opset=17, oracle="onnx"
    )


@pytest.mark.parametrize(
    "division", ["n = Div(x, s)", "r = Reciprocal(s)  n = Mul(x, r)", "r = Div(one, s)  n = Mul(r, x)"]
)
def test_rms_norm_is_found(division):
    text = "p = Mul(x, x)  v = ReduceMean<axes=[-1]>(p)  e = Add(v, epsilon)  s = Sqrt(e)"
    text += f"  {division}  y = Mul(gain, n)"
    assert steps(text) == ["RMSNormalization"]


def group_norm_steps(tail, grouped=(0, 4, -1), back="shape"):
    constants = {"gain": random(12, 1, 1), "offset": random(1, 12, 1, 1, seed=1), "along": random(12)}
    constants |= {"grouped": np.int64(grouped), "other": np.int64([0, 6, -1, 12])}
    constants |= {"scale": random(grouped[1]), "bias": random(grouped[1], seed=1)}
    text = f"""g = Reshape(x, grouped)  i = InstanceNormalization<epsilon=0.1>(g, scale, bias)
               shape = Shape(x)  n = Reshape(i, {back})  {tail}"""
    found = steps_of(
        text, {"x": random(2, 12, 5, 12) + 3}, constants, opset=17, shapes={"x": ["n", 12, "h", 12]}
    )
    return [step for step in found if step != "Reshape"]


@pytest.mark.parametrize(
    "tail",
    ["y = Identity(n)", "m = Mul(n, gain)  y = Add(m, offset)", "a = Add(gain, n)  y = Mul(a, offset)"],
)
@pytest.mark.parametrize("groups", [1, 4, 12])
def test_instance_norm_between_reshapes_is_a_group_norm(tail, groups):
    assert group_norm_steps(tail, (0, groups, -1)) == ["GroupNormalization"]


def test_a_factor_that_is_not_by_channel_stays_outside_a_group_norm():
    assert group_norm_steps("y = Mul(n, along)") == ["GroupNormalization", "Mul"]


@pytest.mark.parametrize("options", [{"grouped": (0, 8, -1)}, {"grouped": (1, 4, -1)}, {"back": "other"}])
def test_other_reshapes_make_no_group_norm(options):
    assert group_norm_steps("y = Identity(n)", **options) == ["InstanceNormalization"]


@pytest.mark.parametrize(
    "norm", ["GroupNormalization<num_groups=2>(x, large, zeros)", "LayerNormalization(x, large)"]
)
def test_two_factors_do_not_overflow_float16_together(norm):
    constants = {"large": np.full(4, 300), "zeros": np.zeros(4), "again": np.full((4, 1), 300)}
    constants = {name: array.astype(np.float16) for name, array in constants.items()}
    x = np.ones((1, 4, 4), np.float16)
    factor = "again" if "Group" in norm else "large"
    steps_of(f"n = {norm}  y = Mul(n, {factor})", {"x": x}, constants, expected=[0 * x], opset=21)
