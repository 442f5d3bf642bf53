"""The random operators: their distributions, and what a seed promises."""

import numpy as np
import pytest

import tolva
from tests.support import node_model, run_node

COUNT = 200_001
ERROR = 5 / np.sqrt(COUNT)  # Five standard errors of a mean, for a deviation of 1.


def test_normal_numbers_have_the_right_moments():
    (y,) = run_node("RandomNormal", [], shape=[COUNT], mean=3.0, scale=2.0, seed=1.0, dtype=11)
    z = (y - 3) / 2
    assert abs(z.mean()) < ERROR
    assert abs(z.std() - 1) < ERROR
    assert abs((z**4).mean() - 3) < 10 * ERROR
    assert abs((z[1:] * z[:-1]).mean()) < ERROR


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_uniform_numbers_stay_below_the_upper_end(dtype):
    (y,) = run_node("RandomUniformLike", [np.zeros(COUNT, dtype)], seed=2.0)
    assert y.dtype == dtype
    assert 0 <= y.min() < y.max() < 1
    assert np.abs(np.histogram(y, 4, (0, 1))[0] / COUNT - 0.25).max() < ERROR


def test_coins_and_classes_follow_their_probabilities():
    chances = np.float32([0, 0.2, 0.8])
    (coins,) = run_node("Bernoulli", [np.tile(chances, (COUNT, 1))], dtype=9, seed=3.0)
    (classes,) = run_node(
        "Multinomial", [np.float32([[-np.inf, 1000, 1000 + np.log(4)]])], sample_size=COUNT, seed=4.0
    )
    for shares in (coins.mean(0), np.bincount(classes[0]) / COUNT):
        assert shares[0] == 0
        assert np.abs(shares - chances).max() < ERROR


def test_a_seed_fixes_the_series_of_runs_on_any_threads():
    def two_runs(threads, **seed):
        source, _ = node_model("RandomNormal", [], shape=[COUNT], **seed)
        model = tolva.Model(source, tolva.Context(threads=threads))
        return [model.run({})[0].tobytes() for _ in range(2)]

    first, second = two_runs(1, seed=5.0)
    assert first != second
    assert two_runs(3, seed=5.0) == [first, second]
    assert two_runs(1) != two_runs(1)
