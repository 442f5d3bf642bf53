"""The one published model that every `make test` runs."""

from benchmarks.models.cases import CASES
from tests.models.oracle import check


def test_minilm_takes_any_batch_and_length(run_tolva):
    sizes = [
        {"batch": 1, "length": 16},
        {"batch": 3, "length": 37, "padded": True},
        {"batch": 1, "length": 3},
        {"batch": 2, "length": 128, "padded": True},
        {"batch": 1, "length": 16},
    ]
    check(run_tolva, CASES["minilm_short"], sizes)
