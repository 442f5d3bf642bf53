"""The weights of int8 nodes are rounded once, and kept only so."""

import pickle
from functools import partial

import numpy as np
import pytest

import tolva
from tests.passes.precision.networks import classifier, distance, encoder_layer, integer_nodes, reason_of
from tests.support import parse_model, random, run_oracle

CHANNELS = 96
FACTORS = np.linspace(-2, 2, CHANNELS + 1, dtype=np.float32)[1:]  # One is zero.
NORM = {"g": FACTORS, "b": random(CHANNELS), "m": random(CHANNELS, seed=1), "v": 1 + FACTORS**2}
ROWS, IMAGE = {"x": random(5, 300)}, {"x": random(1, 32, 9, 9)}
MATRIX, FILTERS = random(300, CHANNELS) / 17, random(CHANNELS, 32, 3, 3) / 17
SCALED = {
    "factor": ("p = MatMul(x, w)  y = Mul(p, g)", ROWS, {"w": MATRIX}),
    "divisor": ("p = Gemm<transB=1>(x, w)  y = Div(p, v)", ROWS, {"w": MATRIX.T}),
    "two factors": ("p = MatMul(x, w)  q = Mul(p, g)  y = Div(q, v)", ROWS, {"w": MATRIX}),
    # With a stride, no processor prefers Winograd's method in floats.
    "batch norm": (
        "p = Conv<strides=[2, 2]>(x, w)  y = BatchNormalization(p, g, b, m, v)",
        IMAGE,
        {"w": FILTERS},
    ),
    "small": ("p = MatMul(x, w)  y = Mul(p, g)", {"x": random(5, 20)}, {"w": MATRIX[:20]}),
}


def scaled(name):
    text, feed, weights = SCALED[name]
    return parse_model(text, feed, constants=weights | NORM), feed


def product_with(weights):
    feed = {"x": np.eye(len(weights), dtype=np.float32)}
    return parse_model("[p] y = MatMul(x, w)", feed, constants={"w": weights}), feed


@pytest.mark.parametrize(("depth", "block"), [(384, 192), (768, 256), (576, 192), (100, 100), (300, 160)])
def test_blocks_are_equal_and_as_long_as_they_may_be(depth, block):
    """A large weight coarsens its own block and no other."""
    weights = random(depth, 16)
    weights[0] = 100
    source, feed = product_with(weights)
    errors = np.abs(tolva.Model(source, precision="int8")(**feed) - weights).max(axis=1)
    assert np.flatnonzero(errors > 0.03).max() == block - 1


@pytest.mark.parametrize("name", SCALED)
def test_factors_go_into_the_scales_with_no_second_rounding(name):
    source, feed = scaled(name)
    model = tolva.Model(source, precision="int8")
    assert [step.dtype for step in model.plan] == ["int8"]
    folded = model(**feed)
    # Asking for the product keeps the factors apart, and needs the weights as they were before.
    assert distance(folded, model.run(feed, ["p", "y"])["y"]) < 1e-5
    assert distance(folded, tolva.Model(source, precision="int8", optimize=False)(**feed)) < 1e-5
    assert distance(folded, run_oracle(source, feed)[0]) < 0.02


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_factors_go_into_the_scales_of_narrow_weights_too(weights):
    source, feed = scaled("factor")
    model = tolva.Model(source, weights=weights)
    assert len(model.plan) == 1
    assert distance(model(**feed), model.run(feed, ["p", "y"])["y"]) < 1e-5


def test_a_scaled_weight_is_held_once():
    source, _ = scaled("two factors")
    assert tolva.Model(source, precision="int8").plan.weight_bytes < 1.4 * MATRIX.size


def branches():
    text = """[wide] a = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(x, w)
              [point] b = Conv<strides=[2, 2]>(x, u)  y = Add(a, b)"""
    return parse_model(text, IMAGE, constants={"w": FILTERS, "u": random(CHANNELS, 32, 1, 1) / 6}), IMAGE


def test_branches_merge_only_if_both_are_int8():
    source, feed = branches()
    model = tolva.Model(source, precision="int8")
    assert [step.dtype for step in model.plan] == ["int8"]
    assert distance(model(**feed), run_oracle(source, feed)[0]) < 0.02
    mixed = tolva.Model(source, precision={"point": "int8"})
    assert {step.name: step.dtype for step in mixed.plan} == {"wide": "float32", "point": "int8"}


