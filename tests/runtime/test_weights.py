"""A model holds each weight once, can always give it back, and drops the forms that no plan uses."""

import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tolva
from tests.support import assert_close, make_model, node_model, parse_model, random


def codes(*shape, dtype=np.uint8, largest=255):
    return np.random.default_rng(shape).integers(0, largest, shape, endpoint=True).astype(dtype)


def check_kept(source, feed, *, copied=(), **options):
    """Every weight comes back bit for bit, and only those in `copied` take a second copy."""
    model = tolva.Model(source, **options)
    results = model.run(feed)
    weights = {weight.name: numpy_helper.to_array(weight) for weight in source.graph.initializer}
    assert model.plan.original_bytes == sum(weights[name].nbytes for name in copied)
    for again in (model, pickle.loads(pickle.dumps(model))):
        for name, array in again.run(feed, list(weights)).items():
            assert array.tobytes() == weights[name].tobytes(), name
        assert again.run(feed)[0].tobytes() == results[0].tobytes()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize(
    ("op", "x", "w", "attributes"),
    [
        ("MatMul", (3, 131), (131, 77), {}),
        ("MatMul", (2, 3, 130), (2, 130, 50), {}),
        ("MatMul", (3, 9001), (9001,), {}),
        ("Gemm", (3, 130), (77, 130), {"transB": 1}),
        ("Conv", (1, 131, 9, 9), (77, 131, 1, 1), {}),
        ("Conv", (1, 3, 30, 30), (70, 3, 7, 7), {"strides": [2, 2]}),
        ("Conv", (1, 512, 9, 9), (3, 512, 3, 3), {"strides": [2, 2]}),
        ("Conv", (1, 66, 9, 9), (38, 33, 3, 3), {"strides": [2, 2], "group": 2}),
        ("Conv", (1, 333, 9, 9), (333, 1, 5, 5), {"group": 333}),
        ("Conv", (1, 512, 9, 9), (512, 2, 3, 3), {"group": 256, "strides": [2, 2]}),
        ("Conv", (1, 20, 4, 5, 6), (21, 20, 3, 3, 3), {"strides": [2, 2, 2]}),
        ("ConvTranspose", (1, 70, 9), (70, 33, 4), {"strides": [4]}),
    ],
)
def test_a_packed_matrix_or_filter_is_the_only_copy(op, x, w, attributes, dtype):
    weights = random(*w, dtype=dtype)
    weights.flat[:4] = [-0.0, np.inf, ml_dtypes.finfo(dtype).max, ml_dtypes.finfo(dtype).smallest_subnormal]
    check_kept(*node_model(op, [random(*x, dtype=dtype), weights], constant=[1], opset=22, **attributes))


def test_so_are_a_recurrent_layers():
    inputs = [random(3, 1, 70), random(2, 3 * 40, 70), random(2, 3 * 40, 40)]
    check_kept(*node_model("GRU", inputs, constant=[1, 2], hidden_size=40, direction="bidirectional"))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("largest", [40, 255])
