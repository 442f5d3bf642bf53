"""A thread with a stack of 64 KB can do what any other can. A failure would crash, so each has a process."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.devices.requirements import require_opencl

SCRIPT = """
import pickle, sys, threading
import numpy as np, tolva
from tolva import ops
{before}

def work():
{work}
    print("done")

threading.stack_size(65536)
threading.Thread(target=work).start()
"""


def on_a_small_stack(before, work, folder):
    script = SCRIPT.format(
        before=textwrap.dedent(before), work=textwrap.indent(textwrap.dedent(work), "    ")
    )
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", script, str(folder)],
        cwd=root,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "done\n")


def test_bodies_nested_to_the_limit(tmp_path):
    before = """
        from tests.robustness.test_limits import FEED, nested_subgraphs
        source, folder = nested_subgraphs(32), sys.argv[1]
    """
    work = """
        graph = tolva.load(source)
        graph.save(f"{folder}/saved.onnx")
        tolva.convert(source, f"{folder}/converted.tolva", packed=True)
        graph.infer_shapes()
        rebuilt = tolva.Graph("again", graph.inputs, graph.outputs)
        files = f"{folder}/saved.onnx", f"{folder}/converted.tolva"
        for each in (source, graph, rebuilt, graph.to_onnx(), *files):
            for options in ({}, {"optimize": False}, {"precision": "float16"}):
                model = pickle.loads(pickle.dumps(tolva.Model(each, **options)))
                assert (model.run(FEED, after=lambda *_: True)[0] == -1).all()
                str(model.plan), model.profile(FEED, runs=1)
    """
    on_a_small_stack(before, work, tmp_path)


def test_loops_built_to_the_limit(tmp_path):
    work = """
        def nest(value, depth):
            if depth == 0:
                return value + 1
            count, going = ops.Data(f"count{depth}", [], "int64"), ops.Data(f"going{depth}", [], "bool")
            total = ops.Data(f"total{depth}", [2])
            body = tolva.Graph(f"body{depth}", [count, going, total], [going, nest(total, depth - 1)])
            return ops.Loop(1, None, value, body=body)

        x = ops.Data("x", [2])
        graph = tolva.Graph("nested", [x], [nest(x, 32)])
        assert tolva.Model(graph)([1, 2]).tolist() == tolva.Model(graph.to_onnx())([1, 2]).tolist() == [2, 3]
    """
    on_a_small_stack("", work, tmp_path)


@pytest.mark.measures_memory
def test_every_operator(tmp_path):
    before = """
        import contextlib
        from tests.robustness.long_operators import CASES
        cases = [case(1 << 21) for op in CASES for case in CASES[op]]
    """
    work = """
        for source, feed in cases:
            with contextlib.suppress(tolva.Stopped):
                tolva.Model(source, tolva.Context(threads=1)).run(feed, timeout=0.001)
    """
    on_a_small_stack(before, work, tmp_path)


@pytest.mark.switches_greenlets
def test_narrow_products_with_hooks_that_switch_greenlets(tmp_path):
    before = "import greenlet, json"
    work = """
        x = ops.Data("x", [128, 128])
        graph = tolva.Graph("g", [x], [ops.Tanh(x @ np.eye(128, dtype=np.float32) * 2) @ x])
        ones, first = np.ones((128, 128), np.float32), greenlet.getcurrent()
        for options in ({"precision": "float16"}, {"weights": "int4"}):
            model = tolva.Model(graph, tolva.Context(threads=1), **options)
            results = []
            yielding = lambda *_: first.switch()
            second = greenlet.greenlet(lambda: results.append(model.run([ones], after=yielding)))
            results.append(model.run([ones], after=lambda *_: second.switch()))
            while not second.dead:
                second.switch()
            assert np.array_equal(results[0][0], model(ones)) and np.array_equal(results[1][0], model(ones))
    """
    on_a_small_stack(before, work, tmp_path)


@pytest.mark.measures_memory
def test_opencl_with_its_compiler(tmp_path):
    require_opencl()
    before = """
        import os
        os.environ |= {"XDG_CACHE_HOME": sys.argv[1], "POCL_CACHE_DIR": sys.argv[1]}
    """
    work = """
        x = ops.Data("x", [64])
        model = tolva.Model(tolva.Graph("g", [x], [-x]), tolva.Context([tolva.OpenCL()], strict=True))
        assert (model.run([np.ones(64, np.float32)], after=lambda *_: True)[0] == -1).all()
    """
    on_a_small_stack(before, work, tmp_path)
