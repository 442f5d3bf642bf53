"""No architecture of the benchmark loses a fusion or a kernel, which would cost only time."""

import difflib

import pytest

import tolva
from benchmarks.models.cases import CASES
from tests.architectures.plans import ARCHITECTURES, EXPECTED, describe
from tests.support import assert_close, run_oracle


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_outputs_are_right_and_the_plan_is_as_expected(name):
    architecture = ARCHITECTURES[name]
    source, feed = architecture.write()
    model = tolva.Model(source, **architecture.options)
    for actual, wanted in zip(model.run(feed), run_oracle(source, feed), strict=True):
        assert_close(actual, wanted, architecture.tolerance)

    expected = (EXPECTED / f"{name}.txt").read_text().splitlines()
    changes = difflib.unified_diff(
        expected, describe(model, feed), f"expected/{name}.txt", "now", lineterm=""
    )
    if report := "\n".join(changes):
        pytest.fail(f"{report}\nIf that is better, run `python -m tests.architectures.plans`.", pytrace=False)


def test_every_benchmark_case_has_a_plan():
    assert set(CASES) <= set(ARCHITECTURES) == {path.stem for path in EXPECTED.iterdir()}
