"""Symbols reach every tensor of real transformers."""

import pytest

import tolva
from benchmarks.models.cases import CASES


@pytest.mark.parametrize("case", ["minilm_short", pytest.param("gpt2", marks=pytest.mark.all_models)])
def test_every_size_has_a_name(case):
    infos = tolva.load(CASES[case].model()).infer_shapes()
    assert [name for name, info in infos.items() if info.shape is None or -1 in info.shape] == []
