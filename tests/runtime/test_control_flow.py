"""If, Loop, Scan and SequenceMap."""

import numpy as np
import onnx
import pytest

import tolva
from tests.support import assert_close, check_model, parse_model, random, run_oracle

X = random(3, 40)
TRUE = np.array(True)
ONE = {"one": np.int64([1])}


def branch(condition, then, otherwise, result="y"):
    return f"""{result} = If({condition}) <
        then_branch = a () => (t) {{ {then} }}, else_branch = b () => (e) {{ {otherwise} }} >"""


@pytest.mark.parametrize("condition", [True, False])
def test_a_branch_uses_outer_tensors_and_weights(condition):
    text = (
        "r = Relu(x) " + branch("c", "t = MatMul(r, w)", "p = MatMul(x, w) e = Neg(p)", "z") + " y = Tanh(z)"
    )
    feed = {"x": X, "c": np.array(condition)}
    check_model(parse_model(text, feed, constants={"w": random(40, 200)}, shapes={"x": ["n", 40]}), feed)


def test_the_steps_after_an_if_are_planned_when_its_branches_agree():
    feed = {"x": X, "c": TRUE}
    model = check_model(
        parse_model(branch("c", "t = Relu(x)", "e = Neg(x)", "z") + " y = Softmax(z)", feed), feed
    )
    assert model.outputs["y"].shape == X.shape
    assert model.plan.steps[-1].flops > 0


SQUEEZE_IF_ONE = f"""s = Shape<start=1>(x) c = Equal(s, one)
    {branch("c", "t = Squeeze(x, one)", "e = Identity(x)", "z")} y = Exp(z)"""


@pytest.mark.parametrize("columns", [1, 5])
def test_an_if_that_shapes_decide_is_inlined(columns):
    feed = {"x": random(3, columns)}
    model = check_model(parse_model(SQUEEZE_IF_ONE, feed, constants=ONE), feed, oracle="onnx")
    assert "If" not in [step.type for step in model.plan]


def test_an_if_on_a_free_size_follows_it_from_run_to_run():
    model = tolva.Model(parse_model(SQUEEZE_IF_ONE, {"x": X}, constants=ONE, shapes={"x": [3, "n"]}))
    for columns, shape in [(1, (3,)), (4, (3, 4)), (1, (3,))]:
        assert_close(model(random(3, columns)), np.exp(random(3, columns)).reshape(shape))
        assert model.plan.steps[-1].flops > 0


@pytest.mark.parametrize("optimize", [True, False])
def test_a_branch_that_cannot_work_fails_only_when_taken(optimize):
    text = branch("c", "t = Squeeze(x, one)", "e = Neg(x)")
    model = tolva.Model(parse_model(text, {"x": X, "c": TRUE}, constants=ONE), optimize=optimize)
    assert_close(model(X, False), -X)
    with pytest.raises(tolva.ShapeError, match=r"If.*then_branch.*Squeeze"):
        model(X, True)


def test_branches_must_agree_on_types():
    with pytest.raises(tolva.ModelError, match=r"float32.*then_branch.*int64.*else_branch"):
        tolva.Model(parse_model(branch("c", "t = Neg(x)", "e = Shape(x)"), {"x": X, "c": TRUE}))


def test_strings_outlive_the_branch_that_made_them():
    text = branch("c", "t = StringConcat(s, s)", "e = Identity(s)", "z")
    words = np.array(["ab", "c" * 300], object)
    feed = {"s": words, "c": TRUE}
    source = parse_model(f"{text} u = Concat<axis=0>(z, z) y = StringConcat(u, u)", feed)
    check_model(source, feed, expected=[np.tile(words * 4, 2)])


def loop(inputs, outputs, body, carried="v", results="next"):
    return f"""{outputs} = Loop({inputs}) <
        body = b (int64 i, bool go, {carried}) => (on, {results}) {{ {body} }} >"""


RECURRENCE = loop(
    "n, c, x",
    "y, all",
    "on = Identity(go) p = MatMul(v, w) next = Tanh(p) row = ReduceMax(p)",
    results="next, row",
)


@pytest.mark.parametrize("trips", [1, 2, 7, 300])
def test_a_loop_carries_and_stacks(trips):
    feed = {"x": X, "n": np.array(trips), "c": TRUE}
    check_model(parse_model(RECURRENCE, feed, ("y", "all"), {"w": random(40, 40) / 7}), feed, tolerance=1e-4)


@pytest.mark.parametrize(("trips", "condition"), [(0, True), (-3, True), (4, False)])
def test_a_loop_without_passes_gives_its_inputs_and_empty_stacks(trips, condition):
    feed = {"x": X, "n": np.int64(trips), "c": np.array(condition)}
    source = parse_model(RECURRENCE, feed, ("y", "all"), {"w": random(40, 40)}, shapes={"x": ["rows", 40]})
    check_model(source, feed, expected=[X, np.zeros((0, 1, 1), np.float32)])


