import numpy as np
import pytest

import tolva
from tests.passes.quantized.support import exact_steps, quantized_model, random_bytes
from tests.support import random

CONSTANTS = {
    "pads": np.array([0, 0, 1, 2, 0, 0, 0, 1]),
    "between": np.float32(0.3),
    "one": np.float32(1),
    "w": random_bytes(8, 12, 3, 3, dtype=np.int8),
    "ws": np.float32(2**-10),
    "table": random_bytes(50, 12),
}
IMAGE = random(2, 12, 9, 11)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("pad", ["Pad(d, pads)", "Pad(d, pads, between)", 'Pad<mode="reflect">(d, pads)'])
def test_bytes_are_padded_as_they_are(dtype, pad):
    feed = {"x": random_bytes(2, 12, 9, 11, dtype=dtype)}
    assert exact_steps(f"d = DQ[mid](x)  p = {pad}  y = Q[mid](p)", feed, CONSTANTS, dtype=dtype) == ["Pad"]


def test_padding_that_no_byte_stands_for_stays_a_float():
    steps = exact_steps(
        "d = DQ[mid](x)  y = Pad(d, pads, between)", {"x": random_bytes(2, 3, 4, 5)}, CONSTANTS
    )
    assert steps == ["DequantizeLinear", "Pad"]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(("value", "steps"), [("", []), (", one", ["Pad"])])
def test_a_convolution_takes_over_padding_with_zeros(dtype, value, steps):
    text = f"""d = QDQ[mid](x)  p = Pad(d, pads{value})  e = QDQ[mid](p)  k = DequantizeLinear(w, ws)
        c = Conv<strides=[2, 2]>(e, k)  y = QDQ[mid](c)"""
    found = [step for step in exact_steps(text, {"x": IMAGE}, CONSTANTS, dtype=dtype) if step != "Copy"]
    assert found == ["QuantizeLinear", *steps, "QuantizedConv", "DequantizeLinear"]


@pytest.mark.parametrize(
    "window", ["dilations=[6, 6], pads=[1, 1, 1, 1]", "dilations=[1, 1], pads=[0, 0, 0, 2]"]
)
def test_a_window_with_only_padding_is_lower_than_any_byte(window):
    feed = {"x": random_bytes(1, 2, 5, 5)}
    text = f"d = DQ[fine](x)  p = MaxPool<kernel_shape=[2, 2], {window}>(d)  y = Q[coarse](p)"
    y = tolva.Model(quantized_model(text, feed))(**feed)
    np.testing.assert_array_equal(y[..., -1], 0)


def test_only_the_gathered_rows_are_dequantised():
    text = "t = DQ[mid](table)  g = Gather(t, i)  y = Add(g, one)"
    assert exact_steps(text, {"i": np.array([[3, 49, -2]])}, CONSTANTS) == ["Gather", "FusedElementwise"]


def test_each_part_of_a_split_keeps_the_scale():
    text = "d = DQ[mid](x)  a, b = Split<axis=1, num_outputs=2>(d)  m = Mul(a, b)  y = Q[coarse](m)"
    assert exact_steps(text, {"x": random_bytes(3, 10, 7)})[-1:] == ["FusedElementwise"]


def test_parts_of_other_scales_are_rounded_again_before_they_are_joined():
    text = "a = DQ[mid](x)  b = DQ[coarse](x)  j = Concat<axis=1>(a, b, r)  y = Q[mid](j)"
    steps = exact_steps(text, {"x": random_bytes(2, 5, 7), "r": random(2, 3, 7)})
    assert sorted(steps) == ["ByteLookup", "Concat", "QuantizeLinear"]


def test_a_moved_tensor_that_others_read_stays_a_float():
    text = "j = Concat<axis=1>(x, x)  y = Q[coarse](j)"
    assert exact_steps(text, {"x": IMAGE}, outputs=["y", "j"]) == ["Concat", "QuantizeLinear"]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_formula_rounds_and_saturates_at_each_pair(dtype):
    text = "a = QDQ[mid](x)  b = Mul(a, r)  c = QDQ[coarse](b)  d = Add(c, a)  y = Q[mid](d)"
    x = np.arange(-600, 600, dtype=np.float32).reshape(-1, 12) / 32
    steps = exact_steps(text, {"x": x, "r": random(12) * 9}, dtype=dtype)
    assert steps == ["FusedElementwise"]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("gate", [(2, 70, 1, 1), (1, 1, 1, 33), (1,), (2, 70, 21, 33)])
@pytest.mark.parametrize("start", ["t = Identity(x)", "t = Slice(x, zero, end, axis, step)"])
def test_a_formula_reads_bytes_of_any_shape_and_stride(dtype, gate, start):
    text = f"{start}  a = DQ[mid](t)  b = DQ[unit](g)  m = Mul(a, b)  y = Q[fine](m)"
    x = random_bytes(2, 70, 21, 66 if "Slice" in start else 33, dtype=dtype)
    constants = {"zero": [0], "end": [66], "axis": [3], "step": [2]}
    feed = {"x": x, "g": random_bytes(*gate, dtype=dtype, seed=1)}
    assert exact_steps(text, feed, constants, dtype=dtype) == ["FusedElementwise"]


def test_a_step_that_has_moved_does_not_claim_the_tensor_of_its_source_node():
    x = random_bytes(5, 5)
    model = tolva.Model(quantized_model("d = DQ[mid](x)  y = Transpose(d)", {"x": x}))
    assert [(step.type, len(step.nodes)) for step in model.plan] == [
        ("Transpose", 2),
        ("DequantizeLinear", 0),
    ]
