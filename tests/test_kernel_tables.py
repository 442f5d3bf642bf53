"""The operator suite on the kernels that this processor runs, but would not choose.

Kernels are chosen when tolva is imported, so each choice gets a pytest of its own. To repeat a failure, set
the variable in the test's name and run the test that failed: `TOLVA_ISA=portable pytest tests/cpu/conv`.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tolva

ROOT = Path(__file__).parents[1]
PACKING = [
    f"runtime/test_weights.py::test_{name}"
    for name in (
        "a_packed_matrix_or_filter_is_the_only_copy",
        "so_are_a_recurrent_layers",
        "so_are_integer_weights",
        "so_are_the_codes_of_blocks",
    )
]
PAGES = [
    f"passes/decoding/test_slots.py::test_{name}"
    for name in (
        "sequences_of_any_lengths_share_runs_without_padding",
        "a_narrow_cache_rounds_only_as_its_type_does",
    )
]
OPERATORS = ["cpu", "conformance", "architectures", "passes/fuse", "passes/quantized", *PACKING, *PAGES]
# Within one table, only the kernels of products depend on further features.
PRODUCTS = [
    *("cpu/matmul", "cpu/conv", "cpu/quantized", "cpu/attention", "cpu/recurrent", "cpu/ml"),
    *("architectures", "passes/fuse/test_attention.py", "passes/quantized", *PACKING),
]


def other_choices(isa, isas, features):
    """The tests to run under each setting. `features` lists the best last."""
    tables = {f"TOLVA_ISA={other}": OPERATORS for other in isas if other != isa}
    worse = (",".join(features[kept:]) for kept in range(1, len(features)))
    return tables | {f"TOLVA_CPU_DISABLE={dropped}": PRODUCTS for dropped in worse}


BUILD = tolva.build_info()
CHOICES = other_choices(BUILD["isa"], BUILD["isas"], BUILD["features"])


def run_tests(setting):
    name, value = setting.split("=")
    options = ["-q", "--tb=short", "--maxfail=10", "-p", "no:cacheprovider", "-k", "not opencl"]
    command = [sys.executable, "-m", "pytest", *options, *(f"tests/{tests}" for tests in CHOICES[setting])]
    environment = os.environ | {name: value}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def runs(request):
    """Starts those of the runs that were selected, one on each core."""
    selected = [
        item for item in request.session.items if item.parent is request.node and "runs" in item.fixturenames
    ]
    settings = [item.callspec.params["setting"] for item in selected]
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    yield {setting: pool.submit(run_tests, setting) for setting in settings}
    pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("setting", CHOICES)
def test_the_operators_are_right_with(setting, runs):
    done = runs[setting].result()
    if done.returncode != 0:
        pytest.fail(f"exit status {done.returncode}\n{done.stdout}{done.stderr}", pytrace=False)


def test_each_table_and_each_feature_is_the_best_one_left_in_some_run():
    choices = other_choices("avx512", ["avx512", "avx2", "portable"], ["avx2", "avx512", "avx512_vnni"])
    assert choices == {
        "TOLVA_ISA=avx2": OPERATORS,
        "TOLVA_ISA=portable": OPERATORS,
        "TOLVA_CPU_DISABLE=avx512,avx512_vnni": PRODUCTS,
        "TOLVA_CPU_DISABLE=avx512_vnni": PRODUCTS,
    }
