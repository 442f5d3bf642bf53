"""C plugins, built with the system's compiler against the installed header."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper

import tolva
from tests.custom.test_adapters import foreign
from tests.custom.test_python import X, model_of
from tests.support import assert_close, random
from tolva import ops

SOURCE = Path(__file__).with_name("plugin.c")
acme = ops.of_domain("com.acme")


@pytest.fixture(scope="module")
def library(compile_plugin, tmp_path_factory):
    return compile_plugin(SOURCE, tmp_path_factory.mktemp("plugin") / "libtest.so")


@pytest.fixture
def stages(library):
    assert tolva.load_plugin(library)[:2] == ["com.acme::RowSum", "Positive"]
    counts = (ctypes.c_int * 4).in_dll(ctypes.CDLL(library), "stages")
    counts[:] = [0] * 4
    return counts


def test_a_kernel_goes_through_its_stages(stages):
    with model_of(lambda x: acme.RowSum(x, scale=2), context=tolva.Context(threads=3)) as model:
        for array in (X, X, random(500, 3)):
            assert_close(model(array), array.sum(1) * 2)
    assert list(stages) == [1, 1, 2, 1]


def test_concurrent_runs_do_not_share_an_instance(stages):
    arrays = [random(2000, 30 + index % 5, seed=index) for index in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(model_of(lambda x: acme.RowSum(x, scale=1), ["n", "m"]), arrays)
    for result, array in zip(results, arrays, strict=True):
        assert_close(result, array.sum(1))


def test_the_toolkit_keeps_symbols(stages):
    assert acme.RowSum(ops.Data("x", ["n", 3]), scale=1, format="NCHW").shape == (1, "n", 1, 1)
    with pytest.raises(tolva.ShapeError, match=r"RowSum.*cannot reduce"):
        acme.RowSum(ops.Data("x", []), scale=1)
    with pytest.raises(tolva.ModelError, match="takes float32"):
        acme.RowSum(ops.Data("x", [2], "int8"), scale=1)


def test_casts_surround_a_kernel_of_another_float_type(stages):
    assert_close(model_of(lambda x: acme.RowSum(x, scale=1), dtype="float64")(X), X.sum(1, np.float64))


def test_a_failed_prepare_is_reported_and_freed(stages):
    with pytest.raises(tolva.ModelError, match=r"node 'sum' \(RowSum\): a scale of 0 is useless"):
        model_of(lambda x: acme.RowSum(x, scale=0, name="sum"))
    assert stages[0] == stages[3] > 0


def test_a_kernel_sets_a_size_that_data_decides(stages):
    with model_of(ops.Positive) as model:
        for array in (X, -abs(X)):
            assert_close(model(array), array[array > 0])
    assert stages[3] == 0  # Its struct is too short to have `free`.


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("silent", "'execute' failed without saying why"),
        ("idle", "must call allocate_output"),
        ("misplaced", "set_output outside 'infer'"),
        ("rank", "but inference gave"),
    ],
)
def test_a_kernels_mistake_names_the_node(stages, fault, message):
    with pytest.raises(tolva.RunError, match=rf"node 'p' \(Positive\): .*{message}"):
        model_of(lambda x: ops.Positive(x, fault=fault, name="p"))(X)


def test_adapters_copy_parse_and_expand(stages):
    assert_close(tolva.Model(foreign("Minus"))(X), -X)
    assert_close(
        tolva.Model(foreign("Total", factor=numpy_helper.from_array(np.array(3.0))))(X), X.sum(1) * 3
    )
    assert_close(tolva.Model(foreign("HalfSoftmax"))(X), np.exp(X) / np.exp(X).sum(0) / 2)
    with pytest.raises(tolva.ModelError, match=r"'Total_0'.*tensor of doubles"):
        tolva.load(foreign("Total", factor=3.0))


@pytest.mark.parametrize(
    ("flag", "error", "message"),
    [
        ("-DABI=99", tolva.UnsupportedError, "ABI version 99, but this tolva has version 1"),
        ("-Dtolva_plugin_entry=other", tolva.ConfigError, "not a plugin"),
        ('-DLAST=host->fail(context, "no licence")', tolva.ConfigError, "no licence"),
        ("-DLAST=host->register_op(context, &(tolva_op){0})", tolva.ConfigError, "'size' is 0"),
    ],
)
def test_a_refused_plugin_registers_nothing(compile_plugin, tmp_path, flag, error, message):
    with pytest.raises(error, match=rf"libbad\.so.*{message}"):
        tolva.load_plugin(compile_plugin(SOURCE, tmp_path / "libbad.so", flag))
    assert not hasattr(ops, "Positive")


def test_a_rebuilt_plugin_is_loaded_anew(compile_plugin, tmp_path):
    tolva.load_plugin(compile_plugin(SOURCE, tmp_path / "lib.so"))
    (tmp_path / "lib.so").unlink()
    with pytest.raises(tolva.UnsupportedError, match="version 2"):
        tolva.load_plugin(compile_plugin(SOURCE, tmp_path / "lib.so", "-DABI=2"))


def test_what_is_no_library_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError):
        tolva.load_plugin(tmp_path / "missing.so")
    with pytest.raises(tolva.ConfigError, match="cannot be loaded"):
        tolva.load_plugin(SOURCE)
