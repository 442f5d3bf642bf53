"""How the backend treats its driver and its cache, and the kernels under other compilers."""

import glob
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.devices.requirements import require, require_opencl

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SPARE_BUFFERS = 8


def python(*arguments, **environment):
    settings = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    require_opencl()
    loader = tmp_path_factory.mktemp("loader") / "libfaulty.so"
    subprocess.run(["cc", "-shared", "-fPIC", HERE / "faulty_loader.c", "-o", loader, "-ldl"], check=True)

    def run(name, **environment):
        done = python(
            "-m", "tests.devices.driver_scenarios", name, TOLVA_OPENCL_LIBRARY=loader, **environment
        )
        return json.loads(done.stdout)

    return run


def test_our_declarations_are_khronoss(tmp_path):
    require(Path("/usr/include/CL/cl.h").exists(), "opencl-headers")
    (tmp_path / "same.c").write_text("""
        #define CL_TARGET_OPENCL_VERSION 120
        #include <CL/cl_ext.h>
        #include "opencl/driver/api.h"
        #define TV_CL_CONSTANT(name, value) _Static_assert(CL_##name == (value), #name);
        #define TV_CL_ERROR TV_CL_CONSTANT
        #define TV_CL_FUNCTION(result, name, parameters) \\
          _Static_assert(__builtin_types_compatible_p(__typeof__(cl##name), result parameters), #name);
        #include "opencl/driver/api.def"
    """)
    subprocess.run(["cc", "-fsyntax-only", f"-I{ROOT / 'csrc'}", tmp_path / "same.c"], check=True)


def test_without_opencl_the_cpu_runs():
    code = "import tolva; print([d.type for d in tolva.devices()], tolva.Context(['opencl']).devices)"
    done = python("-c", code, TOLVA_OPENCL_LIBRARY="libnone.so")
    assert done.stdout.startswith("['cpu'] (CPU(")
    assert "OpenCL is not installed" in done.stderr


def test_a_run_goes_up_once_and_comes_down_once(scenario):
    assert scenario("traffic") == [1, 1, 0, 0, 0]


def test_a_second_start_builds_nothing_and_a_bad_cache_does_no_harm(scenario, tmp_path):
    programs = scenario("builds", TOLVA_CACHE_DIR=tmp_path)
    entries = sorted((tmp_path / "opencl").iterdir())
    assert programs == len(entries) > 0
    assert scenario("builds", TOLVA_CACHE_DIR=tmp_path) == 0
    entries[0].write_bytes(entries[0].read_bytes()[:-9])
    entries[1].write_bytes(b"")
    entries[2].unlink()
    entries[2].mkdir()
    assert scenario("builds", TOLVA_CACHE_DIR=tmp_path) == 3
    assert scenario("builds", TOLVA_CACHE_DIR=entries[0] / "not a folder") == programs


def test_tuning_is_remembered(scenario, tmp_path):
    few_tilings = {"TOLVA_CACHE_DIR": tmp_path, "DISGUISE_GROUP_SIZE": 4}
    assert scenario("tunes", **few_tilings) > 0
    assert scenario("tunes", **few_tilings) == 0


def test_any_call_may_fail(scenario, tmp_path):
    outcome = scenario("faults", TOLVA_CACHE_DIR=tmp_path)
    expected = {
        "clBuildProgram",
        "clCreateBuffer",
        "clEnqueueNDRangeKernel",
        "clEnqueueReadBuffer",
        "clSetKernelArg",
    }
    assert expected <= set(outcome["failed"])
    assert outcome["buffers"] <= SPARE_BUFFERS


def test_a_device_with_small_groups_and_local_memory(scenario):
    assert scenario("conforms", DISGUISE_GROUP_SIZE=64, DISGUISE_LOCAL_MEMORY=1)[0] == "product, local tiles"
    assert scenario("conforms", DISGUISE_GROUP_SIZE=1)[0] == "product, register tiles"


def test_half_arithmetic_compiles(scenario, tmp_path):
    require(shutil.which("clang"), "clang")
    source = tmp_path / "half.cl"
    scenario("asks_for_half_arithmetic", DISGUISE_HALF=1, LAST_SOURCE=source, TOLVA_CACHE_DIR=tmp_path)
    assert "#define VALUE half" in source.read_text()
    subprocess.run(["clang", "-target", "spir64", "-cl-std=CL1.2", "-fsyntax-only", source], check=True)


def test_the_kernels_are_clean_under_oclgrind(tmp_path):
    libraries = glob.glob("/usr/lib/oclgrind/liboclgrind-rt.so")
    require(libraries, "Oclgrind")
    done = python(
        *("-m", "pytest", "-q", "-s", HERE / "test_conformance.py", "-k", "opencl"),
        TOLVA_OPENCL_LIBRARY=libraries[0],
        TOLVA_CACHE_DIR=tmp_path,
        OCLGRIND_DATA_RACES=1,
        OCLGRIND_CHECK_API=1,
    )
    assert done.stderr == ""
