"""ONNX Runtime's product with weights in blocks, with exact activations and with rounded ones."""

import numpy as np
import pytest
from onnx import helper

import tolva
from tests.support import assert_close, check_node, make_model, node_model, random

HAS_INTEGER_PRODUCTS = tolva.build_info()["isa"] in ("avx2", "avx512") or (
    "neon_dotprod" in tolva.build_info()["features"]
)


def packed(codes, bits):
    """Codes along the last axis, from the low bits of each byte up."""
    per_byte = 8 // bits
    padded = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % per_byte)])
    grouped = padded.reshape(*codes.shape[:-1], -1, per_byte)
    return (grouped << bits * np.arange(per_byte)).sum(axis=-1).astype(np.uint8)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", [None, "packed", "float"])
@pytest.mark.parametrize(("rows", "block", "constant"), [(1, 32, True), (9, 16, True), (2, 128, False)])
def test_matmul_nbits(bits, zeros, rows, block, constant):
    depth, columns = 75, 37
    blocks = -(-depth // block)
    generator = np.random.default_rng(0)
    codes = generator.integers(2**bits, size=(columns, blocks, block))
    zero = generator.integers(2**bits, size=(columns, blocks)) + (0.25 if zeros == "float" else 0)
    given = {
        "packed": lambda: packed(zero, bits),
        "float": lambda: zero.astype(np.float32),
        None: lambda: None,
    }[zeros]()
    x, scales, bias = random(2, rows, depth), random(columns, blocks), random(columns)
    levels = codes - (zero[..., None] if zeros else 2 ** (bits - 1))
    weights = (levels * scales[..., None]).reshape(columns, -1)[:, :depth]
    check_node(
        "MatMulNBits",
        [x, packed(codes, bits), scales.ravel(), given, None, bias],
        expected=[(x @ weights.T + bias).astype(np.float32)],
        constant=[1, 2, 3, 5] if constant else [],
        domain="com.microsoft",
        opset=1,
        K=depth,
        N=columns,
        bits=bits,
        block_size=block,
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [({"K": 64}, "input 'B'"), ({"block_size": 24}, "power of two"), ({"N": -1}, "no matrix")],
)
def test_bad_matmul_nbits_is_refused(change, message):
    inputs = [random(1, 32), np.zeros((4, 1, 16), np.uint8), random(4)]
    attributes = {"K": 32, "N": 4, "block_size": 32} | change
    source, _ = node_model(
        "MatMulNBits", inputs, constant=[1, 2], domain="com.microsoft", opset=1, **attributes
    )
    with pytest.raises(tolva.Error, match=message):
        tolva.Model(source)


class Layer:
    """The node, its constants, and the matrix that they stand for."""

    def __init__(self, x, y, depth, columns, *, bits=4, block=32, zeros="packed", **attributes):
        generator = np.random.default_rng(list(y.encode()))
        blocks = -(-depth // block)
        codes = generator.integers(2**bits, size=(columns, blocks, block))
        zero = generator.integers(2**bits, size=(columns, blocks)) if zeros else np.array(2 ** (bits - 1))
        scales = (generator.standard_normal((columns, blocks)) / 2**bits).astype(np.float32)
        self.weights = ((codes - zero[..., None]) * scales[..., None]).reshape(columns, -1)[:, :depth].T
        self.constants = {f"{y}.codes": packed(codes, bits), f"{y}.scales": scales}
        if zeros:
            self.constants[f"{y}.zeros"] = packed(zero, bits) if zeros == "packed" else np.float32(zero)
        attributes |= {"K": depth, "N": columns, "bits": bits, "block_size": block}
        self.node = helper.make_node(
            "MatMulNBits", [x, *self.constants], [y], y, domain="com.microsoft", **attributes
        )

    def run(self, x, **options):
        """The step's dtype, and the result's relative error."""
        model = tolva.Model(make_model([self.node], {"x": x}, ["y"], self.constants), **options)
        expected = x @ self.weights
        return model.plan.steps[0].dtype, np.linalg.norm(model(x) - expected) / np.linalg.norm(expected)


FORMS = [{}, {"zeros": None}, {"zeros": "float"}, {"bits": 2}, {"bits": 8}, {"block": 16}, {"block": 256}]


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("depth", [75, 768])
@pytest.mark.parametrize("rows", [1, 20])
def test_accuracy_level_4_multiplies_integers_unless_a_rule_says_otherwise(form, depth, rows):
    layer, x = Layer("x", "y", depth, 90, accuracy_level=4, **form), random(rows, depth)
    dtype, error = layer.run(x)
    assert dtype == ("int8" if HAS_INTEGER_PRODUCTS else "float32")
    assert 1e-3 < error < 0.02 if HAS_INTEGER_PRODUCTS else error < 1e-6
    dtype, error = layer.run(x, precision="float32")
    assert dtype == "float32"
    assert error < 1e-6


@pytest.mark.parametrize("level", [0, 1, 2, 3])
def test_lower_levels_round_only_if_a_rule_says_so(level):
    layer, x = Layer("x", "y", 128, 90, accuracy_level=level), random(20, 128)
    assert layer.run(x)[1] < 1e-6
    assert 1e-3 < layer.run(x, precision="int8")[1] < 0.02


@pytest.mark.parametrize("precision", [None, "int8"])
def test_blocks_that_are_too_long_for_integers_are_multiplied_in_floats(precision):
    dtype, error = Layer("x", "y", 1024, 90, block=512, accuracy_level=4).run(
        random(20, 1024), precision=precision
    )
    assert dtype == "float32"
    assert error < 1e-6


@pytest.mark.parametrize(("precision", "steps"), [(None, 3), ("int8", 1)])
def test_it_fuses_as_any_product_does(precision, steps, tmp_path):
    gate, up, down = Layer("x", "gate", 128, 320), Layer("x", "up", 128, 320), Layer("h", "down", 320, 128)
    nodes = [
        gate.node,
        up.node,
        helper.make_node("Sigmoid", ["gate"], ["a"]),
        helper.make_node("Mul", ["gate", "a"], ["b"]),
        helper.make_node("Mul", ["b", "up"], ["h"]),
        down.node,
        helper.make_node("Add", ["down", "x"], ["y"]),
    ]
    x = random(9, 128)
    source = make_model(nodes, {"x": x}, ["y"], gate.constants | up.constants | down.constants)
    model = tolva.Model(source, precision=precision)
    assert len([step for step in model.plan if step.type != "Split"]) == steps
    gates = x @ gate.weights
    expected = (gates / (1 + np.exp(-gates)) * (x @ up.weights)) @ down.weights + x
    assert_close(model(x), np.float32(expected), 0.03 if precision else 1e-5)
    assert model.plan.weight_bytes < 0.7 * 3 * 128 * 320
    tolva.convert(source, tmp_path / "narrow.tolva", precision=precision)
    np.testing.assert_array_equal(tolva.Model(tmp_path / "narrow.tolva")(x), model(x))
