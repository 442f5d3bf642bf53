"""`weights=` as a mapping gives each node its own encoding."""

import pickle

import numpy as np
import pytest

import tolva
from tests.support import assert_close, parse_model, random, run_oracle

X = random(3, 128)
A, B, C = (random(128, 128, seed=seed) / 8 for seed in range(3))
IMAGE, FILTER = random(1, 64, 9, 9), random(64, 64, 3, 3)


def layers():
    text = "[first] p = MatMul(x, a)  [second] q = MatMul(p, b)  [last] y = Gemm(q, c)"
    return parse_model(text, {"x": X}, constants={"a": A, "b": B, "c": C})


def weights_of(model):
    return [array.tobytes() for array in model.run({}, ["a", "b", "c"])]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"second": "int4"}, [None, "int4", None]),
        ({"*": "int8", "last": "float32"}, ["int8", "int8", None]),
        (
            {"type:MatMul": "float16", "sec*": "int4:64", "last": "bfloat16"},
            ["float16", "int4:64", "bfloat16"],
        ),
        ({}, [None, None, None]),
    ],
)
def test_each_node_gets_its_most_specific_rule_also_in_copies(rules, expected, tmp_path):
    wanted = [weights_of(tolva.Model(layers(), weights=each))[index] for index, each in enumerate(expected)]
    model = tolva.Model(layers(), weights=rules)
    path = tolva.convert(layers(), tmp_path / "a.tolva", weights=rules)
    for copy in (model, tolva.Model(path), pickle.loads(pickle.dumps(model)), tolva.Model(tolva.load(path))):
        assert weights_of(copy) == wanted
        assert copy(X).tobytes() == model(X).tobytes()


def test_a_rule_for_weights_goes_with_a_precision():
    plan = tolva.Model(layers(), weights={"second": "int4"}, precision="int8").plan
    assert [step.dtype for step in plan] == [np.int8] * len(plan.steps)
    assert plan.weight_bytes < 0.9 * tolva.Model(layers(), precision="int8").plan.weight_bytes


@pytest.mark.parametrize(
    ("weights", "bits", "errors"), [("int4", 8.6, (1e-3, 1e-2)), ({"type:Conv": "int4"}, 5.25, (0.03, 0.15))]
)
def test_a_filter_gets_four_bits_only_by_name(weights, bits, errors, tmp_path):
    source = parse_model("y = Conv(x, w)", {"x": IMAGE}, constants={"w": FILTER})
    done = tolva.convert(source, tmp_path / "a.tolva", weights=weights)
    assert 0 < done.file_bytes - FILTER.size * bits / 8 < 8192
    exact = tolva.Model(source)(IMAGE)
    assert errors[0] < np.linalg.norm(tolva.Model(done)(IMAGE) - exact) / np.linalg.norm(exact) < errors[1]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"secnod": "int8"}, "weights: .*did you mean 'second'"),
        ({"first": "int3"}, "not 'int3'"),
        ({"first": None}, "must be a string"),
        ({3: "int8"}, "a key of weights"),
    ],
)
def test_a_bad_rule_says_what_is_wrong(rules, message):
    with pytest.raises(tolva.ConfigError, match=message):
        tolva.Model(layers(), weights=rules)


@pytest.mark.parametrize("weights", ["float16", "bfloat16", "int8"])
def test_a_narrow_filter_takes_winograds_method_in_half_the_memory(weights):
    image = random(1, 64, 28, 28)
    source = parse_model("y = Conv<pads=[1, 1, 1, 1]>(x, w)", {"x": image}, constants={"w": FILTER})
    wide, narrow = tolva.Model(source), tolva.Model(source, weights=weights)
    assert "winograd" in narrow.plan.steps[0].kernel
    assert narrow.plan.weight_bytes < 0.55 * wide.plan.weight_bytes
    direct = tolva.Model(source, weights=weights, winograd=False)(image)
    assert np.linalg.norm(narrow(image) - direct) < 4e-3 * np.linalg.norm(direct)


def test_a_filter_that_a_rule_names_for_16_bits_is_rounded_once():
    feed = {"x": random(1, 64, 28, 28)}
    text = "y = Conv<pads=[1, 1, 1, 1]>(x, w)"
    model = tolva.Model(parse_model(text, feed, constants={"w": FILTER}), weights={"type:Conv": "float16"})
    rounded = parse_model(text, feed, constants={"w": FILTER.astype(np.float16).astype(np.float32)})
    assert_close(model(**feed), run_oracle(rounded, feed)[0], 1e-5)
    assert model.plan.weight_bytes < 0.51 * FILTER.nbytes
