"""Symbols flow through whole graphs, and what is inferred never contradicts a run."""

import random as randomness

import numpy as np
import pytest

import tolva
from tests.support import random
from tolva import ops


def test_sizes_flow_through_shape_chains():
    past, new = ops.Data("past", ["batch", 4, "past", 8]), ops.Data("new", ["batch", "sequence", 32])
    sizes = ops.Shape(new)
    heads = ops.Reshape(new, ops.Concat(sizes[:1], ops.Unsqueeze(sizes[1], [0]), [-1], [8], axis=0))
    present = ops.Concat(past, ops.Transpose(heads, perm=[0, 2, 1, 3]), axis=2)
    assert present.shape == ("batch", 4, "past + sequence", 8)
    assert ops.Range(0, ops.Shape(present)[2], 1).shape == ("past + sequence",)


def test_a_size_that_data_decides_is_unknown():
    assert ops.NonZero(ops.Data("x", ["n", 3])).shape == (2, -1)


MOVES = [
    lambda x, pick: ops.Transpose(x, perm=pick.sample(range(3), 3)),
    lambda x, pick: ops.Concat(x, x, axis=pick.randrange(-3, 3)),
    lambda x, pick: x[:, pick.randint(-4, 4) :: pick.choice([1, 2, 3, -1, -2])],
    lambda x, pick: x[..., : pick.randint(-4, 4)],
    lambda x, pick: ops.Pad(x, [pick.randrange(3) for _ in range(6)]),
    lambda x, pick: ops.Tile(x, [pick.randint(1, 2) for _ in range(3)]),
    lambda x, pick: ops.ReduceSum(x, [pick.randrange(3)]) + x,
    lambda x, pick: x @ ops.Transpose(x, perm=[0, 2, 1]),
    lambda x, pick: ops.Flatten(x, axis=pick.randrange(4))[None],
    lambda x, pick: ops.Reshape(x, ops.Shape(x)[::-1], allowzero=1),
    lambda x, pick: ops.ConstantOfShape(ops.Shape(x) * 3 / 2 + [0, 1, 0]),
    lambda x, pick: ops.MaxPool(
        ops.Pad(x, [0, 0, 2, 0, 0, 1]), kernel_shape=[3], strides=[pick.randint(1, 3)]
    ),
]


@pytest.mark.parametrize("seed", range(60))
def test_an_inferred_shape_never_contradicts_a_run(seed):
    pick = randomness.Random(seed)
    tensors = [ops.Data("x", ["a", "b", "c"])]
    for _ in range(4):
        tensors.append(pick.choice(MOVES)(tensors[-1], pick))
    graph = tolva.Graph("g", tensors[:1], tensors[1:])
    inferred, model = graph.infer_shapes(), tolva.Model(graph)
    for _ in range(4):
        sizes = {symbol: pick.randrange(6) for symbol in "abc"}
        names = sizes | {"broadcast": lambda a, b: np.broadcast_shapes(a, b)[0]}
        for name, array in model.run([random(*sizes.values())]).items():
            for size, real in zip(inferred[name].shape, array.shape, strict=True):
                assert size == -1 or eval(str(size), {}, names) == real, (name, size, sizes)