def test_a_stack_grows_past_its_first_size():
    text = loop(
        '"", c, x', "y, all", "on = Less(i, last) next = Add(v, x) row = Identity(v)", results="next, row"
    )
    feed = {"x": np.ones(3000, np.float32), "c": TRUE, "last": np.int64(99)}
    rows = np.arange(1, 101, dtype=np.float32)[:, None] * feed["x"]
    check_model(parse_model(text, feed, ("y", "all")), feed, expected=[101 * feed["x"], rows])


def test_a_carried_value_may_change_its_shape():
    text = loop('n, "", x', "z", "on = Identity(go) next = Concat<axis=0>(v, x)") + " y = Shape(z)"
    feed = {"x": X, "n": np.int64(5)}
    model = check_model(
        parse_model(text, feed, ("y", "z")), feed, expected=[np.int64([18, 40]), np.tile(X, (6, 1))]
    )
    assert model.outputs["z"].shape == (-1, 40)


def test_carried_values_may_trade_places():
    text = loop('n, "", x, u', "y, z", "on = Identity(go) p = Identity(b) q = Neg(a)", "a, b", "p, q")
    feed = {"x": X, "u": random(2), "n": np.int64(3)}
    check_model(parse_model(text, feed, ("y", "z")), feed, expected=[-feed["u"], X])


def test_a_bodys_input_hides_an_outer_tensor_of_its_name():
    text = "v = Neg(x) " + loop('n, "", x', "z", "on = Identity(go) next = Add(v, v)") + " y = Add(z, v)"
    feed = {"x": X, "n": np.int64(3)}
    check_model(parse_model(text, feed), feed, expected=[7 * X])


def test_loops_and_branches_nest_and_capture_across_levels():
    inner = """t = Loop(i, go, v) < body = c (int64 j, bool more, u) => (still, sum) {
        still = Identity(more) sum = Add(u, x) } >"""
    body = "on = Identity(go) r = Mod(i, two) odd = Cast<to=9>(r) " + branch(
        "odd", inner, "e = Mul(v, half)", "next"
    )
    feed = {"x": X, "n": np.int64(6)}
    expected = X
    for number in range(6):
        expected = expected + number * X if number % 2 else expected / 2
    constants = {"two": np.int64(2), "half": np.float32(0.5)}
    check_model(
        parse_model(loop('n, "", x', "y", body), feed, constants=constants), feed, expected=[expected]
    )


def test_the_work_of_compiling_nested_loops_does_not_explode():
    body = "next = Concat<axis=0>(v, x)"
    for _ in range(20):
        body = loop('n, "", v', "next", f"on = Identity(go) {body}")
    feed = {"x": random(1), "n": np.int64(1)}
    model = parse_model(f"v = Identity(x) {body} y = Identity(next)", feed)
    assert tolva.Model(model).run(feed)[0].shape == (2,)


def test_a_loop_of_fixed_shapes_takes_no_more_memory_for_more_passes():
    pool = tolva.Allocator()
    feed = {"x": random(64, 64), "n": np.int64(3)}
    source = parse_model(loop('n, "", x', "y", "on = Identity(go) p = MatMul(v, x) next = Softmax(p)"), feed)
    model = tolva.Model(source, tolva.Context(allocator=pool))
    model.run(feed)
    peak, reserved = pool.peak, pool.reserved
    model.run(feed | {"n": 500})
    assert (pool.peak, pool.reserved, pool.in_use) == (peak, reserved, 0)


def test_an_endless_loop_obeys_the_timeout():
    model = tolva.Model(parse_model(loop('"", "", x', "y", "on = Identity(go) next = Neg(v)"), {"x": X}))
    with pytest.raises(tolva.Stopped):
        model.run([X], timeout=0.02)


def test_an_error_in_a_body_names_the_pass_and_frees_everything():
    pool = tolva.Allocator()
    feed = {"x": X, "n": np.int64(3)}
    text = loop(
        'n, "", x', "y, all", "on = Identity(go) next = Neg(v) row = Gather(x, i)", results="next, row"
    )
    model = tolva.Model(parse_model(text, feed, ("y", "all")), tolva.Context(allocator=pool))
    with pytest.raises(tolva.RunError, match=r"Loop.*pass 3.*Gather"):
        model(X, 4)
    assert pool.in_use == 0
    assert_close(model(X, 3)[1], X)


