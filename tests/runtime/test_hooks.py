import threading

import numpy as np
import pytest

import tolva
from tests.runtime.small_models import W1, logits_of, perceptron
from tests.support import assert_close, parse_model, random, run_oracle

X = random(3, 8)


def watch(model, feed):
    seen = {"before": [], "after": []}
    model.run(feed, **{moment: lambda *shown, log=log: log.append(shown) for moment, log in seen.items()})
    return seen["before"], seen["after"]


def test_hooks_see_read_only_copies_of_each_nodes_operands():
    before, after = watch(tolva.Model(perceptron(), optimize=False), [X])
    assert [step.nodes for *_, step in after] == [("MatMul_0",), ("Relu_1",), ("MatMul_2",), ("Softmax_3",)]
    (x, packed_weights), (product,), _ = after[0]
    for actual, expected in ((x, X), (packed_weights, W1), (product, X @ W1)):
        assert_close(actual, expected)
    assert_close(before[0][1][0], np.zeros((3, 16), np.float32))
    assert not any(
        array.flags.writeable for inputs, outputs, _ in before + after for array in inputs + outputs
    )


def test_after_sees_an_input_that_the_step_overwrote():
    _, after = watch(tolva.Model(perceptron(), optimize=False), [X])
    (fed,), (result,), _ = after[1]
    assert_close(fed, X @ W1)
    assert fed.min() < 0 == result.min()


def test_hooks_see_the_source_graphs_layout():
    feed, constants = {"x": random(1, 8, 5, 6)}, {"w": random(8, 8, 3, 3)}
    proto = parse_model("t = Conv(x, w)  y = Conv(t, w)", feed, ["y"], constants)
    _, after = watch(tolva.Model(proto, optimize=False), feed)
    (expected,) = run_oracle(parse_model("y = Conv(x, w)", feed, ["y"], constants), feed)
    assert_close(after[1][0][0], expected)
    assert after[1][0][0].flags.c_contiguous


def test_a_fused_step_shows_only_the_operands_that_it_has():
    feed, constants = {"x": random(1, 8, 5, 6)}, {"w": random(8, 8, 1, 1)}
    proto = parse_model("t = Conv(x, w)  y = Add(t, x)", feed, ["y"], constants)
    _, after = watch(tolva.Model(proto), feed)
    (fused,) = (inputs for inputs, _, step in after if len(step.nodes) == 2)
    assert [array.shape for array in fused] == [(1, 8, 5, 6), (8, 8, 1, 1), (1, 8, 5, 6)]


def test_an_output_that_data_sizes_is_none_before():
    x = np.float32([0, 2, 0, 3])
    before, after = watch(tolva.Model(parse_model("i = NonZero(x)  y = Neg(i)", {"x": x})), [x])
    assert before[0][1] == [None]
    assert_close(before[1][1][0], np.zeros((1, 2), np.int64))
    assert_close(after[1][1][0], np.int64([[-1, -3]]))


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("no", [False, np.False_])
def test_returning_false_stops_the_run_there(moment, no):
    model = tolva.Model(perceptron(), optimize=False)
    with pytest.raises(tolva.Stopped, match=f"{moment} step 'Relu_1'") as raised:
        model.run([X], **{moment: lambda inputs, outputs, step: no if step.type == "Relu" else None})
    assert raised.value.step == model.plan.steps[1]
    assert_close(model(X)[1], logits_of(X))


@pytest.mark.parametrize("verdict", [None, 0, "", [], np.zeros(2), True])
def test_nothing_else_stops_it(verdict):
    assert_close(tolva.Model(perceptron()).run([X], after=lambda *_: verdict)[1], logits_of(X))


@pytest.mark.parametrize("error", [KeyError("mine"), tolva.InputError("mine"), KeyboardInterrupt("mine")])
def test_a_hooks_exception_passes_through_unchanged(error):
    def fail(*_):
        raise error

    model = tolva.Model(perceptron())
    with pytest.raises(type(error)) as raised:
        model.run([X], after=fail)
    assert raised.value is error
    assert error.args == ("mine",)
    assert_close(model(X)[1], logits_of(X))


def test_a_hook_may_run_resize_and_close_its_own_model():
    model = tolva.Model(perceptron(), tolva.Context(threads=2), optimize=False)
    threads = []

    def meddle(inputs, outputs, step):
        threads.append(threading.current_thread())
        if step.index == 0:
            assert_close(model(-X)[1], logits_of(-X))
            model.resize({"x": (1, 8)})
            model.close()

    assert_close(model.run([X], after=meddle)[1], logits_of(X))
    assert threads == [threading.current_thread()] * 4
