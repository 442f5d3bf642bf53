import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import tolva
from tests.runtime.small_models import in_new_process, logits_of, long_loop, perceptron, tower
from tests.support import assert_close, parse_model, random
from tolva import _core

FOREVER = {"n": 2**60, "x": [0]}
linux_only = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")


def test_many_threads_run_one_model_at_changing_shapes():
    model = tolva.Model(tower(), tolva.Context(threads=2))
    feeds = [random(rows, 64) for rows in range(1, 400, 3)]
    expected = [model(x) for x in feeds]
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_array_equal(list(pool.map(model, feeds * 3)), expected * 3)


def test_closing_during_other_threads_runs_is_safe():
    model = tolva.Model(perceptron())
    x = random(500, 8)
    running = threading.Barrier(4)

    def work(outputs):
        running.wait()
        with pytest.raises(tolva.ModelError, match="closed"):
            while True:
                assert_close(model.run([x], outputs)["logits"], logits_of(x))

    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(work, outputs) for outputs in (None, None, ["logits"])]
        running.wait()
        for _ in range(20):
            model.resize({"x": ("n", 8)})
        model.close()
        for job in jobs:
            job.result()


def test_branches_side_by_side_change_no_bit():
    branches = " ".join(
        f"a{i} = MatMul(x, w{i})  b{i} = Softmax(a{i})  c{i} = MatMul(b{i}, w{i})" for i in range(6)
    )
    text = f"{branches}  y = Concat<axis=0>({', '.join(f'c{i}' for i in range(6))})"
    x = random(40, 48)
    proto = parse_model(text, {"x": x}, constants={f"w{i}": random(48, 48, seed=i) for i in range(6)})
    expected = tolva.Model(proto, tolva.Context(threads=1))(x)
    model = tolva.Model(proto, tolva.Context(threads=3, parallel=True))
    for _ in range(20):
        np.testing.assert_array_equal(model(x), expected)


def test_a_timeout_ends_a_run_and_says_where():
    model = tolva.Model(long_loop())
    with pytest.raises(tolva.Stopped, match=r"timeout of 0\.02 seconds") as raised:
        model.run(FOREVER, timeout=0.02)
    assert raised.value.step.type == "Loop"
    assert model.run({"n": 3, "x": [0]}, timeout=60)[0] == 3
    with pytest.raises(tolva.InputError, match="timeout"):
        model.run(FOREVER, timeout=-1)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_timeout_ends_one_long_product_midway(threads):
    x = np.ones((3072, 3072), np.float32)
    model = tolva.Model(parse_model("y = MatMul(x, x)", {"x": x}), tolva.Context(threads=threads))
    y = np.zeros_like(x)
    with pytest.raises(tolva.Stopped):
        model.run([x], out={"y": y}, timeout=0)
    assert np.count_nonzero(y) < y.size


def test_ctrl_c_ends_a_run(tmp_path):
    script = """
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = tolva.Model(path)
        try:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            model(2**60, [0])
        except KeyboardInterrupt:
            print(model(2, [0]))
    """
    assert in_new_process(script, long_loop(), tmp_path) == "[2.]\n"


def test_a_model_works_in_a_forked_child(tmp_path):
    script = """
        import os, warnings
        warnings.simplefilter("ignore")
        model = tolva.Model(path, tolva.Context(threads=3))
        x = np.ones((2000, 64), np.float32)
        expected = model(x)
        if os.fork() == 0:
            same = model(x) == expected
            model.close()
            os._exit(7 if same else 1)
        print(os.waitstatus_to_exitcode(os.wait()[1]), model(x) == expected)
    """
    assert in_new_process(script, tower(), tmp_path) == "7 True\n"


def test_a_model_goes_to_other_processes():
    model, x = tolva.Model(perceptron()), random(2, 8)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_close(pool.submit(model.run, [x]).result()["logits"], logits_of(x))
        with pytest.raises(tolva.InputError, match="expected shape"):
            pool.submit(model, x.T).result()


