"""The default tolerances pass real models in every precision, and fail their mutants. `-s` lists those."""

import pytest

import tolva
from benchmarks.models.cases import CASES
from pytest_tolva._golden import Golden
from tests.mutations import check_mutants, shuffle_embedding

pytestmark = pytest.mark.all_models

SIZES = {
    "resnet18": {},
    "minilm_short": {},
    "magika": {},
    "ocr_det": {"height": 160, "width": 224},
    "ocr_rec": {"width": 160},
}


@pytest.mark.parametrize("name", SIZES)
def test_mutants_are_caught(name):
    case = CASES[name].resized(**SIZES[name]) if SIZES[name] else CASES[name]
    verdicts = check_mutants(case.model(), case.feed())
    assert sum(verdict.is_broken for verdict in verdicts) >= 2


def test_made_up_tokens_find_a_shuffled_embedding(tmp_path):
    path = CASES["minilm_short"].model()
    Golden(tmp_path, "test", tolva.Context(), update=True)(path)
    with pytest.raises(AssertionError, match="word_embeddings"):
        Golden(tmp_path, "test", tolva.Context(), update=False)(shuffle_embedding(tolva.load(path)))
