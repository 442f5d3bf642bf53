"""The table of rules, and what they share."""

import numpy as np

from tests.random_graphs.bounds import Bounds

RULES = {}


def rule(*ops):
    def register(function):
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def integers(value):
    """An input or an attribute, since opsets differ in which it is, as an array."""
    return np.asarray(value.low.clip(-(2**62), 2**62) if isinstance(value, Bounds) else value, np.int64)


def along(axis, vector, x):
    """The vector, shaped to broadcast along an axis of the tensor."""
    return vector.reshape([-1 if each == axis % x.rank else 1 for each in range(x.rank)])
