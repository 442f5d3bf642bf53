"""Building graphs: constructors, setters, Python's operators, and the errors of each."""

import inspect
import pickle
import pydoc

import numpy as np
import onnx
import pytest

import tolva
from tests.support import assert_close, random, run_oracle
from tolva import ops


def run(inputs, outputs, *feed):
    """The results, after checking that the exported graph is valid ONNX that ONNX Runtime agrees on."""
    graph = tolva.Graph("test", inputs, outputs)
    results = tolva.Model(graph).run(list(feed))
    exported = onnx.load_from_string(graph.to_onnx())
    onnx.checker.check_model(exported, full_check=True)
    expected = run_oracle(exported, dict(zip(graph.inputs.keys(), feed, strict=True)))
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted)
    return results


def test_constructors_and_setters_build_one_graph():
    x = ops.Data("x", shape=["batch", 3, 8, 8], dtype="float32", format="NCHW", index=0)
    conv = ops.Conv(x, random(4, 3, 3, 3), random(4), name="conv1", pads=[1, 1, 1, 1])
    top = ops.TopK(conv[:, 0] * 2 + 1, [3], name="top")
    soft = ops.Softmax(name="soft").set_input_input(top, "Values").set_attr_axis(-1)
    total = ops.Sum(name="sum").create_dynamic_input_data_0(2)
    total.set_dynamic_input_data_0(0, soft).set_dynamic_input_data_0(1, top, 0)
    total.add_control_input(conv)
    assert conv.shape == ("batch", 4, 8, 8)
    assert (top.outputs["Indices"].dtype, top.outputs[1].name) == (np.int64, "top:Indices")
    assert (conv.type, conv.domain, conv.inputs["X"].name, conv.outputs[0].name) == ("Conv", "", "x", "conv1")
    assert (conv.attrs, conv.attrs["group"]) == ({"pads": [1, 1, 1, 1]}, 1)
    assert run([x], [total], random(2, 3, 8, 8))["sum"].shape == (2, 8, 3)


def test_unnamed_nodes_are_named_by_position():
    x = ops.Data("x", [2])
    graph = tolva.Graph("g").set_outputs([ops.Relu(ops.Neg(ops.Abs(x, name="Relu_2")))]).set_inputs([x])
    assert graph.nodes.keys() == ["Relu_2", "Neg_1", "Relu_2#2"]


