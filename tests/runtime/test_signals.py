"""Python code that runs in the middle of a call: signal handlers and hooks, which may switch greenlets."""

import os
import signal
import time

import greenlet
import numpy as np
import pytest

import tolva
from tests.runtime.small_models import in_new_process
from tests.support import node_model, parse_model


def suppressions():
    """Two long tasks, one for each class, which keep every box."""
    feed = {"boxes": np.zeros((1, 1, 4), np.float32), "scores": np.zeros((1, 2, 1), np.float32)}
    shapes = {"boxes": [1, "n", 4], "scores": [1, 2, "n"]}
    text = "y = NonMaxSuppression(boxes, scores, most)"
    return parse_model(text, feed, constants={"most": np.int64([1 << 40])}, shapes=shapes)


def products():
    feed = {"x": np.zeros((1, 1), np.float32)}
    text = "a = MatMul(x, x)  b = Gemm<transA=1>(x, x)  y = Add(a, b)"
    return parse_model(text, feed, shapes={"x": ["n", "n"]})


# The other greenlet overwrites the part of the stack that the run was using, and then takes its time.
SWITCHING = """
    import greenlet, json, signal, time
    main, document, switches = greenlet.getcurrent(), 1, []
    for _ in range(100):
        document = {"a": [document]}

    def other_request():
        while True:
            main.switch()
            switches.append(json.dumps(document))
            time.sleep(0.005)

    other = greenlet.greenlet(other_request)
    other.switch()
"""


@pytest.mark.parametrize(
    ("model", "feed", "parallel"),
    [
        (suppressions, "np.zeros((1, 12000, 4), 'f'), np.zeros((1, 2, 12000), 'f')", False),
        (products, "np.ones((1536, 1536), 'f'),", False),
        (products, "np.ones((1536, 1536), 'f'),", True),
    ],
    ids=["long tasks", "short tasks", "side by side"],
)
@pytest.mark.switches_greenlets
def test_a_handler_may_switch_greenlets_and_the_run_goes_on(model, feed, parallel, tmp_path):
    script = f"""{SWITCHING}
    model = tolva.Model(path, tolva.Context(threads=2, parallel={parallel}))
    feed = ({feed})
    expected = model(*feed)

    def handle(*_):
        other.switch()
        signal.setitimer(signal.ITIMER_REAL, 0.03)

    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    same = np.array_equal(model(*feed), expected)
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    print(same, len(switches) > 0)
    """
    assert in_new_process(script, model(), tmp_path) == "True True\n"


@pytest.fixture
def alarm():
    """Calls a handler once, after the main thread and the workers have computed for a moment."""
    before = signal.getsignal(signal.SIGVTALRM)

    def start(handler):
        signal.signal(signal.SIGVTALRM, handler)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)

    yield start
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, before)


ENDLESS = np.zeros((1, 1_000_000, 4), np.float32), np.zeros((1, 2, 1_000_000), np.float32)


def test_workers_stand_still_during_a_handler_and_stop_when_it_raises(alarm):
    model = tolva.Model(suppressions(), tolva.Context(threads=2))
    used_by_others = []

    def handle(*_):
        time.sleep(0.05)  # What a thread has used is booked only once it sleeps.
        start = time.process_time() - time.thread_time()
        time.sleep(0.1)
        used_by_others.append(time.process_time() - time.thread_time() - start)
        raise KeyboardInterrupt

    alarm(handle)
    with pytest.raises(KeyboardInterrupt):
        model(*ENDLESS)
    assert used_by_others[0] < 0.01
    assert len(model(ENDLESS[0][:, :5], ENDLESS[1][..., :5])) == 10


def test_a_handler_may_run_the_model_that_it_interrupts(alarm):
    model = tolva.Model(suppressions(), tolva.Context(threads=2))

    def handle(*_):
        raise LookupError(len(model(ENDLESS[0][:, :50], ENDLESS[1][..., :50])))

    alarm(handle)
    with pytest.raises(LookupError, match="100"):
        model(*ENDLESS)


def test_a_timeout_reaches_steps_that_run_side_by_side():
    feed = {"x": np.zeros((1, 1, 1 << 20), np.float64)}
    text = "a = LpPool<kernel_shape=[65536]>(x)  b = AveragePool<kernel_shape=[65536]>(x)  y = Add(a, b)"
    model = tolva.Model(parse_model(text, feed), tolva.Context(threads=2, parallel=True))
    start = time.process_time()
    with pytest.raises(tolva.Stopped, match="timeout"):
        model.run(feed, timeout=0.01)
    assert time.process_time() - start < 1


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
@pytest.mark.switches_greenlets
def test_runs_that_end_out_of_order_give_the_thread_its_cores_back():
    allowed = os.sched_getaffinity(0)
    source, feed = node_model("Neg", [np.zeros(1, np.float32)])
    model = tolva.Model(source, tolva.Context(affinity=[max(allowed)]))
    first = greenlet.getcurrent()
    second = greenlet.greenlet(lambda: model.run(feed, after=lambda *_: first.switch()))
    model.run(feed, after=lambda *_: second.switch())
    second.switch()
    assert second.dead
    assert os.sched_getaffinity(0) == allowed
