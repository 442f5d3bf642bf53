"""The plugin as a user's project meets it: each test writes a small project, and runs pytest on it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tolva
from pytest_tolva import _checks
from pytest_tolva._checks import made_up
from pytest_tolva._golden import Golden
from tests.support import parse_model, random
from tolva import ops
from tolva._tools.samples import random_feed

DIGITS = Path(tolva.__file__).parent / "data" / "digits.onnx"


def run_pytest(folder, code, *arguments):
    (folder / "test_net.py").write_text(f"DIGITS = {str(DIGITS)!r}\n{code}")
    environment = os.environ | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": str(Path(tolva.__file__).parents[1]),
    }
    command = [sys.executable, "-m", "pytest", "-p", "pytest_tolva", "-v", "-W", "error", *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


def network(scale=1.0, shift=3.0):
    x = ops.Data("x", ["batch", 40])
    first = ops.Tanh(ops.MatMul(x, random(40, 30), name="first"), name="tanh")
    second = ops.Sigmoid(ops.MatMul(first, random(30, 20) * np.float32(scale), name="second"), name="sigmoid")
    return tolva.Graph("net", [x], {"y": ops.Neg(ops.Sqrt(second + shift, name="root"), name="last")})


def golden(folder, update=False, test="test"):
    return Golden(folder, test, tolva.Context(), update)


def test_nothing_is_imported_until_a_fixture_is_used(tmp_path):
    code = "import sys\ndef test_light(): assert not {'tolva', 'numpy'} & set(sys.modules)"
    status, output = run_pytest(tmp_path, code)
    assert status == 0, output


def test_models_take_each_device_and_precision(tmp_path):
    code = """
import tolva
def test_plan(tolva_context, tolva_precision, tolva_check, request):
    steps = [step for step in tolva.Model(DIGITS, tolva_context).plan if "Conv" in step.type]
    assert {step.dtype.name for step in steps} == {tolva_precision or "float32"}
    assert (tolva_check(DIGITS).errors["probabilities"] > 1e-5) == (tolva_precision is not None)
    wide = tolva.Model(DIGITS, tolva_context, precision="float32")
    assert all(step.dtype != "float16" for step in wide.plan)
"""
    status, output = run_pytest(tmp_path, code, "--tolva-precision=file,float16", "--tolva-device=cpu,tpu")
    assert status == 1
    assert "test_plan[cpu] PASSED" in output, output
    assert "test_plan[cpu-float16] PASSED" in output, output
    assert "test_plan[tpu] ERROR" in output
    assert "not 'tpu'" in output


def test_one_golden_file_serves_int8_too(tmp_path):
    code = """
import tolva
def test_digits(tolva_context, tolva_precision, tolva_golden):
    dtypes = {step.dtype.name for step in tolva.Model(DIGITS, tolva_context).plan}
    assert ("int8" in dtypes) == (tolva_precision == "int8")
    tolva_golden(DIGITS)
"""
    assert run_pytest(tmp_path, code, "--tolva-update")[0] == 0
    status, output = run_pytest(tmp_path, code, "--tolva-precision=int8")
    assert status == 0, output


def test_a_wrong_precision_is_a_usage_error(tmp_path):
    status, output = run_pytest(tmp_path, "", "--tolva-precision=half")
    assert status == pytest.ExitCode.USAGE_ERROR
    assert "not 'half'" in output


def test_one_golden_file_serves_all_settings(tmp_path):
    code = """
import pytest
@pytest.mark.parametrize("batch", [1, 3])
def test_digits(tolva_golden, tolva_inputs, batch):
    tolva_golden(DIGITS, tolva_inputs(DIGITS, batch=batch))
"""
    assert run_pytest(tmp_path, code, "--tolva-update")[0] == 0
    assert sorted(os.listdir(tmp_path / "golden" / "test_net")) == [
        "test_digits[1].npz",
        "test_digits[3].npz",
    ]
    status, output = run_pytest(tmp_path, code, "--tolva-precision=file,float16")
    assert (status, "4 passed" in output) == (0, True), output
    status, output = run_pytest(tmp_path, code, "--tolva-seed=1")
    assert status == 1
    assert "the first node that differs is" in output
    assert "_golden.py" not in output


def reader(table=None):
    ids, x = ops.Data("ids", ["batch", 12], "int64"), ops.Data("x", ["batch", 12, 3])
    table = random(50, 3) if table is None else table
    return tolva.Graph("reader", [ids, x], {"y": ops.Tanh(ops.Gather(table, ids) + x)})


def test_files_without_inputs_are_checked_on_ones(tmp_path):
    """The files in ones/ were written by these very tests when made-up integers were all ones."""
    code = """
import pytest
def test_without_a_feed(tolva_golden):
    tolva_golden("reader.onnx")