@pytest.mark.parametrize(
    ("op", "x", "w", "attributes"),
    [
        ("MatMulInteger", (3, 200), (200, 101), {}),
        ("MatMulInteger", (3, 201), (201, 101), {}),
        ("ConvInteger", (1, 66, 9, 9), (70, 33, 3, 3), {"group": 2}),
        ("ConvInteger", (1, 3, 20, 20), (120, 3, 7, 7), {}),
        ("ConvInteger", (1, 701, 9, 9), (701, 1, 5, 5), {"group": 701}),
    ],
)
def test_so_are_integer_weights(op, x, w, attributes, largest, dtype):
    inputs = [codes(*x), codes(*w, dtype=dtype, largest=largest)]
    check_kept(*node_model(op, inputs, constant=[1], **attributes))


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_so_are_the_codes_of_blocks(bits):
    inputs = [random(2, 500), codes(150, 16, 32 * bits // 8), random(150 * 16)]
    options = {"K": 500, "N": 150, "bits": bits, "block_size": 32, "domain": "com.microsoft", "opset": 1}
    check_kept(*node_model("MatMulNBits", inputs, constant=[1, 2], **options))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_so_are_the_codes_of_a_quantised_lstm(dtype):
    weights = [codes(2, depth, 4 * 80, dtype=dtype) for depth in (300, 80)]
    grid = [np.float32([1e-3, 2e-3]), dtype([3, 100])]
    options = {"hidden_size": 80, "direction": "bidirectional", "domain": "com.microsoft", "opset": 1}
    inputs = [random(3, 1, 300), *weights, *[None] * 5, *grid, *grid]
    check_kept(*node_model("DynamicQuantizeLSTM", inputs, constant=range(1, 12), **options))


def test_weights_come_back_through_transposes_casts_and_merged_projections():
    text = """
        wide = Cast<to=1>(a)  turned = Transpose(b)  flat = Reshape(c, matrix)
        p = MatMul(x, wide)  q = MatMul(x, turned)  r = MatMul(x, flat)
        p3 = Reshape(p, heads)  q3 = Reshape(q, heads)  r3 = Reshape(r, heads)  y = Sum(p3, q3, r3)
    """
    constants = {"a": random(130, 70, dtype=np.float16), "b": random(70, 130), "c": random(130, 2, 35)}
    constants |= {"matrix": np.int64([130, 70]), "heads": np.int64([3, 7, 10])}
    source = parse_model(text, {"x": random(3, 130)}, constants=constants)
    assert [step.type for step in tolva.Model(source).plan].count("FusedMatMul") == 1
    check_kept(source, {"x": random(3, 130)})


def test_what_no_form_gives_back_is_kept_as_it_was():
    text = """
        c = Conv(x, scaled)  n = BatchNormalization(c, scale, scale, scale, scale)
        y = ConvTranspose<strides=[2, 2]>(n, phases)
    """
    constants = {"scaled": random(70, 70, 1, 1), "scale": np.abs(random(70))}
    constants["phases"] = random(70, 20, 3, 3)
    feed = {"x": random(1, 70, 5, 5)}
    check_kept(parse_model(text, feed, constants=constants), feed, copied=["scaled", "phases"])


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_weights_that_run_in_16_bits_are_kept_in_16_bits(precision):
    text = """
        turned = Transpose(a)  p = MatMul(x, turned)  q = MatMul(p, shared)  r = Relu(q)
        wide = MatMul(r, shared)  scaled = MatMul(wide, b)  y = Mul(scaled, scale)
    """
    constants = {name: random(100, 100, seed=seed) / 10 for seed, name in enumerate(["a", "shared", "b"])}
    feed = {"x": random(2, 100)}
    source = parse_model(text, feed, constants=constants | {"scale": random(100)})
    source.graph.node[4].name = "wide"
    rules = {"*": precision, "wide": "float32"}
    model = tolva.Model(source, precision=rules)
    assert model.plan.original_bytes == constants["b"].nbytes
    rounded = constants["a"].astype(getattr(ml_dtypes, precision, precision)).astype(np.float32)
    for name, array in (constants | {"a": rounded}).items():
        assert_close(model.run(feed, [name])[0], array, 0)
    # A graph's own arrays stay as they are, so this one rounds only in its kernels.
    graph = tolva.load(source)
    for name, array in constants.items():
        graph.tensors[name].node.set_attr_value(array)
    for twin in (tolva.Model(graph, precision=rules), pickle.loads(pickle.dumps(model))):
        assert twin.run(feed)[0].tobytes() == model.run(feed)[0].tobytes()


def test_weights_in_bodies_attributes_and_sparse_tensors_need_no_file(tmp_path):
    x, taken, other, values = random(2, 100), random(100, 100), random(100, 100, seed=1), random(5000)

    def branch(weights):
        nodes = [
            helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(weights)),
            helper.make_node("MatMul", ["x", "w"], ["p"]),
        ]
        return helper.make_graph(nodes, "branch", [], [onnx.ValueInfoProto(name="p")])

    node = helper.make_node("If", ["which"], ["y"], then_branch=branch(taken), else_branch=branch(other))
    source = make_model(
        [node, helper.make_node("Neg", ["sparse"], ["z"])], {"x": x, "which": np.array(True)}, ["y", "z"]
    )
    parts = numpy_helper.from_array(values, "sparse"), numpy_helper.from_array(np.arange(5000) * 2)
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [10000]))
    onnx.save(source, tmp_path / "model.onnx")
    model = tolva.Model(tmp_path / "model.onnx")
    (tmp_path / "model.onnx").write_bytes(b"")
    copy = pickle.loads(pickle.dumps(model))
    assert_close(copy(x, True)[0], x @ taken)
    assert_close(copy(x, False)[0], x @ other)
    assert_close(copy(x, True)[1][::2], -values, 0)