@pytest.mark.parametrize(
    "formula",
    [
        lambda a: 1 - a * 2 + a / 4 - 3 / (abs(a) + 1),
        lambda a: (-a) ** 2 + 2**a + a // 0.5,
        lambda a: np.ones((2, 3), np.float32) @ a @ np.ones((4, 2), np.float32),
        lambda a: ((a > 0) & (a <= 1)) | ~(a >= -1) ^ (a < 0.5),
        lambda a: (a * 9).astype("int32") // -2 + (a * 9).astype(np.int32) % 4,
        lambda a: ((a * 2).astype("int32") == 0) ^ (abs(a) != a) ^ (np.float32(1) == a // 1),
        lambda a: a.astype("float16") * np.float16(2),
    ],
)
def test_python_operators_compute_what_numpy_does(formula):
    x, array = ops.Data("x", [3, 4]), random(3, 4)
    assert_close(run([x], [formula(x)], array)[0], formula(array))


KEYS = np.s_[
    1, -1, :, 1:, ::-1, -9::-1, 3:0:-2, None, ..., [2, 0], (1, 2, 3), (..., 1), (0, ..., -2), (..., 0, 1),
]  # fmt: skip
KEYS += (np.s_[:, 1, ::2], np.s_[None, 0, ..., None, 1:3], np.s_[1:, [[0], [2]]], np.s_[0, None, :, 1, None])


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_brackets_slice_as_numpy_does(key):
    x, array = ops.Data("x", [3, 4, 5]), random(3, 4, 5)
    assert x[key].shape == array[key].shape
    assert_close(run([x], [x[key]], array)[0], array[key])


def test_equality_is_a_tensor_to_operators_and_identity_to_python():
    a, b = ops.Data("a", [2]), ops.Data("b", [2])
    feed = np.array([[1, 2], [1, 3]], np.float32)
    assert run([a, b], [ops.Where(a == b, a, 0)], *feed)[0].tolist() == [1, 0]
    assert ([a, b].index(b), a in [b, 0], bool(a != b), len({a, b, a})) == (1, False, True, 2)


def test_a_graphs_arguments_are_explained():
    x = ops.Data("x", [2])
    top = ops.TopK(x, 1, name="top")
    with pytest.raises(TypeError, match="name comes first"):
        tolva.Graph([x], [top])
    with pytest.raises(tolva.ModelError, match="'top' is a node and not a tensor; it makes 'top:Values'"):
        tolva.Graph("g", [x], [top]).extract(["x"], ["top"])


def test_a_slice_may_end_at_a_tensor():
    x, count = ops.Data("x", ["n"]), ops.Data("count", [], "int64")
    assert run([x, count], [x[1:count]], np.arange(5, dtype=np.float32), np.array(3))[0].tolist() == [1, 2]


def test_a_number_takes_the_dtype_of_an_input_that_is_set_later():
    add = ops.Add().set_input_A(1).set_input_B(ops.Data("x", [2], "float16"))
    assert (add.dtype, ops.Where(add > 0, 1, 0.5).dtype) == (np.float16, np.float32)


@pytest.mark.parametrize("ask_first", [False, True])
def test_a_number_follows_a_dtype_that_is_settled_later(ask_first):
    x, soft = ops.Data("x", [2]), ops.Softmax()
    y = soft * 2 + 1
    soft.set_input_input(x)
    assert not ask_first or y.dtype == np.float32
    graph = tolva.Graph("g", [x], [y])
    x.update_output_desc_y(dtype="float64")
    assert_close(tolva.Model(graph)([0, 0]), np.float64([2, 2]))


def test_dynamic_outputs_are_counted_or_created():
    x = ops.Data("x", [6])
    assert [part.shape for part in ops.Split(x, [1, 2, 3])] == [(1,), (2,), (3,)]
    halves = ops.Split(x, name="s").create_dynamic_output_outputs(2)
    assert run([x], [halves], random(6)).keys() == ["s:outputs0", "s:outputs1"]


def test_an_optional_output_is_computed_only_if_used():
    x = ops.Data("x", [1, 1, 4])
    pool = ops.MaxPool(x, kernel_shape=[2], name="pool")
    for outputs, names in ([pool], ["pool"]), ([pool, (pool, "Indices")], ["pool", "pool:Indices"]):
        assert onnx.load_from_string(tolva.Graph("g", [x], outputs).to_onnx()).graph.node[0].output == names


def test_an_edit_reaches_the_shapes_after_it():
    x = ops.Data("x", [2, 3, 4])
    flat = ops.Flatten(x)
    last = ops.Relu(flat)
    assert last.shape == (2, 12)
    flat.set_attr_axis(2)
    x.update_output_desc_y(shape=["n", 3, 4])
    assert last.shape == ("3*n", 4)


def test_branches_and_loops_capture_outer_tensors():
    x, flag = ops.Data("x", [2]), ops.Data("flag", [], "bool")
    double = x * 2
    chosen = ops.If(
        flag,
        then_branch=tolva.Graph("then", outputs=[x + 1]),
        else_branch=tolva.Graph("else", outputs=[-double], captures=[double]),
    )
    step, going, total = ops.Data("i", [], "int64"), ops.Data("c", [], "bool"), ops.Data("t", [2])
    body = tolva.Graph("body", [step, going, total], [ops.Identity(going), total + double], captures=[double])
    looped = ops.Loop(3, None, chosen, body=body)
    array = np.float32([1, 2])
    assert run([x, flag], [looped], array, np.array(True))[0].tolist() == [8, 15]
    assert run([x, flag], [looped], array, np.array(False))[0].tolist() == [4, 8]


@pytest.mark.parametrize("parallel", [False, True])
def test_a_control_edge_orders_nodes_and_survives_saving(parallel, tmp_path):
    x = ops.Data("x", [6])
    unique = ops.Unique(x, name="unique")
    softplus = ops.Softplus(name="softplus").set_input_X(unique, "Y")
    sqrt = ops.Sqrt(ops.Cast(to="float32").set_input_input(unique, 1), name="sqrt")
    graph = tolva.Graph("g", [x], [softplus.add_control_input(sqrt)])
    tolva.convert(graph, tmp_path / "g.tolva")
    for source in (
        graph,
        graph.to_onnx(),
        tolva.load(tmp_path / "g.tolva"),
        pickle.loads(pickle.dumps(graph)),
    ):
        order = []
        tolva.Model(source, tolva.Context(parallel=parallel)).run(
            [random(6)], after=lambda _, __, step, seen=order: seen.extend(step.nodes)
        )
        assert order.index("sqrt") < order.index("softplus")


def cycle(x):
    first = ops.Add(name="a").set_input_A(x)
    second = ops.Relu(first, name="b")
    first.set_input_B(second)
    return tolva.Graph("g", [x], [second])


def control_cycle(x):
    first = ops.Neg(x, name="a")
    second = ops.Relu(first, name="b")
    first.add_control_input(second)
    return tolva.Graph("g", [x], [second])


def graph_of(x, output):
    return tolva.Graph("g", [x], [output])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: graph_of(x, ops.Relu(ops.Neg(x, name="n"), name="n")), "duplicate node name 'n'"),
        (lambda x: graph_of(x, ops.Relu(x, name="x")), "duplicate name 'x'"),
        (lambda x: graph_of(x, ops.Add(x, name="a")), "'a' .Add.: required input 'B' is missing"),
        (lambda x: graph_of(x, ops.Concat(x, x)), "required attribute 'axis' is missing"),
        (
            lambda x: graph_of(x, ops.Sum().create_dynamic_input_data_0(2).set_dynamic_input_data_0(0, x)),
            "item 1",
        ),
        (lambda x: graph_of(x, x + ops.Const(name="c")), "'c' .Const.: required attribute 'value'"),
        (lambda x: ops.Sum().set_dynamic_input_data_0(0, x), "create_dynamic_input_data_0"),
        (lambda x: ops.Softmax(x, axsi=1), "'axsi'; did you mean 'axis'"),
        (lambda x: ops.Softmax().set_attr_axsi(1), "did you mean 'set_attr_axis'"),
        (lambda x: ops.Softmax().set_input_inptu(x), "did you mean 'set_input_input'"),
        (lambda x: ops.Softmax(x, axis="last"), "'axis' must be an integer, not 'last'"),
        (lambda x: ops.Pad().set_attr_mode("mirror"), "'mirror', but must be one of: constant, reflect"),
        (lambda x: ops.Cast(x, to="float31"), "'float31' is not a dtype"),
        (lambda x: ops.Relu(x, x), "2 inputs, but takes at most 1"),
        (lambda x: ops.Not().set_input_X(x), "'x' of dtype float32, but takes bool"),
        (lambda x: x + np.ones(3), "float32 and .* float64"),
        (
            lambda x: ops.Relu(ops.TopK(x, [1], name="t")),
            "'t' .TopK. has several outputs, 'Values', 'Indices'",
        ),
        (lambda x: ops.Relu().set_input_X(ops.TopK(x, [1]), "Value"), "did you mean 'Values'"),
        (lambda x: ops.Softmax("soft"), "write name='soft'"),
        (lambda x: tolva.Graph("g", [x], {"x": -x}), "name of another input"),
        (cycle, "cycle: '.' -> '.' -> '.'"),
        (control_cycle, "cycle"),
        (lambda x: graph_of(x, x + ops.Data("y", [3])), "'y' .Data. is used, but left out of the inputs"),
        (lambda x: tolva.Model(tolva.Graph("g", [], [-x])), "'x' .Data. is used, but left out"),
        (lambda x: tolva.Graph("g", [ops.Data("y", index=1), x]), "has index 1, but is input 0"),
        (lambda x: tolva.Graph("g", [x, x]), "listed twice"),
        (lambda x: tolva.Graph("g", [-x]), "must be a Data node"),
        (lambda x: tolva.Model(tolva.Graph("g", [x])), "has no outputs"),
        (lambda x: ops.Relu(x).update_output_desc_Y(dtype="int32").shape, "declared with dtype int32"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(tolva.ModelError, match=message):
        mistake(ops.Data("x", [2, 3]))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + np.ones(4, np.float32), r"\(Add\): cannot broadcast .* 3 and 4"),
        (lambda x: x[2], "index 2 is out of range"),
        (lambda x: x[0, 0, 0], "too many"),
        (lambda x: x[[True, False]], "booleans cannot index"),
        (lambda x: x[::0], "cannot be zero"),
        (lambda x: ops.Relu(x).update_input_desc_X(shape=[2, 4]).shape, r"declared with shape \(2, 4\)"),
        (lambda x: ops.Data("y", [1], format="NWHC"), "unknown format 'NWHC'"),
    ],
)
def test_wrong_sizes_are_refused_at_once(mistake, message):
    with pytest.raises(tolva.ShapeError, match=message):
        mistake(ops.Data("x", [2, 3]))


