"""A model keeps the last few compilations that `outputs=` and fed initializers have asked for."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tolva
from tests.support import parse_model

KEPT = 8
X = np.float32([1, 2])


@pytest.fixture
def model():
    """Tensor t<n> is n + 1 times the input."""
    text = "t0 = Identity(x)  " + "  ".join(f"t{n + 1} = Add(t{n}, x)" for n in range(2 * KEPT))
    return tolva.Model(parse_model(text, {"x": X}, [f"t{2 * KEPT}"]))


def check(model, n):
    np.testing.assert_array_equal(model.run([X], [f"t{n}"])[0], (n + 1) * X)


@pytest.fixture
def compiles(model, caplog):
    """Whether asking for that tensor compiles the model."""
    caplog.set_level(logging.INFO, "tolva")

    def ask(n):
        caplog.clear()
        check(model, n)
        return "compiled" in caplog.text

    return ask


def test_the_models_own_outputs_need_no_other_compilation(compiles):
    assert not compiles(2 * KEPT)


def test_the_compilation_that_was_used_longest_ago_goes(compiles):
    assert all(compiles(n) for n in range(KEPT))
    assert not any(compiles(n) for n in reversed(range(KEPT)))
    assert compiles(KEPT)
    assert not any(compiles(n) for n in range(KEPT - 1))
    assert compiles(KEPT - 1)


def test_threads_may_evict_what_others_are_running(model):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda turn: check(model, turn * 5 % (2 * KEPT)), range(400)))


def test_resizing_forgets_the_compilations_for_the_old_shapes(model):
    check(model, 1)
    model.resize({"x": (3,)})
    np.testing.assert_array_equal(model.run([np.float32([1, 2, 3])], ["t1"])[0], [2, 4, 6])