def test_a_graph_outlives_the_models_that_packed_its_weights():
    source, feed = node_model("MatMul", [random(3, 131), random(131, 77)], constant=[1])
    graph = tolva.load(source)
    tolva.Model(graph).close()
    assert_close(graph.tensors["x1"].node.value, random(131, 77), 0)
    assert_close(tolva.Model(graph)(feed["x0"]), feed["x0"] @ random(131, 77))


SIDES = (2, 8, 14, 56)


@pytest.fixture(scope="module")
def convolutions():
    constants = {f"w{index}": random(256, 256, 3, 3, seed=index) / 48 for index in range(3)}
    text = " ".join(f"t{index + 1} = Conv<pads=[1, 1, 1, 1]>(t{index}, w{index})" for index in range(3))
    shapes = {"t0": [1, 256, "side", "side"]}
    return parse_model(text, {"t0": image(2)}, ["t3"], constants, shapes=shapes).SerializeToString()


def image(side):
    return random(1, 256, side, side)


def bytes_for(source, side):
    return tolva.Model(source, shapes={"t0": image(side).shape}).plan.weight_bytes


@pytest.mark.parametrize("resizes", [False, True])
def test_the_forms_for_sizes_that_have_passed_are_dropped(convolutions, resizes):
    alone = [bytes_for(convolutions, side) for side in SIDES]
    assert len(set(alone)) > 1
    model = tolva.Model(convolutions)
    for side, needed in zip(SIDES[::-1], alone[::-1], strict=True):
        if resizes:
            model.resize({"t0": image(side).shape})
        assert model(image(side)).tobytes() == tolva.Model(convolutions)(image(side)).tobytes()
        assert model.plan.weight_bytes == needed


def test_the_forms_for_sizes_that_keep_coming_back_stay(convolutions):
    model = tolva.Model(convolutions)
    sizes = []
    for side in (56, 2, 56, 2):
        model(image(side))
        sizes.append(model.plan.weight_bytes)
    assert sizes[1] < sizes[2] == sizes[3]


def test_the_forms_of_a_variant_go_with_it():
    feed = {"x": random(2, 100)}
    model = tolva.Model(parse_model("y = MatMul(x, w)", feed, constants={"w": random(100, 100)}))
    before = model.plan.weight_bytes
    model.run(feed, ["w"])
    assert model.plan.weight_bytes > before
    model.resize({"x": (2, 100)})
    assert model.plan.weight_bytes == before


def test_a_packed_file_with_free_sizes_has_all_forms_and_is_not_also_read_unpacked(convolutions, tmp_path):
    conversion = tolva.convert(convolutions, tmp_path / "model.tolva", packed=True)
    model = tolva.Model(conversion)
    (tmp_path / "model.tolva").unlink()
    assert model.plan.original_bytes == 0
    assert conversion.file_bytes > conversion.bytes_after + bytes_for(convolutions, 64)
    for side in SIDES:
        assert model(image(side)).tobytes() == tolva.Model(convolutions)(image(side)).tobytes()


def test_weights_may_be_a_numpy_type():
    source = parse_model("y = MatMul(x, w)", {"x": random(1, 256)}, constants={"w": random(256, 256)})
    assert tolva.Model(source, weights=np.float16).plan.weight_bytes == 2 * 256 * 256
