"""`convert(precision=)` stores in 16 bits what runs in 16 bits, and changes no bit of a result."""

import numpy as np
import pytest

import tolva
from tests.formats.container.narrow_cases import CASES, FILTER, IMAGE, W, X, bits_of, case
from tests.support import assert_close, random

GAIN, VARIANCE = random(32), random(32) ** 2 + 1
NORM = {"w": FILTER, "g": GAIN, "v": VARIANCE}
COLUMNS = {"w": W, "b": random(83), "g": random(83, seed=1)}
HALVED = {
    **{name: each for name, each in CASES.items() if name != "also no weight"},
    "small": case("y = MatMul(x, w)", X, {"w": W[:, :30]}),
    "bias and norm": case(
        "c = Conv(x, w)  s = Add(c, b)  y = BatchNormalization(s, g, g, g, v)",
        IMAGE,
        NORM | {"b": random(32, 1, 1)},
    ),
    "transposed convolution": case(
        "c = ConvTranspose(x, w, g)  y = BatchNormalization(c, g, g, g, v)", IMAGE, NORM
    ),
    "norm spelled out": case(
        "c = Conv(x, w)  m = Mul(c, g)  s = Add(m, g)  y = Relu(s)",
        IMAGE,
        {"w": FILTER, "g": random(32, 1, 1)},
    ),
    "layer scale": case("p = MatMul(x, w)  s = Add(b, p)  m = Mul(g, s)  y = Tanh(m)", X, COLUMNS),
    "result in float32": case("p = MatMul(x, w)  m = Mul(p, g)  y = Softmax(m)", X, COLUMNS),
    "divided gemm": case("p = Gemm(x, w, b)  y = Div(p, g)", X, COLUMNS),
}


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", HALVED)
def test_the_file_is_half_as_large_and_gives_the_same_bits(name, precision, tmp_path):
    source, feed = HALVED[name]
    done = tolva.convert(source, tmp_path / "a.tolva", precision=precision)
    assert done.file_bytes < source.ByteSize() / 2 + 1500
    expected = bits_of(tolva.Model(source, precision=precision), feed)
    assert bits_of(tolva.Model(done), feed) == expected != bits_of(tolva.Model(source), feed)
    assert bits_of(tolva.Model(tolva.convert(done, tmp_path / "b.tolva")), feed) == expected


def test_only_the_weights_of_the_named_nodes_are_rounded(tmp_path):
    source, _ = case("[narrow] y = MatMul(x, a)  z = MatMul(x, b)", X, {"a": W, "b": -W}, "yz")
    done = tolva.convert(source, tmp_path / "a.tolva", precision={"narrow": "float16"})
    a, b = tolva.Model(done).run({}, ["a", "b"])
    np.testing.assert_array_equal(a, W.astype(np.float16))
    np.testing.assert_array_equal(b, -W)
    assert done.file_bytes < 1.6 * W.nbytes


@pytest.mark.parametrize(
    ("text", "constants"),
    [
        ("y = MatMul(x, w)", {"w": W * np.float32(1e5)}),
        ("y = Gemm(x, w, huge)", {"w": W, "huge": np.full(83, 1e6, np.float32)}),
        ("p = MatMul(x, w)  e = Cos(w)  m = MatMul(x, e)  y = Add(p, m)", {"w": W}),
        (
            "p = MatMul(x, w)  i = Cast<to=6>(w)  f = Cast<to=1>(i)  m = MatMul(x, f)  y = Add(p, m)",
            {"w": W * 999},
        ),
    ],
    ids=["too large", "spared node", "computed from", "truncated"],
)
def test_a_weight_that_is_needed_in_float32_stays_exact(text, constants, tmp_path):
    source, feed = case(text, X, constants)
    saved = tolva.Model(tolva.convert(source, tmp_path / "a.tolva", precision="float16"))
    np.testing.assert_array_equal(saved.run({}, ["w"])[0], constants["w"])
    assert bits_of(saved, feed) == bits_of(tolva.Model(source, precision="float16"), feed)


def test_a_folded_factor_keeps_its_results_name_and_the_product_loses_its_own(tmp_path):
    source, feed = case("[p] p = MatMul(x, w)  [s] s = Add(b, p)  [m] m = Mul(g, s)  y = Tanh(m)", X, COLUMNS)
    done = tolva.convert(source, tmp_path / "a.tolva", precision="float16")
    model = tolva.Model(done, precision="float32")
    assert_close(model.run(feed, ["m"])[0], tolva.Model(source).run(feed, ["m"])[0], 2e-3)
    with pytest.raises(tolva.InputError):
        model.run(feed, ["p"])
