"""Reading ONNX files: tensors, names, scopes, functions, and files that are no models."""

import gzip
import io
import pickle
import zipfile

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import TensorProto, helper, numpy_helper

import tolva
from tests.support import assert_close, check_model, make_model, parse_model, random

X = random(2, 3)
NUMBER_TYPES = [number for number in TensorProto.DataType.values() if number not in (0, TensorProto.STRING)]


def returning(tensor):
    model = make_model([], {}, [tensor.name if isinstance(tensor, TensorProto) else tensor.values.name])
    (model.graph.initializer if isinstance(tensor, TensorProto) else model.graph.sparse_initializer).append(
        tensor
    )
    return model


@pytest.mark.parametrize("shape", [(), (0, 2), (7,), (3, 7001)])
@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("number", NUMBER_TYPES, ids=TensorProto.DataType.Name)
def test_a_tensor_is_read_and_written_exactly(number, raw, shape, tmp_path):
    dtype = helper.tensor_dtype_to_np_dtype(number)
    signed = not dtype.name.startswith(("uint", "float8_e8"))
    array = np.asarray(np.random.default_rng(0).choice([-2, -1, 0, 1] if signed else [1, 2], shape)).astype(
        dtype
    )
    model = returning(
        numpy_helper.from_array(array, "w") if raw else helper.make_tensor("w", number, shape, array.ravel())
    )
    for source in (
        model,
        tolva.load(model).to_onnx(),
        *([tolva.convert(model, tmp_path / "w.tolva")] if raw and len(shape) == 2 else []),
    ):
        result = tolva.Model(source)()
        assert (result.dtype, result.shape, result.tobytes()) == (dtype, shape, array.tobytes())


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.uint32, np.int16, np.float64, ml_dtypes.bfloat16])
def test_extreme_values_survive_the_typed_fields(dtype):
    limits = np.iinfo(dtype) if np.dtype(dtype).kind in "iu" else ml_dtypes.finfo(dtype)
    array = np.array([limits.min, limits.max], dtype)
    tensor = helper.make_tensor("w", helper.np_dtype_to_tensor_dtype(array.dtype), [2], array)
    assert tolva.Model(returning(tensor))().tobytes() == array.tobytes()


def test_strings_keep_every_character():
    words = ["", "汉字", "a\0b"]
    tensor = TensorProto(
        name="w", data_type=TensorProto.STRING, dims=[3], string_data=[word.encode() for word in words]
    )
    assert tolva.Model(returning(tensor))().tolist() == words


def sparse(indices):
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    return returning(helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3]))


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_tensor_becomes_dense(indices):
    assert tolva.Model(sparse(indices))().tolist() == [[0, 5, 0], [0, 0, 7]]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (sparse([1, 6]), "index 6"),
        (returning(TensorProto(name="w", data_type=1, dims=[3], raw_data=b"1234")), "needs 12 bytes"),
        (returning(TensorProto(name="w", data_type=7, dims=[3], int64_data=[1])), "needs 3 stored values"),
        (returning(TensorProto(name="w", data_type=1, dims=[-1])), "negative"),
        (returning(TensorProto(name="w", data_type=99)), "number 99"),
        (parse_model("y = Relu(nowhere)", {"x": X}), "'nowhere' is not"),
        (parse_model("y = Relu(x) y = Neg(x)", {"x": X}), "defined twice"),
        (parse_model("a = Relu(y) y = Neg(a)", {"x": X}), "cycle"),
        (parse_model("y = Softmax<axes=1>(x)", {"x": X}), "did you mean 'axis'"),
        (parse_model("y = Concat(x, x)", {"x": X}), "'axis' is missing"),
        (parse_model("y = tolva.FusedMatMul(x, x)", {"x": X}), "engine's own"),
    ],
)
def test_an_invalid_model_says_what_is_wrong(model, message):
    with pytest.raises(tolva.ModelError, match=message):
        tolva.Model(model)


def test_all_unsupported_operators_come_in_one_report():
    text = """a = acme.Foo(x) b = acme.Foo(a)
        y = If(c) < then_branch = t () => (p) { p = Bar(b) }, else_branch = e () => (q) { q = Relu(b) } >"""
    with pytest.raises(
        tolva.UnsupportedError, match=r"acme::Foo \(opset 1, 2 nodes\), Bar \(opset 21, 1 node\).*register_op"
    ):
        tolva.Model(parse_model(text, {"x": X, "c": np.array(True)}))


def test_an_unused_domain_is_no_error_but_a_newer_opset_is():
    assert_close(tolva.Model(parse_model("y = Neg(x)", {"x": X}, opset={"": 21, "acme": 7}))(X), -X)
    with pytest.raises(tolva.UnsupportedError, match="opset 99"):
        tolva.Model(parse_model("y = Neg(x)", {"x": X}, opset=99))


def test_nodes_are_named_by_the_documented_rule():
    names = ["", "twin", "twin", "Neg_4", "", "twin"]
    nodes = [helper.make_node("Neg", [f"t{at}"], [f"t{at + 1}"], name) for at, name in enumerate(names)]
    model = tolva.Model(make_model(nodes, {"t0": X}, ["t6"]), optimize=False)
    assert [step.name for step in model.plan] == ["Neg_0", "twin", "twin#2", "Neg_4", "Neg_4#2", "twin#3"]