@pytest.fixture(scope="module")
def shared(tolva_inputs):
    return tolva_inputs("reader.onnx", batch=2)
def test_others_get_varied_inputs(shared, tolva_context):
    assert shared["ids"].max() > 1
def test_with_a_shared_feed(tolva_golden, shared):
    tolva_golden("reader.onnx", shared)
def test_with_a_computed_feed(tolva_golden, tolva_inputs):
    feed = tolva_inputs("reader.onnx")
    tolva_golden("reader.onnx", feed | {"ids": feed["ids"] * 7}, name="seven")
"""
    reader().save(tmp_path / "reader.onnx")
    shutil.copytree(Path(__file__).with_name("ones"), tmp_path / "golden/test_net")
    status, output = run_pytest(tmp_path, code)
    assert (status, "4 passed" in output) == (0, True), output


def test_a_golden_file_reads_all_over_an_embedding(tmp_path):
    golden(tmp_path, update=True)(reader())
    table = random(50, 3)
    table[2:] = table[:1:-1].copy()
    with pytest.raises(AssertionError, match="first node that differs is 'Gather"):
        golden(tmp_path)(reader(table))


def test_a_golden_file_outlasts_the_way_inputs_are_made_up(tmp_path, monkeypatch):
    for update in (True, False):
        check = golden(tmp_path, update)
        check(reader())
        check(reader(), made_up(reader(), batch=2) | {"x": random(2, 12, 3)})
        monkeypatch.setattr(
            _checks, "random_feed", lambda model, seed, sizes: random_feed(model, seed + 9, sizes)
        )
    with pytest.raises(AssertionError, match="differs"):
        golden(tmp_path)(reader(), made_up(reader(), seed=1))


def test_a_changed_weight_is_traced_to_its_node(tmp_path):
    golden(tmp_path, update=True)(network())
    assert golden(tmp_path)(network()).ok
    with pytest.raises(AssertionError, match=r"(?s)second +second .* at \(0, \d+\).*differs is 'second'"):
        golden(tmp_path)(network(scale=1.1))
    with pytest.raises(AssertionError, match="NaN or infinity is 'root'"):
        golden(tmp_path)(network(shift=-0.5))


def test_the_place_shown_is_that_of_the_largest_error():
    x = ops.Data("x", [3])
    report = tolva.testing.compare(
        tolva.Graph("net", [x], {"y": -x}), [[1, 2, 3]], reference={"y": [0, 7, 0]}
    )
    assert "at (1,), -2.0 should be 7" in report.tensors["y"].problem


@pytest.mark.parametrize(
    ("content", "message"), [(None, "does not exist"), (b"", "cannot"), (b"PK\3\4", "cannot")]
)
def test_a_missing_or_damaged_file_fails_and_is_left_alone(content, message, tmp_path):
    if content is not None:
        (tmp_path / "test.npz").write_bytes(content)
    with pytest.raises(pytest.fail.Exception, match=f"{message}.*--tolva-update"):
        golden(tmp_path)(network())
    assert [path.read_bytes() for path in tmp_path.iterdir()] == ([] if content is None else [content])


def test_other_outputs_than_the_stored_ones_fail(tmp_path):
    golden(tmp_path, update=True)(network())
    with pytest.raises(AssertionError, match=r"the outputs are \['tanh'\]"):
        golden(tmp_path)(network().extract(["x"], ["tanh"]))


def test_each_call_and_each_test_has_its_own_file(tmp_path):
    for test in ("test[a/b]", "test[a:b]"):
        check = golden(tmp_path, update=True, test=test)
        check(network())
        check(network(scale=2))
        check(network(scale=3), name="../third")
    assert len(os.listdir(tmp_path)) == 6


def test_strings_sequences_maps_and_narrow_types_are_stored(tmp_path):
    text = """b = Cast<to=16>(x)  s = Cast<to=8>(x)  q = SplitToSequence(x)
              m = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 5]>(x)"""
    feed = {"x": random(3, 2)}
    model = parse_model(text, feed, ["b", "s", "q", "m"])
    golden(tmp_path, update=True)(model, feed)
    with pytest.raises(AssertionError) as failure:
        golden(tmp_path)(model, {"x": feed["x"] * 2})
    assert str(failure.value).count("should be") == 4


def test_inputs_fit_the_signature_and_follow_the_seed():
    feed = made_up(network(), batch=5, seed=1)
    assert (feed["x"].shape, feed["x"].dtype) == ((5, 40), np.float32)
    assert np.array_equal(feed["x"], made_up(tolva.Model(network()), batch=5, seed=1)["x"])
    assert not np.array_equal(feed["x"], made_up(network(), batch=5, seed=2)["x"])
    with pytest.raises(tolva.InputError, match="did you mean 'batch'"):
        made_up(network(), bach=5)