def test_a_scan_output_must_keep_its_shape():
    text = loop(
        'n, "", x',
        "y, all",
        "on = Identity(go) next = Concat<axis=0>(v, v) row = Neg(v)",
        results="next, row",
    )
    with pytest.raises(tolva.ShapeError, match=r"\(3, 40\).*pass 1.*\(6, 40\)"):
        tolva.Model(parse_model(text, {"x": X, "n": np.int64(2)}, ("y", "all")))(X, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (loop('n, "", x, x', "y, z", "on = Identity(go) next = Neg(v)"), "at least 3"),
        (loop('n, "", x', "y", "on = Identity(go) next = Neg(v)", carried="v, w"), "4 inputs"),
        (loop('n, "", x', "y", "on = Neg(v) next = Neg(v)"), "must be a bool"),
        (loop('n, "", x', "y", "on = Identity(go) next = Shape(v)"), "starts as float32"),
        (loop('n, "", x', "y, z", "on = Identity(go) next = Neg(v)"), "2 outputs"),
        ("y = Scan<num_scan_inputs=2, body = b (v) => (r) { r = Neg(v) }>(x)", "num_scan_inputs"),
    ],
)
def test_a_body_that_does_not_fit_its_node_is_refused(text, message):
    with pytest.raises(tolva.ModelError, match=message):
        tolva.Model(parse_model(text, {"x": X, "n": np.int64(2)}))


def scan(attributes, inputs="s, x, u"):
    return f"""y, all = Scan< num_scan_inputs=2, {attributes}
        body = b (state, a, b) => (next, row) {{
            p = Mul(a, b) next = Add(state, p) row = Sin(next) }} >({inputs})"""


@pytest.mark.parametrize("input_axis", [0, 1, -1])
@pytest.mark.parametrize(("output_axis", "backwards"), [(0, 0), (0, 1), (1, 1), (-1, 0)])
def test_a_scan_walks_any_axis_in_either_direction(input_axis, output_axis, backwards):
    x = random(7, 4, 33)
    feed = {"s": random(4, 33), "x": np.moveaxis(x, 0, input_axis).copy(), "u": random(7, 33)}
    states = feed["s"] + np.cumsum(x * feed["u"][::-1, None], axis=0)
    rows = np.moveaxis(np.sin(states)[:: -1 if backwards else 1], 0, output_axis)
    attributes = f"""scan_input_axes=[{input_axis}, 0], scan_input_directions=[0, 1],
        scan_output_axes=[{output_axis}], scan_output_directions=[{backwards}],"""
    model = check_model(parse_model(scan(attributes), feed, ("y", "all")), feed, expected=[states[-1], rows])
    assert model.outputs["all"].shape == rows.shape


def test_a_scan_over_nothing_keeps_its_state():
    feed = {"s": random(4), "x": random(0, 4), "u": random(0, 4)}
    check_model(parse_model(scan(""), feed, ("y", "all")), feed, expected=[feed["s"], random(0, 4)])


def test_scanned_inputs_must_have_one_length():
    feed = {"s": random(4), "x": random(3, 4), "u": random(2, 4)}
    with pytest.raises(tolva.ShapeError, match="3 and 2"):
        tolva.Model(parse_model(scan(""), feed, ("y", "all"), shapes={"u": ["n", 4]})).run(feed)


def test_the_first_scan_has_a_batch_and_lengths():
    feed = {"n": np.int64([3, 1]), "s": random(2, 4), "x": random(2, 3, 4), "u": random(2, 3, 4, seed=1)}
    products = [feed["x"][item, :n] * feed["u"][item, :n][::-1] for item, n in enumerate(feed["n"])]
    states = [start + np.cumsum(each, axis=0) for start, each in zip(feed["s"], products, strict=True)]
    rows = np.stack([np.pad(np.sin(each), ((0, 3 - len(each)), (0, 0))) for each in states])
    source = parse_model(scan("directions=[0, 1],", "n, s, x, u"), feed, ("y", "all"), opset=8)
    check_model(source, feed, expected=[np.stack([each[-1] for each in states]), rows])


def test_a_loop_collects_a_sequence_and_a_map_goes_over_it():
    body = "on = Identity(go) k = Unsqueeze(i, zero) r = Slice(x, zero, k) next = SequenceInsert(v, r)"
    text = f"""empty = SequenceEmpty() {loop('n, "", empty', "rows", body)}
        scaled = SequenceMap< body = m (item, other) => (out) {{
            p = Mul(item, other) out = Add(p, f) }} >(rows, f)
        y = ConcatFromSequence<axis=0>(scaled)"""
    feed = {"x": X, "n": np.int64(4), "f": np.float32(3)}
    expected = np.concatenate([X[:end] for end in range(4)]) * 3 + 3
    check_model(parse_model(text, feed, constants={"zero": np.int64([0])}), feed, expected=[expected])


def test_bodies_survive_saving(tmp_path):
    feed = {"x": X, "n": np.array(3), "c": TRUE}
    source = parse_model(RECURRENCE, feed, ("y", "all"), {"w": random(40, 40) / 9})
    expected = run_oracle(source, feed)
    check_model(onnx.load_from_string(tolva.load(source).to_onnx()), feed, expected=expected)
    check_model(tolva.convert(source, tmp_path / "loop.tolva"), feed, expected=expected)