def test_nodes_may_come_in_any_order():
    check_model(
        parse_model("y = Add(b, a) b = Exp(a) a = Neg(x)", {"x": X}), {"x": X}, expected=[np.exp(-X) - X]
    )


FUNCTIONS = """
<ir_version: 10, opset_import: ["": 21, "f": 1]>
main (float[2, 3] x) => (y, z, same) { y = f.Twice<slope = 0.5>(x)  z, same = f.Leaky(x) }
<domain: "f", opset_import: ["": 21, "f": 1]>
Twice <slope> (a) => (b) {
    t, unused = f.Leaky<slope: float = @slope>(a)  b, more = f.Leaky<slope: float = @slope>(t) }
<domain: "f", opset_import: ["": 21]>
Leaky <slope: float = 0.25> (a, bound) => (b, a) {
    t = LeakyRelu<alpha: float = @slope>(a)  b = Clip(t, bound) }
"""


def test_functions_nest_and_take_attributes_defaults_and_absent_inputs():
    leaky = np.where(X < 0, X / 4, X)
    check_model(onnx.parser.parse_model(FUNCTIONS), {"x": X}, expected=[leaky, leaky, X])


def test_a_function_may_not_call_itself():
    with pytest.raises(tolva.ModelError, match="recursion"):
        tolva.Model(onnx.parser.parse_model(FUNCTIONS.replace("Clip(t, bound)", "f.Twice(t)")))


def test_an_initializer_that_is_an_input_is_its_default_from_ir_4_on():
    source = parse_model("y = Add(x, b)", {"x": X, "b": X}, constants={"b": 2 * X})
    model = tolva.Model(source)
    for feed, factor in [({}, 3), ({"b": -2 * X}, -1), ({}, 3)]:
        assert_close(model.run({"x": X} | feed)[0], factor * X)
    source.ir_version = 3
    with pytest.raises(tolva.InputError, match="no input 'b'"):
        tolva.Model(source).run({"x": X, "b": X})


def test_a_transposed_and_reversed_view_reads_as_its_copy():
    view = random(50, 37).T[::-1]
    model = tolva.Model(parse_model("y = MatMul(x, w)", {"x": view}, constants={"w": random(50, 20)}))
    assert model(view).tobytes() == model(view.copy()).tobytes()


@pytest.mark.parametrize("optimize", [True, False])
def test_an_input_that_is_also_an_output_is_copied(optimize):
    fed = X.copy()
    results = tolva.Model(parse_model("y = Identity(x)", {"x": X}, ("x", "y")), optimize=optimize)(fed)
    fed[:] = 0
    assert [result.tolist() for result in results] == [X.tolist()] * 2


def test_a_path_may_have_any_letters(tmp_path):
    path = tmp_path / "模型 一.onnx"
    onnx.save(parse_model("y = Neg(x)", {"x": X}), path)
    assert_close(tolva.Model(path)(X), -X)
    assert_close(tolva.Model(tolva.convert(str(path), tmp_path / "模型 二.tolva").path)(X), -X)


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("data.pkl", "")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html></html>", "HTML page"),
        (b'{"error": "not found"}', "JSON"),
        (zipped(), "torch.onnx.export"),
        (pickle.dumps({}, 4), "pickle"),
        (gzip.compress(b"model", mtime=0), "gzip"),
        (b'\x08\0\0\0\0\0\0\0{"a": 1}', "safetensors"),
        (b'\x80\x02\0\0\0\0\0\0{"a": 1}'.ljust(648), "safetensors"),  # Its length looks like a pickle.
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_something_else_is_recognised(content, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(tolva.ModelError, match=f"model.onnx.*{message}"):
        tolva.Model(tmp_path / "model.onnx")


def test_a_missing_file_and_a_folder_are_errors(tmp_path):
    with pytest.raises(FileNotFoundError):
        tolva.Model(tmp_path / "absent.onnx")
    with pytest.raises(tolva.ModelError, match="folder"):
        tolva.Model(tmp_path)


RICH = """p = Pad<mode="edge">(x, pads) s = Split<axis=0, num_outputs=2>(p)
    y, all = Loop(n, "", p) < body = b (int64 i, bool go, v) => (on, next, row) {
        on = Identity(go) next = MatMul(v, w) row = Gather<axis=1>(v, i) } >""".replace(
    "s = Split", "s, t = Split"
)


def rich_model():
    constants = {"pads": np.int64([0, 1, 2, 0]), "w": random(4, 4), "n": np.int64(2)}
    return parse_model(RICH, {"x": X}, ("y", "all", "s"), constants).SerializeToString()


def test_every_cut_of_a_file_is_an_error():
    content = rich_model()
    for length in range(len(content)):
        with pytest.raises(tolva.ModelError):
            tolva.Model(content[:length])


def test_damaged_bytes_give_a_result_or_an_error_and_never_a_crash():
    content = np.frombuffer(rich_model(), np.uint8)
    generator = np.random.default_rng(0)
    context = tolva.Context(threads=1, allocator=tolva.Allocator(limit=1 << 24))
    refused = 0
    for _ in range(3000):
        damaged = content.copy()
        damaged[generator.integers(len(content), size=2)] ^= np.uint8(1 << generator.integers(8))
        try:
            tolva.Model(damaged.tobytes(), context).run([X], timeout=0.05)
        except tolva.Error:
            refused += 1
    assert 1000 < refused < 3000
