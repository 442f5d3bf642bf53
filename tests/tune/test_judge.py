"""The margin that a plan must leave for inputs that the tuner has not seen."""

import math

import numpy as np
import pytest

from tolva._tune.judge import Judge, Sample


class Echo:
    """A model whose error on a feed is the feed."""

    def run(self, feed):
        return [np.float64([1 + feed])]


def verdict(errors, held_back=3, max_error=1.0):
    samples = [Sample(error, [np.float64([1])]) for error in errors]
    return Judge(samples, max_error, held_back=samples[:held_back]).verdict(Echo())


@pytest.mark.parametrize(
    ("errors", "bound"),
    [
        ([0.0] * 4, 0),
        ([0.01], 0.013),
        ([0.01] * 9, 0.011),
        ([0.01, 0.02, 0.04], 0.12),
        ([0.01, 0.011, 0.0121], 0.011 * 1.1**3),
        ([1e-6, 1e-4, 1e-2], 1),
    ],
)
def test_the_margin_grows_as_samples_are_fewer_and_differ_more(errors, bound):
    found = verdict(errors, max_error=2)
    assert found.error == pytest.approx(max(errors)) and found.bound == pytest.approx(bound)
    assert found.fits and (bound == 0 or not verdict(errors, max_error=0.99 * bound).fits)


def test_worse_errors_on_the_held_back_samples_raise_it():
    errors = [0.012] * 3 + [0.01] * 5
    assert verdict(errors).bound > verdict(errors[::-1]).bound


def test_without_held_back_samples_there_is_none():
    assert verdict([0.01, 0.04], held_back=0).bound == pytest.approx(0.04)


def test_a_result_that_is_not_finite_never_fits():
    assert not verdict([0.01, math.nan], max_error=1e9).fits
