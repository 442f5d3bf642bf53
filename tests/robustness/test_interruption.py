"""A timeout ends every operator promptly, and leaves nothing behind. Ctrl-C is found by the same polls."""

import contextlib
import time

import pytest

import tolva
from tests.robustness.long_operators import CASES, NO_CASE
from tolva import _core

EVERY_CASE = [pytest.param(case, id=f"{op}-{place}") for op in CASES for place, case in enumerate(CASES[op])]
# Of the processor's time, so a busy machine does not count. Left alone, the cases take up to minutes.
SECONDS_PAST_THE_TIMEOUT = 0.1


def test_every_operator_has_a_long_case_or_a_reason():
    registered = {_core.describe_op(handle)[0] for handle in _core.list_ops()}
    assert sorted([*CASES, *NO_CASE]) == sorted(registered)


def seconds_past_the_timeout(case, timeout=0.005):
    source, feed = case(1 << 28)
    model = tolva.Model(source, tolva.Context(threads=1))
    start = time.thread_time()
    with pytest.raises(tolva.Stopped):
        model.run(feed, timeout=timeout)
    return time.thread_time() - start - timeout


@pytest.mark.measures_memory
@pytest.mark.parametrize("case", EVERY_CASE)
def test_a_timeout_ends_a_long_operator(case):
    # A missing poll is late with every new model. A virtual machine is late now and then: what its host
    # spends on providing a page counts as this thread's time.
    assert any(seconds_past_the_timeout(case) < SECONDS_PAST_THE_TIMEOUT for _ in range(3))


def test_an_interrupted_operator_leaks_nothing_and_reads_nothing_unwritten(live_blocks):
    context = tolva.Context(threads=2, allocator=(pool := tolva.Allocator()))
    before = live_blocks()
    for parameter in EVERY_CASE:
        source, feed = parameter.values[0](1 << 21)
        with tolva.Model(source, context) as model:
            for timeout in (0, 0.002, 0):  # While planning, midway, and at the kernel's first poll.
                with contextlib.suppress(tolva.Stopped):
                    model.run(feed, timeout=timeout)
        assert pool.in_use == 0, parameter.id
    del model
    pool.trim()
    assert live_blocks() == before
