import pytest

from benchmarks.suites import libraries


@pytest.mark.all_models
@pytest.mark.parametrize("library", libraries.LIBRARIES)
def test_a_library_gives_the_same_results_on_tolva(library):
    same, difference, *_ = libraries.compare(library, 1, libraries.prepare())
    assert same
    assert difference < 1e-3
