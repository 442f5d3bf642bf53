"""Recurrent layers whose weights have 8 bits."""

import pickle

import numpy as np
import onnx
import pytest

import tolva
from tests.passes.precision.networks import distance
from tests.support import node_model, random, run_oracle

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
CELLS = [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})]


def layer(op, x, hidden, direction="bidirectional", lengths=None, **attributes):
    directions, width = 1 + (direction == "bidirectional"), GATES[op] * hidden
    w, r = (random(directions, width, depth) / np.float32(2 * depth**0.5) for depth in (x.shape[2], hidden))
    inputs = [x, w, r, random(directions, 2 * width) / 4, lengths]
    options = {"hidden_size": hidden, "direction": direction, **attributes}
    return node_model(op, inputs, constant=(1, 2, 3), outputs=2, **options)


def run_in_int8(source, feed, threads=3):
    model = tolva.Model(source, tolva.Context(threads=threads), precision="int8")
    results = model.run(feed)
    (step,) = model.plan
    assert step.dtype == "int8"
    assert step.kernel.startswith("int8 x int8")
    return results


@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize(
    ("shape", "hidden", "direction"),
    [((9, 1, 40), 33, "bidirectional"), ((5, 13, 300), 70, "reverse"), ((3, 1, 17), 270, "forward")],
)
def test_results_are_near_and_the_same_on_any_threads(op, attributes, shape, hidden, direction):
    source, feed = layer(op, random(*shape), hidden, direction, **attributes)
    results = zip(
        run_in_int8(source, feed), run_in_int8(source, feed, 1), run_oracle(source, feed), strict=True
    )
    for actual, alone, expected in results:
        assert 5e-4 < distance(actual, expected) < 0.012
        assert actual.tobytes() == alone.tobytes()


@pytest.mark.parametrize(("op", "attributes"), CELLS)
def test_a_sequence_depends_on_no_other(op, attributes):
    x, lengths = random(6, 9, 48), np.int32([6, 4, 0, 6, 1, 6, 6, 2, 6])
    x[:, 0] *= 1000
    x[2, 3, 5] = np.nan
    together = run_in_int8(*layer(op, x, 80, lengths=lengths, **attributes))[0]
    alone = run_in_int8(*layer(op, x[:4, 1:2], 80, **attributes))[0]
    assert together[:4, :, 1:2].tobytes() == alone.tobytes()
    spoilt = np.zeros(together.shape, bool)
    spoilt[2:, 0, 3] = spoilt[:3, 1, 3] = True
    np.testing.assert_array_equal(np.isnan(together), spoilt)


@pytest.mark.parametrize(("op", "attributes"), CELLS)
def test_the_weights_are_held_once_in_8_bits(op, attributes, tmp_path):
    source, feed = layer(op, random(4, 2, 128), 128, **attributes)
    model = tolva.Model(source.SerializeToString(), precision="int8")
    result = model.run(feed)[0]
    assert model.plan.weight_bytes < 0.3 * tolva.Model(source).plan.weight_bytes
    assert pickle.loads(pickle.dumps(model)).run(feed)[0].tobytes() == result.tobytes()
    path = tolva.convert(source, tmp_path / "a.tolva", precision="int8").path
    assert tolva.Model(path).run(feed)[0].tobytes() == result.tobytes()
    assert 1e-4 < distance(tolva.Model(path, precision="float32").run(feed)[0], result) < 0.01


def quantised_lstm(dtype, grid_shape):
    """A DynamicQuantizeLSTM, an LSTM with the same weights, and their feeds."""
    x, hidden, generator = random(7, 2, 300), 64, np.random.default_rng(0)
    limits = np.iinfo(dtype)
    codes, grids, weights = [], [], []
    for depth in (x.shape[2], hidden):
        codes.append(generator.integers(limits.min, limits.max, (2, depth, 4 * hidden), dtype, endpoint=True))
        scale = np.float32(generator.uniform(3e-4, 9e-4, grid_shape))
        zero = dtype(limits.min + generator.integers(120, 136, grid_shape))
        grids += [scale, zero]
        restored = (np.float32(codes[-1]) - zero.reshape(2, 1, -1)) * scale.reshape(2, 1, -1)
        weights.append(restored.transpose(0, 2, 1))
    options = {"hidden_size": hidden, "direction": "bidirectional", "constant": range(1, 12)}
    inputs = [x, *codes, *[None] * 5, *grids]
    quantised, feed = node_model("DynamicQuantizeLSTM", inputs, domain="com.microsoft", opset=1, **options)
    return quantised, node_model("LSTM", [x, *weights], **options)[0], feed


@pytest.mark.parametrize("grid_shape", [(2,), (2, 256)])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_quantised_lstm_multiplies_the_files_own_codes(dtype, grid_shape, tmp_path):
    quantised, plain, feed = quantised_lstm(dtype, grid_shape)
    expected = run_oracle(plain, feed)[0]
    (result,) = run_in_int8(quantised, feed)
    assert distance(result, expected) < 0.008
    model = tolva.Model(quantised.SerializeToString())
    assert model.plan.weight_bytes < 0.35 * tolva.Model(plain).plan.weight_bytes
    path = tolva.convert(quantised, tmp_path / "a.tolva").path
    for copy in (pickle.loads(pickle.dumps(model)), tolva.Model(path)):
        assert copy(**feed).tobytes() == result.tobytes()
    for exact in (tolva.Model(quantised, precision="float32"), tolva.Model(quantised, optimize=False)):
        assert [step.dtype for step in exact.plan if step.type == "LSTM"] == ["float32"]
        assert distance(exact(**feed), expected) < 1e-5


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_quantised_lstm_takes_16_bits(dtype):
    quantised, plain, feed = quantised_lstm(np.int8, (2,))
    assert distance(tolva.Model(quantised, precision=dtype)(**feed), run_oracle(plain, feed)[0]) < 0.01


def test_a_quantised_lstm_is_saved_as_standard_onnx_in_8_bits(tmp_path):
    quantised, plain, feed = quantised_lstm(np.uint8, (2, 256))
    path = tmp_path / "a.onnx"
    tolva.load(quantised).save(path)
    assert path.stat().st_size < 1.1 * quantised.ByteSize()
    assert distance(run_oracle(onnx.load(path), feed)[0], run_oracle(plain, feed)[0]) < 0.03
    assert tolva.Model(path)(**feed).tobytes() == tolva.Model(quantised)(**feed).tobytes()
