"""`convert(weights=)` stores the very weights of `Model(weights=)`, and nothing rounds them again."""

import pickle

import numpy as np
import pytest
from onnx import numpy_helper

import tolva
from tests.formats.container.narrow_cases import CASES, HEADS, IDS, TABLE, TIED, W, X, bits_of
from tests.support import assert_close, parse_model, random, run_oracle


@pytest.mark.parametrize("weights", ["float16", "bfloat16", "int8", "int4", "int4:24"])
@pytest.mark.parametrize("name", CASES)
def test_a_file_gives_the_bits_of_the_model(name, weights, tmp_path):
    source, feed = CASES[name]
    model = tolva.Model(source, weights=weights)
    saved = tolva.Model(tolva.convert(source, tmp_path / "a.tolva", weights=weights))
    assert bits_of(saved, feed) == bits_of(model, feed) != bits_of(tolva.Model(source), feed)


LAYERS = ("filter", "convolution", "recurrent")


@pytest.mark.parametrize(
    ("name", "weights"),
    [*((name, "bfloat16") for name in CASES), *((name, "int4") for name in CASES if name not in LAYERS)],
)
def test_the_kernels_compute_with_what_the_file_stores(name, weights, tmp_path):
    source, feed = CASES[name]
    path = tolva.convert(source, tmp_path / "a.tolva", weights=weights)
    decoded = tolva.Model(tolva.load(path).to_onnx(), optimize=False)
    for actual, expected in zip(tolva.Model(path, winograd=False).run(feed), decoded.run(feed), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("name", ["filter", "recurrent"])
def test_a_float_layer_computes_with_its_integer_weights_in_float16(name, tmp_path):
    source, feed = CASES[name]
    path = tolva.convert(source, tmp_path / "a.tolva", weights="int8")
    decoded = type(source).FromString(source.SerializeToString())
    for tensor in decoded.graph.initializer:
        stored = tolva.Model(path).run({}, [tensor.name])[0]
        tensor.CopyFrom(numpy_helper.from_array(stored.astype(np.float16).astype(np.float32), tensor.name))
    assert_close(tolva.Model(path, winograd=False)(**feed), run_oracle(decoded, feed)[0])
    assert path.file_bytes < 0.3 * source.ByteSize() + 8192


@pytest.mark.parametrize("weights", ["float16", "int8", "int4"])
@pytest.mark.parametrize("name", ["tied", "merged gemms", "default", "convolution"])
def test_no_further_copy_rounds_again(name, weights, tmp_path):
    source, feed = CASES[name]
    model = tolva.Model(source, weights=weights)
    first = tolva.convert(source, tmp_path / "a.tolva", weights=weights)
    again = tolva.convert(first, tmp_path / "b.tolva", weights=weights)
    plain = tolva.convert(first, tmp_path / "c.tolva", packed=False)
    copies = [
        tolva.Model(path) for path in (again, plain, tolva.convert(first, tmp_path / "d.tolva", packed=True))
    ]
    copies += [
        tolva.Model(first, weights=weights),
        tolva.Model(pickle.loads(pickle.dumps(tolva.load(first)))),
    ]
    copies += [pickle.loads(pickle.dumps(each)) for each in (model, tolva.Model(first))]
    assert [bits_of(copy, feed) for copy in copies] == [bits_of(model, feed)] * len(copies)
    assert again.file_bytes == plain.file_bytes == first.file_bytes


@pytest.mark.parametrize("weights", ["float16", "int8", "int4"])
@pytest.mark.parametrize("op", ["MatMul", "Gemm<transB=1>"])
def test_large_weights_are_recovered_from_their_packed_forms(op, weights):
    feed = {"x": random(2, 301)}
    constants = {name: random(301, columns) for name, columns in zip("abc", (123, 144, 161), strict=True)}
    constants = {name: w if op == "MatMul" else w.T for name, w in constants.items()}
    text = f"{HEADS.format(op)}  t = Transpose(d)  w = MatMul(x, t)"
    source = parse_model(text, feed, "yzuw", constants | {"d": random(133, 301), "flat": [-1]})
    model = tolva.Model(source, weights=weights)
    assert bits_of(pickle.loads(pickle.dumps(model)), feed) == bits_of(model, feed)
    assert_close(model.run(feed, outputs=["k"])[0].ravel(), model.run(feed)[1])


@pytest.mark.parametrize("name", ["transposed", "merged", "merged gemms", "scaled before", "constant node"])
def test_rearranged_weights_stay_narrow(name):
    source, _ = CASES[name]
    narrow, wide = (tolva.Model(source, weights=each).plan for each in ("int4", None))
    assert narrow.weight_bytes < 0.3 * wide.weight_bytes
    assert [step.type for step in narrow] == [step.type for step in wide]


def test_a_float16_filter_that_folding_brings_out_is_rounded_alike_in_model_and_file(tmp_path):
    feed = {"x": random(1, 64, 9, dtype=np.float16)}
    constants = {"flat": random(64 * 64, dtype=np.float16) / 8, "shape": [64, 64, 1]}
    source = parse_model("w = Reshape(flat, shape)  y = Conv(x, w)", feed, constants=constants)
    saved = tolva.Model(tolva.convert(source, tmp_path / "a.tolva", weights="int8"))
    model = tolva.Model(source, weights="int8")
    assert bits_of(saved, feed) == bits_of(model, feed) != bits_of(tolva.Model(source), feed)


def test_a_use_that_is_no_weight_keeps_the_exact_values():
    source, feed = CASES["also no weight"]
    np.testing.assert_array_equal(tolva.Model(source, weights="int4").run(feed)[1], W + feed["s"])


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_weight_whose_uses_want_different_blocks_keeps_its_name(weights):
    text = "p = MatMul(x, w)  y = Gemm<transB=1>(p, w)  z = Gather(w, ids)"
    model = tolva.Model(parse_model(text, X | IDS, "yz", {"w": W}), weights=weights)
    assert 0 < np.abs(model.run({}, ["w"])[0] - W).max() < np.abs(W).max() / 8


def test_asking_for_fewer_bits_than_a_file_has_narrows_it(tmp_path):
    source, _ = CASES["product"]
    path = tolva.convert(source, tmp_path / "a.tolva", weights="int8")
    assert tolva.Model(path, weights="int4").plan.steps[0].kernel.startswith("int4")
    assert tolva.Model(path, weights="float16").plan.steps[0].kernel.startswith("int8")


@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_float16_file_takes_integer_weights(precision, tmp_path):
    feed = {"ids": IDS["ids"]}
    source = parse_model(f"{TIED}  z = Tanh(y)", feed, "z", {"table": TABLE.astype(np.float16) / 8})
    model = tolva.Model(source, weights="int4", precision=precision)
    saved = tolva.Model(tolva.convert(source, tmp_path / "a.tolva", weights="int4", precision=precision))
    assert bits_of(saved, feed) == bits_of(model, feed)
    assert any(step.kernel.startswith("int4") for step in saved.plan)
    exact = tolva.Model(source)(**feed)
    assert np.abs(model(**feed) - exact).max() < 0.1
