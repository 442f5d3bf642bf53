"""Made-up integers are varied, and valid for what the graph does with them."""

import numpy as np
import pytest

import tolva
from tests.support import random
from tolva import ops
from tolva._tools.samples import random_feed

TOKENS = ["batch", "sequence"]


def made_for(inputs, outputs, **options):
    """The feed, once it has been seen to run."""
    model = tolva.Model(tolva.Graph("g", inputs, outputs))
    feed = random_feed(model, **options)
    model.run(feed)
    return feed


def test_each_input_of_a_text_model_suits_its_role():
    names = ["input_ids", "attention_mask", "token_type_ids", "position_ids", "input.4"]
    ids, mask, types, positions, unnamed = inputs = [ops.Data(name, TOKENS, "int64") for name in names]
    lengths = ops.Data("input_lengths", ["batch"], "int64")
    sums = sum(ops.Gather(random(size, 4), each) for size, each in ((900, ids), (2, types), (512, positions)))
    outputs = [sums, (mask * unnamed).astype("float32"), lengths + 0]
    feed = made_for([*inputs, lengths], outputs, sizes={"batch": 2})
    assert len(np.unique(feed["input_ids"] // 100)) == 9
    assert (feed["attention_mask"] == 1).all()
    assert (feed["input.4"] == 1).all()
    assert (np.diff(feed["token_type_ids"]).sum(axis=1) == 1).all()
    assert (feed["position_ids"] == np.arange(64)).all()
    assert feed["input_lengths"].tolist() == [64, 64]


LOOKUPS = {
    "reshaped": (lambda ids: ops.Gather(random(20, 2), ops.Reshape(ids.astype("int64"), [-1])), range(20)),
    "other axis": (lambda ids: ops.Gather(random(2, 20), ids, axis=1), range(20)),
    "two tables": (lambda ids: ops.Gather(random(20), ids) + ops.Gather(random(9), ids), range(9)),
    "shifted": (lambda ids: ops.Gather(random(20), ids + 2), range(18)),
    "from one": (lambda ids: ops.Gather(random(20), ids - 1), range(1, 21)),
    "one hot": (lambda ids: ops.OneHot(ids, np.array(7), np.float32([0, 1])), range(7)),
    "compared": (lambda ids: ops.Equal(ids[..., None], np.arange(7, dtype=np.int32)), range(7)),
    "multiplied": (lambda ids: ops.Gather(random(20), ids * 9), [1]),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_indices_cover_what_their_tables_take(name):
    look_up, wanted = LOOKUPS[name]
    ids = ops.Data("x", [4, 100], "int32")
    assert np.unique(made_for([ids], [look_up(ids)])["x"]).tolist() == list(wanted)


def test_a_table_is_found_inside_a_branch():
    ids, flag = ops.Data("x", [300], "int64"), ops.Data("flag", [], "bool")
    sizes = {"then_branch": 30, "else_branch": 11}
    branches = {name: tolva.Graph(name, [], [ops.Gather(random(size), ids)]) for name, size in sizes.items()}
    assert set(made_for([ids, flag], [ops.If(flag, **branches)])["x"]) == set(range(11))


def test_settings_stay_sensible_and_pixels_vary():
    x, steps = ops.Data("x", [5, 2, 4]), ops.Data("steps", [2], "int32")
    rate, repeats = ops.Data("sr", [], "int64"), ops.Data("repeats", [3], "int64")
    image = ops.Data("image", [1, 8, 8, 3], "uint8")
    recurrent = ops.RNN(x, random(1, 3, 4), random(1, 3, 3), None, steps)
    outputs = [recurrent.outputs[0], rate + 0, ops.Tile(x, repeats), image.astype("float32")]
    feed = made_for([x, steps, rate, repeats, image], outputs)
    assert (feed["steps"].tolist(), feed["sr"], feed["repeats"].tolist()) == ([5, 5], 16000, [1, 1, 1])
    assert len(np.unique(feed["image"])) > 100


def test_made_up_inputs_take_the_sizes_of_given_ones():
    ids, mask = ops.Data("ids", TOKENS, "int64"), ops.Data("mask", TOKENS, "int64")
    assert made_for([ids, mask], [ids * mask], given={"ids": np.ones((3, 5), np.int64)})["mask"].shape == (
        3,
        5,
    )
