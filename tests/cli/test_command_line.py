"""The `tolva` command."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tolva
from tests.support import assert_close, parse_model, random
from tolva._cli import main

X = random(2, 80)
B = random(90)
W = random(80, 90)
Y = np.maximum(X @ W + B, 0)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "[fc] p = MatMul(x, w) [shift] s = Add(p, b) [relu] y = Relu(s)"
    onnx.save(parse_model(text, {"x": X, "b": B}, constants={"w": W}, shapes={"x": ["n", 80]}), "m.onnx")
    np.savez("feed.npz", x=X, b=B)
    os.mkdir("set")
    for name, stem, array in [("x", "input_0", X), ("b", "input_1", B), ("y", "output_0", Y)]:
        np.save(name, array)
        array.tofile(f"{name}.bin")
        onnx.save_tensor(numpy_helper.from_array(array), f"set/{stem}.pb")
    return tmp_path


@pytest.fixture
def cli(capsys):
    def call(line, status=0):
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in line else out + err

    return call


@pytest.mark.parametrize(
    "inputs",
    ["feed.npz", "x.npy b.npy", "b=b.npy -i x.npy", "x.bin b.bin", "set", "b=set/input_1.pb x=feed.npz"],
)
def test_run_reads_every_kind_of_file(inputs, cli):
    (output,) = cli(f"run m.onnx -i {inputs} --save out.npz --json")["outputs"]
    assert (output["name"], output["shape"], output["dtype"], output["bytes"]) == (
        "y",
        [2, 90],
        "float32",
        720,
    )
    assert output["values"] == pytest.approx(Y[0, :8], abs=1e-4)
    assert_close(np.load("out.npz")["y"], Y)


def test_raw_files_may_hold_another_type(cli):
    X.astype(np.float16).tofile("half.bin")
    cli("run m.onnx -i half.bin b.npy --input-dtype x=float16 -o y.npy")
    assert_close(np.load("y.npy"), Y, 1e-3)


@pytest.mark.parametrize(
    "line",
    [
        "--threads 1 m.onnx -i x.npy b.npy",
        "m.onnx -i HALF.BIN b.npy --input-dtype x=FP16",
        "m.onnx -i x.bin b.bin --input-dtype float --weights fp16",
        "m.onnx -i feed.npz --shape x=batch,80",
        "m.onnx -i feed.npz --shape x=-1,80",
    ],
)
def test_options_take_the_types_and_shapes_that_python_does(line, cli):
    X.astype(np.float16).tofile("HALF.BIN")
    cli(f"run {line} -o out.npy")
    assert_close(np.load("out.npy"), Y, 1e-3)


@pytest.mark.parametrize(
    "line",
    [
        "m.onnx x.npy b.npy",
        "m.onnx --threads 1 x.npy b.npy",
        "m.onnx x.npy -i b.npy",
        "-i x.npy b.npy m.onnx",
    ],
)
def test_files_may_stand_where_the_usage_line_shows_them(line, cli):
    cli(f"run {line} -o out.npy")
    assert_close(np.load("out.npy"), Y)


def test_the_converters_output_may_follow_its_options(cli):
    assert cli("convert m.onnx --precision half out.tolva --json")["path"] == "out.tolva"


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_line(cli, folder):
    (folder / "plan.ini").write_text("[other]")
    warning = cli("run m.onnx --config plan.ini").splitlines()[-1]
    assert warning.startswith("tolva: warning: config, line 1: section [other]")


def test_tune_reads_raw_samples_in_their_own_type(cli):
    onnx.save(parse_model("[double] y = Add(x, x)", {"x": X}, shapes={"x": ["n", 80]}), "double.onnx")
    np.full((2, 80), 60000, np.int32).tofile("large.bin")
    found = cli("tune double.onnx --samples large.bin --input-dtype int32 --dtype fp16 -o plan.ini --json")
    assert found["precision"]["double"] == "float32"


def test_run_makes_up_inputs_and_gives_any_tensor(cli):
    text = cli("run m.onnx --shape x=5,80 --outputs p y --threads 1")
    assert "random" in text
    assert [line.split()[:3] for line in text.splitlines()[2:4]] == [["p", "(5,", "90)"], ["y", "(5,", "90)"]]


def test_an_outputs_name_may_hold_a_comma(cli):
    model = parse_model("y = Neg(x)", {"x": X})
    model.graph.node[0].output[0] = model.graph.output[0].name = "a,b"
    onnx.save(model, "comma.onnx")
    cli("run comma.onnx -i x.npy --outputs a,b -o out.npz")
    assert_close(np.load("out.npz")["a,b"], -X)


def test_an_outputs_name_cannot_choose_the_folder_or_drive_the_terminal(cli):
    model = parse_model("y = Log(x)", {"x": X})
    model.graph.node[0].output[0] = model.graph.output[0].name = "../\x1b[2J"
    onnx.save(model, "odd.onnx")
    assert "\x1b" not in cli("run odd.onnx -i x.npy -o out")
    assert os.listdir("out") == ["_.___2J.npy"]
    assert "nan" in cli("run odd.onnx -i x.npy --json")["outputs"][0]["values"]


def test_convert_reports_and_its_file_runs(cli):
    done = cli("convert m.onnx --shape x=2,80 --weights float16 --json")
    assert (done["path"], done["nodes_after"], done["bytes_before"]) == ("m.tolva", 3, W.nbytes)
    assert done["file_bytes"] == os.path.getsize("m.tolva") < W.nbytes
    assert tolva.Model("m.tolva").inputs["x"].shape == (2, 80)
    cli("check m.tolva -i set --expected set")


def test_inspect_counts_operators_parameters_and_work(cli):
    found = cli("inspect m.onnx --shape x=4,80 --json")
    assert (found["operators"], found["parameters"]) == ({"MatMul": 1, "Add": 1, "Relu": 1}, W.size)
    assert found["shapes"]["p"] == [4, 90]
    assert 2 * 4 * W.size <= found["flops"] < 2.1 * 4 * W.size
    assert sorted(node for step in found["plan"]["steps"] for node in step["nodes"]) == [
        "fc",
        "relu",
        "shift",
    ]
    assert "7,200 parameters" in cli("inspect m.onnx")


def test_bench_gives_percentiles_and_a_profile(cli):
    found = cli(
        "bench m.onnx --loops 7 --warmup 0 --threads 1 --device cpu --precision float16 --trace t.json --json"
    )
    times = [found["latency_ms"][name] for name in ("min", "p50", "p90", "p99", "max")]
    assert (found["loops"], found["threads"], times) == (7, 1, sorted(times))
    assert "float16" in [step["dtype"] for step in found["profile"]]
    assert os.path.exists("t.json")
    assert "GFLOP/s" in cli("bench m.onnx --loops 2 --profile")


def test_int8_is_a_precision(cli):
    assert "int8" in [
        step["dtype"] for step in cli("bench m.onnx --loops 1 --precision int8 --profile --json")["profile"]
    ]
    cli("convert m.onnx --precision int8 small.tolva")
    assert "int8" in [step.dtype.name for step in tolva.Model("small.tolva").plan]


def test_check_passes_or_names_the_first_node_that_differs(cli):
    assert "matches" in cli("check m.onnx -i feed.npz --reference onnxruntime")
    cli("check m.onnx -i feed.npz -e y.bin")
    np.savez("wrong.npz", y=Y + 1, s=X @ W + B + 1, p=X @ W)
    assert cli("check m.onnx -i feed.npz -e wrong.npz --json", 1)["first_divergence"] == "shift"


def test_check_takes_another_file_as_the_reference(cli):
    cli("convert m.onnx --precision bfloat16 narrow.tolva")
    assert "matches the model 'm.onnx'" in cli("check narrow.tolva -i feed.npz --reference m.onnx")
    cli("check narrow.tolva -i feed.npz --reference m.onnx --rtol 1e-6", 1)


def test_tune_writes_a_config_that_run_takes(cli):
    assert cli("tune m.onnx --samples feed.npz -o plan.ini --json")["error"] <= 1e-2
    cli("check m.onnx -i feed.npz --config plan.ini")


@pytest.mark.parametrize("target", ["small.tolva", "small.onnx"])
def test_tune_writes_a_model_that_run_takes(cli, folder, target):
    found = cli(f"tune m.onnx --samples feed.npz --goal size --max-error 0.03 -o {target} --json")
    assert found["improved"] and (folder / target).stat().st_size < (folder / "m.onnx").stat().st_size / 2
    cli("run m.onnx -i feed.npz -o exact.npy")
    cli(f"run {target} -i feed.npz -o y.npy")
    exact = np.load("exact.npy")
    assert np.linalg.norm(np.load("y.npy") - exact) / np.linalg.norm(exact) == pytest.approx(
        found["error"], 0.01
    )
    assert "nothing faster fits" in cli(f"tune m.onnx --samples feed.npz --max-error 0 -o {target}")


def test_devices_lists_the_cpu(cli):
    assert cli("devices --json")["devices"][0]["type"] == "cpu"
    assert tolva.build_info()["isa"] in cli("devices")


PLUGIN = """
import tolva
tolva.kernel(tolva.register_op("Thrice", inputs=["x"], outputs=["y"]), dtype="float32")(lambda x: 3 * x)
"""


def test_a_plugin_supplies_an_operator_and_the_converter_names_it(cli, folder):
    onnx.save(parse_model("[mine] y = Thrice(x)", {"x": X}), "custom.onnx")
    (folder / "thrice.py").write_text(PLUGIN)
    assert "register_op" in cli("convert custom.onnx", 1)
    try:
        assert "custom node 'mine' (Thrice)" in cli("convert custom.onnx -o c.tolva --plugin thrice.py")
        cli("run c.tolva -i x.npy -o y.npy --plugin thrice.py")
    finally:
        tolva.unregister("Thrice")
    assert_close(np.load("y.npy"), 3 * X)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.onnx", "absent.onnx: No such file"),
        ("run x.npy", "NumPy array"),
        ("run m.onnx -i x.npy", "lacks 1 input ('b')"),
        ("run m.onnx -i x.npy b.npy y.npy", "one file too many"),
        ("run m.onnx -i feed.npz x=x.npy", "given twice"),
        ("run m.onnx -i z=x.npy --random", "no input 'z'"),
        ("run m.onnx -i b.npy x.npy", "(90,)"),
        ("run m.onnx -i x=b.bin --random", "360 bytes"),
        ("run m.onnx -i b=x.bin --random", "--input-dtype"),
        ("run m.onnx -i x.bin b.bin --input-dtype floot", "floot"),
        ("run m.onnx -i m.onnx", "must end in"),
        ("run m.onnx -i junk.npy b.npy", "damaged"),
        ("run m.onnx -i junk.npz", "damaged"),
        ("run m.onnx -i junk.pb b.npy", "TensorProto"),
        ("run m.onnx -i pickled.npy b.npy", "pickle"),
        ("run m.onnx --shape 1,80", "needs a name"),
        ("run m.onnx --outputs p y -o one.npy", "one array"),
        ("run m.onnx -o nowhere/out.npz", "nowhere/out.npz"),
        ("run m.onnx --precision float12", "float12"),
        ("run m.onnx --device tpu", "tpu"),
        ("run m.onnx --plugin junk.py", "junk.py"),
        ("run m.onnx --plugin junk.so", "junk.so"),
        ("convert m.onnx nowhere/m.tolva", "nowhere/m.tolva"),
        ("convert m.onnx m.onnx", "would replace"),
        ("check m.onnx --rtol -1", "rtol"),
        ("tune m.onnx -o plan.ini", "--samples"),
        ("tune m.onnx --random -o m.onnx", "would replace"),
        ("tune m.onnx --random -o plan.ini --goal size", ".tolva or .onnx"),
        ("tune m.onnx --random -o m.tolva --dtype fp16", "--dtype is for a config"),
        ("tune m.onnx --random -o nowhere/plan.ini", "nowhere: No such"),
        ("run m.onnx -i xx=x.bin b.npy", "did you mean 'x'"),
        ("run m.onnx -i empty.bin b.npy", "empty.bin is empty"),
        ("run m.onnx -o y.json", ".npz"),
        ("check m.onnx -e y.npy", "--input"),
    ],
)
def test_a_mistake_gets_one_line_and_status_1(line, message, cli, folder):
    for suffix in ("npy", "npz", "pb", "py", "so"):
        (folder / f"junk.{suffix}").write_text("this is no such file")
    (folder / "empty.bin").touch()
    np.save("pickled.npy", np.array([{}]))
    (complaint,) = cli(line, 1).splitlines()
    assert complaint.startswith("tolva: error: ")
    assert message in complaint


@pytest.mark.parametrize("line", ["", "fly", "run", "run m.onnx --shape x=1;2", "bench m.onnx --loops 0"])
def test_wrong_usage_gets_status_2(line):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())


@pytest.mark.parametrize(
    "command", ["run", "convert", "inspect", "bench", "check", "tune", "generate", "devices"]
)
def test_each_command_has_help_with_an_example(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"example: tolva {command}" in capsys.readouterr().out


def test_the_package_runs_as_a_module():
    done = subprocess.run(
        [sys.executable, "-m", "tolva", "run", "absent.onnx"], capture_output=True, check=False
    )
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (1, b"", 1)


def test_a_guessed_size_that_an_index_does_not_fit_stops_nothing():
    x = np.arange(2700, dtype=np.float32).reshape(900, 3) % 251
    constants = {"start": np.int64([500]), "end": np.int64([900]), "last": np.int64([-1])}
    constants["s"] = np.float32(1)
    text = """q = QuantizeLinear(x, s)  d = DequantizeLinear(q, s)  r = Slice(d, start, end)
              p = QuantizeLinear(r, s)  rest = DequantizeLinear(p, s)  y = Gather(rest, last)"""
    onnx.save(parse_model(text, {"x": x}, constants=constants, shapes={"x": ["n", 3]}), "far.onnx")
    assert main(["inspect", "far.onnx"]) == 0
    assert main(["convert", "far.onnx", "-o", "far.tolva"]) == 0
    assert_close(tolva.Model("far.tolva")(x), x[-1:])
