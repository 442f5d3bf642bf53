"""The error bounds that csrc/cpu/simd states, against NumPy's float64."""

import numpy as np
from onnx import helper

import tolva
from tests.support import make_model

# The step between subnormal numbers.
TINY = 2.0**-149


def softplus(x):
    return np.logaddexp(x, 0)


# The function, its relative bound and its absolute one.
BOUNDS = {
    "Exp": (np.exp, 3e-7, TINY),
    "Expm1": (np.expm1, 6e-7, 0),
    "Log": (np.log, 3e-7, 0),
    "Log1p": (np.log1p, 4e-7, 0),
    "Sin": (np.sin, 0, 2e-7),
    "Cos": (np.cos, 0, 2e-7),
    "Atan": (np.arctan, 3e-7, 0),
    "Asin": (np.arcsin, 4e-7, 0),
    "Acos": (np.arccos, 4e-7, 0),
    "Tanh": (np.tanh, 5e-7, 0),
    "Softplus": (softplus, 6e-7, TINY),
    "Mish": (lambda x: x * np.tanh(softplus(x)), 6e-7, TINY),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 4e-7, TINY),
    "Elu": (lambda x: np.where(x > 0, x, np.expm1(x)), 6e-7, 0),
}


def test_errors_stay_within_their_bounds():
    across_all_floats = np.arange(0, 2**32, 40_009, dtype=np.uint32).view(np.float32)
    near_zero = np.linspace(-12, 12, 100_001)
    vanishing = np.linspace(-112, -84, 20_001)
    turns = np.arange(-20_000, 20_000) * (np.pi / 2)
    with np.errstate(all="ignore"):
        x = np.concatenate(
            [across_all_floats, near_zero, vanishing, turns, [-0.0, -1, np.inf, -np.inf]]
        ).astype(np.float32)
        model = make_model([helper.make_node(op, ["x"], [op]) for op in BOUNDS], {"x": x}, BOUNDS, opset=29)
        for op, actual in tolva.Model(model).run([x]).items():
            function, relative, absolute = BOUNDS[op]
            exact = function(x.astype(np.float64))
            exact = np.where(np.isinf(exact.astype(np.float32)), exact * np.inf, exact)
            np.testing.assert_allclose(actual, exact, rtol=relative, atol=absolute, err_msg=op)
            if op in ("Expm1", "Log1p", "Sin", "Tanh"):
                assert np.signbit(actual[-4]), op


def test_softmax_keeps_its_subnormal_results():
    for shape in (1, 5), (40, 5), (1, 100), (1, 9000):
        logits = np.resize(np.float32([-87.2, -95, -103, -200]), shape)
        logits[:, -1] = 0
        for axis, x in enumerate([logits.T.copy(), logits]):
            model = make_model([helper.make_node("Softmax", ["x"], ["y"], axis=axis)], {"x": x}, ["y"])
            np.testing.assert_allclose(tolva.Model(model)(x), np.exp(np.float64(x)), rtol=4e-7, atol=TINY)