def test_a_late_error_says_where_the_node_was_made():
    x = ops.Data("x", [2, 3])
    node, line = ops.Softmax().set_input_input(x).set_attr_axis(5), inspect.currentframe().f_lineno
    with pytest.raises(tolva.ShapeError) as caught:
        graph_of(x, node)
    assert caught.value.__notes__ == [f"The node was made at {__file__}, line {line}."]
    assert caught.value.node == node.name


def test_the_note_does_not_depend_on_the_nodes_name():
    x, name = ops.Data("x", [2, 3]), "a' (b)\n"
    node, line = ops.Softmax(name=name).set_input_input(x).set_attr_axis(5), inspect.currentframe().f_lineno
    with pytest.raises(tolva.ShapeError) as caught:
        graph_of(x, ops.Neg(node, name="a"))
    assert (caught.value.node, caught.value.__notes__[0].split()[-1]) == (name, f"{line}.")


def test_a_refused_setter_changes_nothing():
    x = ops.Data("x", [2], "int32")
    node = ops.Mul(x, 2)
    with pytest.raises(tolva.InputError, match=r"input 'B'.*0\.5"):
        node.set_input_B(0.5)
    assert run([x], [node], np.int32([1, 2]))[0].tolist() == [2, 4]


def test_help_describes_the_prototype():
    text = pydoc.render_doc(ops.Conv, renderer=pydoc.plaintext)
    for part in ("B (optional)", "group: int; default 1", "one of NOTSET", "set_attr_pads(self"):
        assert part in text
    assert list(inspect.signature(ops.Conv).parameters)[:4] == ["X", "W", "B", "name"]
    with pytest.raises(AttributeError, match="did you mean 'Softmax'"):
        ops.SoftMax()


def test_a_constant_takes_its_name_and_its_value_in_either_order():
    for node in (ops.Const([2], "w"), ops.Const("w", [2]), ops.Const("w", value=[2])):
        assert (node.name, node.value.tolist()) == ("w", [2])
    assert ops.Const("text", "w").value.item() == "text"
    with pytest.raises(tolva.ModelError, match="twice"):
        ops.Const([2], value=[2])


def test_a_plus_sign_changes_nothing():
    x = ops.Data("x", [2])
    assert tolva.Model(tolva.Graph("g", [x], [+x]))([1, -2]).tolist() == [1, -2]