@linux_only
def test_models_share_a_contexts_threads_which_end_with_the_last(tmp_path):
    script = """
        import os, time
        def threads(expected):
            # A joined thread may be listed a moment longer.
            for _ in range(1000):
                if len(os.listdir("/proc/self/task")) - start == expected:
                    return True
                time.sleep(0.005)
        start = len(os.listdir("/proc/self/task"))
        context = tolva.Context(threads=4)
        models = [tolva.Model(path, context) for _ in range(3)]
        del context
        for model in models:
            model(np.ones((2000, 64), np.float32))
        print(threads(3))
        for model in models:
            model.close()
        print(threads(0))
    """
    assert in_new_process(script, tower(), tmp_path) == "True\nTrue\n"


@linux_only
def test_affinity_holds_during_a_run_and_no_longer():
    allowed = os.sched_getaffinity(0)
    context = tolva.Context(affinity=[max(allowed)])
    during = []
    tolva.Model(perceptron(), context).run(
        [random(1, 8)], after=lambda *_: during.append(os.sched_getaffinity(0))
    )
    assert (context.threads, during[0], os.sched_getaffinity(0)) == (1, {max(allowed)}, allowed)


@linux_only
@pytest.mark.parametrize("forks", [False, True], ids=["same_process", "forked_child"])
@pytest.mark.parametrize(
    ("context", "workers"),
    [
        ("None", 0),
        ("tolva.Context(affinity=sorted(allowed))", 0),
        ("tolva.Context(threads=len(allowed) + 1)", None),
    ],
    ids=["default", "pinned", "more threads than cores"],
)
def test_workers_follow_a_process_that_narrows_its_affinity(context, workers, forks, tmp_path):
    script = f"""
        import os, time, warnings
        warnings.simplefilter("ignore")
        allowed, strangers = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
        model, x = tolva.Model(path, {context}), np.ones((2000, 64), np.float32)
        expected = model(x)
        if {forks} and os.fork():
            raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
        os.sched_setaffinity(0, [max(allowed)])
        time.sleep(0.002)
        same = model(x) == expected
        time.sleep(0.05)  # A joined thread may be listed a moment longer.
        tasks = set(os.listdir("/proc/self/task")) - strangers - {{str(os.getpid())}}
        masks = [os.sched_getaffinity(int(task)) for task in [0, *tasks]]
        print(same, len(tasks), all(mask == {{max(allowed)}} for mask in masks))
    """
    workers = len(os.sched_getaffinity(0)) if workers is None else workers
    assert in_new_process(script, tower(), tmp_path) == f"True {workers} True\n"


@linux_only
def test_the_default_threads_follow_the_mask_and_the_quota(tmp_path):
    cores = len(os.sched_getaffinity(0))
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    for quota, expected in (("max", cores), ("100", 1), ("500000", cores)):
        (tmp_path / "sys/fs/cgroup/cpu.max").write_text(f"{quota} 100\n")
        assert _core.default_threads(str(tmp_path)) == expected
    assert tolva.Context().threads == _core.default_threads()


@linux_only
def test_big_and_little_cores_come_from_their_capacity(tmp_path):
    *little, big = cores = sorted(os.sched_getaffinity(0))
    for core in cores:
        folder = tmp_path / f"sys/devices/system/cpu/cpu{core}"
        folder.mkdir(parents=True)
        (folder / "cpu_capacity").write_text("1024\n" if core == big else "400\n")
    assert _core.cores(1, str(tmp_path)) == (big,)
    assert _core.cores(2, str(tmp_path)) == tuple(little or [big])


@pytest.mark.parametrize(
    "settings",
    [
        *({"threads": count} for count in (0, -1, 1.5, True, "2", 10**30)),
        *({"affinity": cores} for cores in ("medium", 3, [], [-1], ["0"], 1.5)),
        pytest.param({"affinity": [1023]}, marks=linux_only),
        {"allocator": 1 << 30},
    ],
)
def test_wrong_settings_are_refused(settings):
    with pytest.raises(tolva.ConfigError):
        tolva.Context(**settings)
