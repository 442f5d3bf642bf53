"""Long use leaves memory, reference counts, threads and descriptors as they were."""

import contextlib
import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tolva
from tests.runtime.small_models import logits_of, perceptron
from tests.support import assert_close, random

THREADS = 8
SANITIZED = "LD_PRELOAD" in os.environ  # Then all is slower, and freed memory is held back on purpose.
MEMORY_SLACK = np.inf if SANITIZED else 4 << 20

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def handles():
    return {kind: len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")}


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def python_blocks():
    sys._clear_type_cache()  # It holds on to the names of attributes that were looked up.
    return sys.getallocatedblocks()


def in_a_new_process(test):
    """Earlier tests leave free pages that are not resident, and reusing those would look like growth."""

    @functools.wraps(test)
    def run(**fixtures):
        if SANITIZED or "TOLVA_SOAK_CHILD" in os.environ:
            return test(**fixtures)
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            f"{__file__}::{test.__name__}",
        ]
        environment = os.environ | {"TOLVA_SOAK_CHILD": "1"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout

    return run


def references(*objects):
    return [sys.getrefcount(each) for each in objects]


@in_a_new_process
def test_a_hundred_thousand_runs_with_changing_shapes_from_eight_threads(live_blocks):
    model = tolva.Model(perceptron(), tolva.Context(threads=2))
    feeds = [random(rows, 8) for rows in range(97)]  # More shapes than a model keeps plans for.
    expected = [model(x)[1].tobytes() for x in feeds]
    assert_close(model(feeds[50])[1], logits_of(feeds[50]))

    watched = [*feeds, feeds[0].dtype, model]

    def work(thread, runs):
        for index in range(runs):
            rows = index * (thread + 1) % len(feeds)
            assert model(feeds[rows])[1].tobytes() == expected[rows]

    with ThreadPoolExecutor(THREADS) as pool:
        runs = 1000 if SANITIZED else 100_000 // THREADS
        list(pool.map(work, range(THREADS), [runs // 10] * THREADS))
        memory, objects, blocks = resident_bytes(), python_blocks(), live_blocks()
        counts = references(*watched)
        list(pool.map(work, range(THREADS), [runs] * THREADS))
        assert references(*watched) == counts
        assert resident_bytes() - memory < MEMORY_SLACK
        assert python_blocks() - objects < 500
        assert live_blocks() < 1.2 * blocks + 200  # Which plans and frames are kept depends on timing.


@in_a_new_process
def test_a_thousand_rounds_of_build_run_fail_and_close(tmp_path, live_blocks):
    source = perceptron().SerializeToString()
    (tmp_path / "model.onnx").write_bytes(source)
    tolva.convert(source, tmp_path / "model.tolva", packed=True)
    sources = [source, str(tmp_path / "model.onnx"), str(tmp_path / "model.tolva"), source[:-9]]
    x = random(2000, 8)  # Enough to start the workers.

    def stop(inputs, outputs, step):
        return False

    def work(rounds):
        for index in range(rounds):
            with (
                contextlib.suppress(tolva.ModelError, tolva.Stopped),
                tolva.Model(sources[index % len(sources)], tolva.Context(threads=2)) as model,
            ):
                model.run([x], ["a", "y"])
                model.run([x], after=stop)

    work(100)
    before = live_blocks(), references(source, x, x.dtype, stop, tolva.Model, tolva.Stopped), handles()
    memory, objects = resident_bytes(), python_blocks()
    work(100 if SANITIZED else 1000)
    after = live_blocks(), references(source, x, x.dtype, stop, tolva.Model, tolva.Stopped), handles()
    assert after == before
    assert resident_bytes() - memory < MEMORY_SLACK
    assert python_blocks() - objects < 500
