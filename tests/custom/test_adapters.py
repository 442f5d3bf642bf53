"""Adapters written in Python."""

import pickle

import numpy as np
import pytest
from onnx import numpy_helper

import tolva
from tests.support import assert_close, node_model, random
from tolva import ops

X = random(2, 3)


def foreign(op="Shift", inputs=(X,), opset=1, **options):
    return node_model(op, inputs, domain="com.acme", opset=opset, **options)[0]


@pytest.fixture
def affine():
    made = tolva.register_op("Affine2", attrs={"bias": tolva.required(float), "scale": 2.0})
    tolva.kernel(made)(lambda x, bias, scale: x * scale + bias)
    return made


def test_attributes_are_copied_and_take_their_defaults(affine):
    tolva.register_adapter(affine, origin="com.acme::Shift")
    assert_close(tolva.Model(foreign(bias=1))(X), X * 2 + 1)
    with pytest.raises(tolva.ModelError, match="required attribute 'bias'"):
        tolva.Model(foreign())
    with pytest.raises(tolva.ModelError, match=r"'Shift_0'.*'scael'; did you mean 'scale'"):
        tolva.Model(foreign(bias=1.0, scael=1.0))


def test_parse_sees_exact_values(affine):
    seen = {}
    tolva.register_adapter(
        "Affine2", origin="com.acme::Shift", parse=lambda a: seen.update(a) or {"bias": a["b"]}
    )
    wide, fine = np.array([2**64 - 1], np.uint64), np.array(0.1)
    tensors = {"wide": numpy_helper.from_array(wide), "b": numpy_helper.from_array(fine)}
    assert_close(tolva.Model(foreign(words=["a", "é"], count=-(2**63), **tensors))(X), X * 2 + 0.1)
    assert repr(seen) == repr({"b": fine, "count": -(2**63), "wide": wide, "words": ["a", "é"]})
    with pytest.raises(tolva.ModelError, match=r"'Shift_0'.*required attribute 'b' is missing"):
        tolva.Model(foreign())


def test_opsets_choose_the_adapter():
    tolva.register_adapter("Neg", origin="com.acme::Shift", opsets=[1, 2, 5])
    tolva.register_adapter("Abs", origin="com.acme::Shift", opsets=3)
    for opset, expected in ((2, -X), (3, abs(X)), (5, -X)):
        assert_close(tolva.Model(foreign(opset=opset))(X), expected)
    with pytest.raises(tolva.UnsupportedError, match="opset 4"):
        tolva.Model(foreign(opset=4))
    tolva.unregister("com.acme::Shift")
    with pytest.raises(tolva.UnsupportedError, match="Shift"):
        tolva.Model(foreign(opset=3))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_node_expands_into_others(dtype):
    def expand(inputs, attrs):
        x, absent, shift = inputs
        return [x * ops.Sigmoid(x * attrs["beta"]) + shift, x] if absent is None else None

    tolva.register_adapter(origin="com.acme::Swish", expand=expand)
    x = X.astype(dtype)
    source = foreign("Swish", [x, None, dtype(1)], constant=[2], outputs=2, beta=0.5, symbolic=True)
    result, same = tolva.Model(tolva.load(source).to_onnx())(x)
    assert_close(result, x / (1 + np.exp(-x / 2)) + 1)
    assert_close(same, x)


@pytest.mark.parametrize("expand", [lambda i, a: 1 / 0, lambda i, a: None, lambda i, a: ops.Not(i[0])])
def test_a_failing_adapter_names_the_node(expand):
    tolva.register_adapter(origin="com.acme::Shift", expand=expand)
    with pytest.raises(tolva.ModelError, match=r"node 'Shift_0' \(com.acme::Shift\)"):
        tolva.load(foreign())


def test_a_converted_file_is_not_adapted_twice(affine, tmp_path):
    tolva.register_adapter(affine, parse=lambda attrs: {"bias": attrs["bias"] + 1})
    tolva.convert(node_model("Affine2", [X], bias=1.0)[0], tmp_path / "m.tolva")
    assert_close(tolva.Model(tmp_path / "m.tolva")(X), X * 2 + 2)


@pytest.mark.parametrize("read", [tolva.load, tolva.Model])
def test_a_pickle_is_not_adapted_twice(affine, read):
    tolva.register_adapter(affine, parse=lambda attrs: {"bias": attrs["bias"] + 1})
    copy = pickle.loads(pickle.dumps(read(node_model("Affine2", [X], bias=1.0)[0])))
    assert_close((copy if read is tolva.Model else tolva.Model(copy))(X), X * 2 + 2)
