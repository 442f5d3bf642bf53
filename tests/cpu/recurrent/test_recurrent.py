import numpy as np
import pytest

import tolva
from tests.support import check_node, node_model, random, run_node, run_oracle

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
CELLS = [
    ("RNN", {}),
    ("GRU", {}),
    ("GRU", {"linear_before_reset": 1}),
    ("LSTM", {}),
    ("LSTM", {"input_forget": 1}),
]


def operands(op, batch, directions=1, steps=6, inputs=19, hidden=37):
    width = GATES[op] * hidden
    lengths = (steps - np.arange(batch, dtype=np.int32)) % (steps + 1)
    state = random(directions, batch, hidden)
    weights = [random(directions, width, inputs) / 4, random(directions, width, hidden) / 8]
    memory = [state[..., ::-1], random(directions, 3 * hidden)] if op == "LSTM" else []
    return [random(steps, batch, inputs), *weights, random(directions, 2 * width), lengths, state, *memory]


def options(op, hidden=37, **more):
    return {"outputs": 3 if op == "LSTM" else 2, "hidden_size": hidden, **more}


@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("batch", "constant"), [(1, (1, 2, 3)), (13, ())])
def test_sequences_of_different_lengths(op, attributes, direction, batch, constant):
    inputs = operands(op, batch, 2 if direction == "bidirectional" else 1)
    check_node(op, inputs, constant=constant, **options(op, direction=direction, **attributes))


@pytest.mark.parametrize("op", GATES)
def test_a_wide_layer_without_the_optional_inputs(op):
    x, w, r = operands(op, 1, hidden=400)[:3]
    check_node(op, [x, w, r / 4], constant=(1, 2), **options(op, hidden=400))


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_batch_may_come_first(op, dtype):
    inputs = operands(op, 5, 2)
    y, *states = run_oracle(*node_model(op, inputs, **options(op, direction="bidirectional")))
    moved = [x.swapaxes(0, 1) if index in (0, 5, 6) else x for index, x in enumerate(inputs)]
    moved = [x if x.dtype == np.int32 else x.astype(dtype) for x in moved]
    expected = [
        x.astype(dtype) for x in (y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states))
    ]
    check_node(op, moved, expected=expected, **options(op, direction="bidirectional", layout=1))


def test_other_activations_and_clipping():
    functions = ["HardSigmoid", "Softsign", "ScaledTanh", "Sigmoid", "Elu", "Affine"]
    parameters = {"activation_alpha": [0.3, 1.2, 0.5, 0.7], "activation_beta": [0.4, 0.6, 0.1], "clip": 1.5}
    attributes = options("LSTM", direction="bidirectional", activations=functions, **parameters)
    check_node("LSTM", operands("LSTM", 3, 2), **attributes)


def test_bad_operands_are_refused():
    inputs = operands("GRU", 2)
    with pytest.raises(tolva.RunError, match="sequence_lens has the value 7"):
        run_node("GRU", [*inputs[:4], np.int32([7, 1])], hidden_size=37)
    with pytest.raises(tolva.ShapeError, match="input 'W'"):
        run_node("GRU", inputs, hidden_size=36)
    with pytest.raises(tolva.ModelError, match="unknown function 'Sine'"):
        run_node("GRU", inputs, activations=["Sine", "Tanh"])


def test_a_closed_gru_keeps_a_small_state_exactly():
    state = random(1, 2, 20) * np.float32(1e-10)
    bias = np.repeat(np.float32([[100, 0, 1, 0, 0, 0]]), 20, axis=1)
    inputs = [random(3, 2, 4), random(1, 60, 4), random(1, 60, 20), bias, None, state]
    assert (run_node("GRU", inputs, hidden_size=20)[0] == state).all()
