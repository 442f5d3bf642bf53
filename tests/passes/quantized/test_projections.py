import numpy as np
import pytest

from tests.passes.quantized.support import exact_steps, random_bytes
from tests.support import random

ROUNDINGS = [("coarse", "mid"), ("fine", "fine"), ("mid", "coarse")]


def projections(widths, tail, rows=50, start="d = DQ[mid](x)", product="p{i} = MatMul(d, k{i})", **options):
    """The second has one scale and a zero point, and the others a scale for each column."""
    text, constants = start, {}
    for i, (width, (first, second)) in enumerate(zip(widths, ROUNDINGS, strict=True)):
        constants |= {
            f"w{i}": random_bytes(40, width, dtype=np.int8, seed=i),
            f"s{i}": np.float32(2**-9) if i == 1 else 2 ** -np.float32(8 + np.arange(width) % 3),
            f"z{i}": np.int8(5) if i == 1 else np.zeros(width, np.int8),
            f"b{i}": np.rint(random(width, seed=i) * 64) / 64,
            "heads": np.array([0, 0, -1, 8]),
        }
        text += f" k{{i}} = DequantizeLinear(w{{i}}, s{{i}}, z{{i}}) {product} {tail}"
        text = (text + " y{i} = Reshape(r{i}, heads)").format(i=i, first=first, second=second)
    feed = {"x": random_bytes(1, rows, 40) if "DQ" in start else random(1, rows, 40)}
    steps = exact_steps(text, feed, constants, outputs=["y0", "y1", "y2"], **options)
    return steps.count("QuantizedMatMul")


@pytest.mark.parametrize("rows", [1, 17, 700])
@pytest.mark.parametrize(
    "tail",
    [
        "r{i} = Add(p{i}, b{i})",
        "r{i} = Q[{first}](p{i})",
        "t{i} = QDQ[{first}](p{i})  r{i} = Add(t{i}, b{i})",
        "t{i} = QDQ[{first}](p{i})  a{i} = Add(t{i}, b{i})  r{i} = Q[{second}](a{i})",
    ],
)
def test_merged_projections_keep_their_own_roundings(rows, tail):
    assert projections([128, 64, 192], tail, rows) == 1


def test_dynamically_quantised_projections_merge_at_any_width():
    product = """i{i} = MatMulInteger(q, w{i}, qz, z{i})  f{i} = Cast<to=1>(i{i})  m{i} = Mul(qs, s{i})
        p{i} = Mul(f{i}, m{i})"""
    start = "q, qs, qz = DynamicQuantizeLinear(x)"
    assert projections([24, 8, 40], "r{i} = Add(p{i}, b{i})", start=start, product=product) == 1


def test_rounded_parts_merge_only_in_whole_panels():
    assert projections([64, 24, 64], "r{i} = Q[{first}](p{i})") == 2