def test_a_branch_of_4_bits_is_not_rounded_again():
    source, feed = branches()
    weights = {"wide": "int4"}
    model = tolva.Model(source, precision="int8", weights=weights)
    assert integer_nodes(model) >= {"wide", "point"}
    assert distance(model(**feed), tolva.Model(source, weights=weights)(**feed)) < 0.01


@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.parametrize(
    "make",
    [
        encoder_layer,
        classifier,
        branches,
        *(partial(scaled, name) for name in ("two factors", "batch norm", "small")),
    ],
)
def test_a_file_and_a_pickle_give_the_models_bits(make, weights, tmp_path):
    source, feed = make()
    model = tolva.Model(source, precision="int8", weights=weights)
    path = tolva.convert(source, tmp_path / "a.tolva", precision="int8", weights=weights).path
    again = tolva.convert(path, tmp_path / "b.tolva").path
    for copy in (
        tolva.Model(path),
        tolva.Model(again),
        tolva.Model(path, precision="int8"),
        pickle.loads(pickle.dumps(model)),
    ):
        assert integer_nodes(copy) == integer_nodes(model) != set()
        assert copy(**feed).tobytes() == model(**feed).tobytes()


def test_a_file_holds_only_the_rounded_weights_whatever_precision_loads_it(tmp_path):
    source, feed = product_with(random(256, 256))
    path = tmp_path / "a.tolva"
    tolva.convert(source, path, precision="int8", packed=False)
    assert path.stat().st_size < 1.2 * 256 * 256
    rounded = tolva.Model(path)(**feed)
    for precision, tolerance in (("float32", 2e-4), ("bfloat16", 5e-3)):
        model = tolva.Model(path, precision=precision)
        assert not integer_nodes(model)
        assert distance(model(**feed), rounded) < tolerance


@pytest.mark.parametrize(
    ("weights", "stored"), [("int4", "int4"), ("int8:32", "int8:32"), ("float16", "int8:128")]
)
def test_weights_chooses_the_integers_of_a_matrix(weights, stored):
    source, feed = product_with(random(128, 64))
    model = tolva.Model(source, precision="int8", weights=weights)
    assert integer_nodes(model) == {"p"}
    assert distance(model(**feed), tolva.Model(source, weights=stored)(**feed)) < 2e-4


def test_filters_have_8_bits_whatever_weights_asks():
    source, feed = scaled("batch norm")
    results = [tolva.Model(source, precision="int8", weights=weights)(**feed) for weights in (None, "int4")]
    assert results[0].tobytes() == results[1].tobytes()


def test_a_weight_that_a_float32_node_shares_keeps_both_forms():
    text = "[a] y = MatMul(x, w)  n = Neg(x)  [b] z = MatMul(n, w)"
    source = parse_model(text, ROWS, ["y", "z"], {"w": MATRIX})
    y, z = tolva.Model(source, precision={"a": "int8"}).run(ROWS)
    assert z.tobytes() == tolva.Model(source).run(ROWS)["z"].tobytes()
    assert 1e-3 < distance(y, -z) < 0.02


def test_a_table_of_embeddings_is_stored_in_8_bits():
    table, feed = random(200, 96), {"ids": np.arange(200)}
    model = tolva.Model(parse_model("y = Gather(t, ids)", feed, constants={"t": table}), precision="int8")
    assert 1e-3 < distance(model(**feed), table) < 0.01
    assert model.plan.weight_bytes < 0.3 * table.nbytes


def test_a_fed_weight_is_not_rounded():
    source = parse_model("[p] y = MatMul(x, w)", ROWS | {"w": MATRIX}, constants={"w": MATRIX})
    model = tolva.Model(source, precision="int8")
    assert integer_nodes(model) == {"p"}
    assert distance(model.run(ROWS | {"w": -MATRIX})["y"], ROWS["x"] @ -MATRIX) < 1e-6


@pytest.mark.parametrize(
    ("columns", "outlier", "is_rounded"), [(1, 50, True), (1, 5000, False), (64, 50, False)]
)
def test_a_layer_bears_a_few_moderate_outliers(columns, outlier, is_rounded):
    """Each of them is a thousand times as large as its neighbours."""
    weights = random(256, 64)
    weights[:, :columns] /= 100
    weights[7, :columns] = outlier
    model = tolva.Model(product_with(weights)[0], precision="int8")
    assert bool(integer_nodes(model)) == is_rounded
    assert ("cannot hold" in reason_of(model, "p")) != is_rounded
