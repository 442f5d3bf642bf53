"""The .tolva file and the converter."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import tolva
from tests.support import assert_close, check_model, make_model, parse_model, random, run_oracle

IMAGE = random(1, 3, 20, 24)
FEED = {"x": IMAGE}
HEADER = struct.Struct("<8s7Q")


def network(channels=32, **options):
    text = """a = Conv<pads=[1, 1, 1, 1]>(x, w1) b = BatchNormalization(a, gain, shift, shift, gain)
        r = Relu(b) c = Conv<pads=[1, 1, 1, 1]>(r, w2) same = Identity(c) pooled = GlobalAveragePool(same)
        n = Shape<end=1>(x) rest = Neg(one) shape = Concat<axis=0>(n, rest) flat = Reshape(pooled, shape)
        t = Transpose(w3) y = MatMul(flat, t) dead = Exp(y)"""
    constants = {
        "w1": random(channels, 3, 3, 3),
        "w2": random(channels, channels, 3, 3),
        "w3": random(8 * channels, channels),
        "gain": random(channels) ** 2 + 1,
        "shift": random(channels),
        "one": np.int64([1]),
    }
    return parse_model(text, FEED, constants=constants, **options)


def packed_bytes(path):
    *_, file_bytes, _, _, packed_offset = HEADER.unpack_from(Path(path).read_bytes())
    return file_bytes - packed_offset


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tolva"


@pytest.mark.parametrize("packed", [True, False])
def test_a_converted_model_gives_the_same_bits(packed, path):
    done = tolva.convert(network(), path, packed=packed)
    assert (done.nodes_before, done.nodes_after, done.file_bytes) == (13, 9, path.stat().st_size)
    assert (packed_bytes(path) > 0) == packed
    expected = tolva.Model(network())(IMAGE).tobytes()
    assert [tolva.Model(source)(IMAGE).tobytes() for source in (path, path.read_bytes())] == [expected] * 2


def test_content_and_not_the_name_tells_the_format(tmp_path):
    tolva.convert(network(), tmp_path / "model.tolva")
    (tmp_path / "model.tolva").rename(tmp_path / "model.onnx")
    check_model(tmp_path / "model.onnx", FEED, expected=run_oracle(network(), FEED))


def test_fixed_shapes_can_be_changed_again_and_metadata_stays(path):
    source = network(shapes={"x": ["n", 3, "h", "w"]})
    helper.set_model_props(source, {"labels": "cat,dog"})
    tolva.convert(source, path, shapes={"x": (1, 3, 20, 24)})
    model = tolva.Model(path)
    assert (model.inputs[0].shape, model.metadata) == ((1, 3, 20, 24), {"labels": "cat,dog"})
    model.resize({"x": (2, 3, "h", 9)})
    assert_close(model(random(2, 3, 7, 9)), run_oracle(source, {"x": random(2, 3, 7, 9)})[0])


@pytest.mark.parametrize("shapes", [None, {"x": ("n", 20, 24, 3)}, {"x": ("n", 3, 20, 24)}])
def test_images_can_be_fed_channels_last(shapes, path):
    tolva.convert(network(), path, input_format="NHWC", shapes=shapes)
    model = check_model(path, {"x": IMAGE.transpose(0, 2, 3, 1)}, expected=run_oracle(network(), FEED))
    assert (model.inputs[0].shape[1:], model.inputs[0].format) == ((20, 24, 3), "NHWC")


def test_other_outputs_drop_what_they_do_not_need(path):
    done = tolva.convert(network(), path, outputs=["r", "a"])
    assert (done.nodes_after, tolva.Model(path).outputs.keys()) == (3, ["r", "a"])
    assert done.bytes_after < done.bytes_before / 10
    check_model(path, FEED, expected=list(tolva.Model(network(), optimize=False).run(FEED, ["r", "a"])))


def test_an_input_keeps_its_default(path):
    x = random(3)
    tolva.convert(parse_model("y = Add(x, b)", {"x": x, "b": x}, constants={"b": x}), path)
    assert_close(tolva.Model(path)(x), 2 * x)
    assert_close(tolva.Model(path).run({"x": x, "b": 2 * x})[0], 3 * x)


def test_each_node_keeps_the_meaning_of_its_opset(path):
    feed = {"x": random(2, 3, 4)}
    source = parse_model("s = Softmax(x) y = com.microsoft.Gelu(s)", feed, opset=11)
    check_model(tolva.convert(source, path), feed, expected=run_oracle(source, feed))


def test_converting_never_folds_constants_into_larger_ones(path):
    text = "fill = ConstantOfShape(shape) t = Transpose(w) a = MatMul(x, w) b = MatMul(a, t) y = Add(b, fill)"
    constants = {"shape": np.int64([4096, 200]), "w": random(200, 200)}
    done = tolva.convert(parse_model(text, {"x": random(1, 200)}, constants=constants), path)
    assert done.file_bytes < 1.1 * constants["w"].nbytes


@pytest.mark.parametrize(
    ("weights", "share", "tolerance"),
    [("float16", 0.52, 1e-3), ("bfloat16", 0.52, 8e-3), ("int8", 0.29, 0.01), ("int4:64", 0.16, 0.12)],
)
@pytest.mark.parametrize("transposed", [0, 1])
def test_narrow_weights_make_a_small_file(weights, share, tolerance, transposed, path):
    x, w = random(5, 700), random(700, 301)
    source = parse_model(
        f"y = Gemm<transB={transposed}>(x, w)", {"x": x}, constants={"w": w.T if transposed else w}
    )
    assert tolva.convert(source, path, weights=weights).file_bytes < share * w.nbytes + 8192
    model = tolva.Model(path)
    assert model.plan.weight_bytes < 1.1 * share * w.nbytes
    assert 0 < np.linalg.norm(model(x) - x @ w) / np.linalg.norm(x @ w) < tolerance


def test_only_weights_are_narrowed(path):
    x, mask = random(80, 80), np.triu(np.full((80, 80), -np.inf, np.float32), 1) + random(80, 80, seed=1)
    tolva.convert(parse_model("y = Add(x, mask)", {"x": x}, constants={"mask": mask}), path, weights="int4")
    assert tolva.Model(path)(x).tobytes() == (x + mask).tobytes()


def test_the_file_keeps_its_precision(path):
    tolva.convert(network(), path, precision={"type:Conv": "float16"})
    assert (
        tolva.Model(path)(IMAGE).tobytes()
        == tolva.Model(network(), precision={"type:Conv": "float16"})(IMAGE).tobytes()
    )
    assert np.dtype(np.float16) in {step.dtype for step in tolva.Model(path).plan}


PRODUCT = parse_model("y = MatMul(x, w)", {"x": random(1, 80)}, constants={"w": random(80, 80)})


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (network(), {"shapes": {"y": (1,)}}, tolva.InputError, "no input 'y'"),
        (network(), {"shapes": {"x": (1, 4, 8, 8)}}, tolva.ShapeError, "Conv"),
        (network(), {"outputs": ["pool"]}, tolva.InputError, "did you mean 'pooled'"),
        (network(), {"input_format": "NWHC"}, tolva.ConfigError, "NHWC"),
        (network(), {"weights": "int3"}, tolva.ConfigError, "int3"),
        (PRODUCT, {"input_format": "NHWC"}, tolva.ConfigError, r"shape \(1, 80\)"),
        (make_model([helper.make_node("Foo", ["x"], ["y"])], FEED, ["y"]), {}, tolva.UnsupportedError, "Foo"),
    ],
)
def test_a_failed_conversion_leaves_the_old_file_and_nothing_else(source, options, error, message, path):
    path.write_bytes(b"old")
    with pytest.raises(error, match=message):
        tolva.convert(source, path, **options)
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", [path.name])


def test_a_file_can_be_converted_onto_itself_while_in_use(path):
    tolva.convert(network(), path)
    model = tolva.Model(path)
    tolva.convert(path, path, outputs=["r"])
    assert (model(IMAGE).shape, tolva.Model(path)(IMAGE).shape) == ((1, 256), (1, 32, 20, 24))


def test_any_changed_byte_is_found(path):
    tolva.convert(network(4), path, packed=True)
    content = path.read_bytes()
    for place in [*range(HEADER.size), *range(HEADER.size, len(content), 37), len(content) - 1]:
        with pytest.raises(tolva.ModelError, match="damaged" if place >= 8 else None):
            tolva.Model(content[:place] + bytes([content[place] ^ 0x10]) + content[place + 1 :])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content[:5], "cut short"),
        (lambda content: content[:100], "cut short"),
        (lambda content: content[:-1], "cut short"),
        (lambda content: content + b"\0", "longer"),
        (lambda content: content[:8] + b"\3" + content[9:], "version 3, newer.*upgrade"),
    ],
)
def test_a_cut_or_newer_file_says_so(change, message, path):
    tolva.convert(network(4), path)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(tolva.ModelError, match=message):
        tolva.Model(path)


def in_another_process(code, *arguments, isa=None):
    environment = os.environ | ({"TOLVA_ISA": isa} if isa else {})
    command = [sys.executable, "-c", f"import sys, tolva, numpy as np\n{code}", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def test_another_process_writes_the_same_bytes_and_another_isa_reads_them(path, tmp_path):
    (tmp_path / "model.onnx").write_bytes(network().SerializeToString())
    tolva.convert(tmp_path / "model.onnx", path, packed=True)
    in_another_process(
        "tolva.convert(*sys.argv[1:], packed=True)", tmp_path / "model.onnx", tmp_path / "again.tolva"
    )
    assert path.read_bytes() == (tmp_path / "again.tolva").read_bytes()
    np.save(tmp_path / "x.npy", IMAGE)
    code = "np.save(sys.argv[2], tolva.Model(sys.argv[1])(np.load(sys.argv[2])))"
    in_another_process(code, path, tmp_path / "x.npy", isa="portable")
    assert_close(np.load(tmp_path / "x.npy"), run_oracle(network(), FEED)[0])


PRIVATE_GROWTH = """
def private():
    return int(open("/proc/self/status").read().partition("RssAnon:")[2].split()[0]) << 10
before = private()
model = tolva.Model(sys.argv[1], mmap=True)
print(model(np.ones((1, 2048), np.float32)).sum(), private() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.measures_memory
def test_the_weights_of_a_mapped_file_are_shared_pages(path):
    w = np.full((2048, 2048), 0.5, np.float32)
    tolva.convert(parse_model("y = MatMul(x, w)", {"x": w[:1]}, constants={"w": w}), path, packed=True)
    total, growth = in_another_process(PRIVATE_GROWTH, path).split()
    assert float(total) == w.sum()
    assert int(growth) < w.nbytes / 4
    with path.open("r+b") as file:
        file.seek(w.nbytes // 2)
        file.write(b"\1")
    with pytest.raises(tolva.ModelError, match="checksum"):
        tolva.Model(path, mmap=True)
