"""Files that earlier releases wrote give the results that they gave then."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import tolva
from tests.support import assert_close, parse_model, random, run_oracle

SAVED = Path(__file__).with_name("version1")
LAYER_FEED = {"x": random(1, 32, 28, 28), "s": random(3, 1, 256)}


@pytest.mark.parametrize(
    ("name", "tolerance"), [("packed", 1e-5), ("float16", 1e-3), ("int8", 1e-2), ("int4", 0.15)]
)
def test_files_of_version_1_still_open(name, tolerance):
    """They hold `saved_model()`, converted with the weights that their names say."""
    x = np.linspace(-1, 1, 2 * 64, dtype=np.float32).reshape(2, 64)
    expected = run_oracle(saved_model(), {"x": x})[0]
    assert_close(tolva.Model(SAVED / f"{name}.tolva")(x), expected, tolerance)


def saved_model():
    text = """y = Loop(twice, "", x) < body = b (int64 i, bool go, v) => (on, next) {
        on = Identity(go) p = MatMul(v, w) next = Softsign(p) } >"""
    w = np.sin(np.arange(64 * 64) ** 1.5).reshape(64, 64).astype(np.float32) / 8
    return parse_model(text, {"x": w}, constants={"w": w, "twice": np.int64(2)}, shapes={"x": ["n", 64]})


def wave(*shape):
    """Float16 holds them exactly, so any further rounding shows."""
    steps = np.arange(np.prod(shape)) ** 2 % 1021 - 510.5
    return (steps / (2000 + abs(steps))).reshape(shape).astype(np.float16).astype(np.float32)


def saved_layers(w=None):
    text = "y = Conv<pads=[1, 1, 1, 1]>(x, w)  wide = Cast<to=1>(h)  z = RNN<hidden_size=16>(s, wide, r)"
    w = wave(32, 32, 3, 3) if w is None else w
    constants = {"w": w, "h": wave(1, 16, 256).astype(np.float16), "r": wave(1, 16, 16)}
    return parse_model(text, LAYER_FEED, "yz", constants)


@pytest.mark.parametrize("optimize", [True, False])
def test_layers_keep_the_float16_that_int8_meant_for_them(optimize, tmp_path):
    """The file holds `saved_layers()`, converted with `weights="int8"`."""
    path = SAVED / "layers_int8.tolva"
    model = tolva.Model(path, optimize=optimize)
    again = tolva.Model(tolva.convert(path, tmp_path / "a.tolva"), optimize=optimize)
    expected = run_oracle(saved_layers(), LAYER_FEED)
    for copy in (model, again, pickle.loads(pickle.dumps(model))):
        for actual, exact in zip(copy.run(LAYER_FEED), expected, strict=True):
            assert_close(actual, exact, 1e-5)


def test_a_filter_in_integers_is_not_rounded_to_float16(tmp_path):
    """The first writer stored filters so. No checksum covers the version."""
    content = Path(tolva.convert(saved_layers(), tmp_path / "a.tolva", weights="int8")).read_bytes()
    model = tolva.Model(content[:8] + b"\1" + content[9:], winograd=False)
    stored = model.run({}, ["w"])[0]
    assert (stored != stored.astype(np.float16)).any()
    assert_close(model.run(LAYER_FEED)[0], run_oracle(saved_layers(stored), LAYER_FEED)[0], 1e-5)
