import pytest

from benchmarks.harness.accuracy import worst_error
from benchmarks.harness.reference import load_outputs, reference_for
from benchmarks.models.cases import CASES
from tests.models.oracle import check

pytestmark = pytest.mark.all_models

DECODER_SIZES = [
    {"batch": 1, "past": 0, "length": 9},
    {"batch": 1, "past": 9, "length": 1},
    {"batch": 3, "past": 5, "length": 4},
    {"batch": 2, "past": 33, "length": 1},
    {"batch": 2, "past": 0, "length": 70},
]
# Besides the benchmark's own.
OTHER_SIZES = {
    "resnet18": [{"batch": 3}],
    "mobilenetv2": [{"batch": 2}],
    "mobilenetv3": [{"batch": 2}],
    "efficientnet_b0": [{"batch": 2}],
    "ocr_det": [{"height": 96, "width": 352}, {"height": 480, "width": 224}],
    "ocr_rec": [{"batch": 3, "width": 200}, {"width": 731}],
    "minilm_batch": [{"batch": 1, "length": 512}, {"batch": 17, "length": 9, "padded": True}],
    "gpt2": DECODER_SIZES,
    "smollm2": DECODER_SIZES,
}


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.float_twin])
def test_a_float_model_matches_onnxruntime(name, run_tolva):
    check(run_tolva, CASES[name], [{}, *OTHER_SIZES.get(name, [])])


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.float_twin])
def test_a_quantised_model_is_as_near_to_float_as_in_onnxruntime(name, run_tolva):
    case = CASES[name]
    reference = reference_for(case)
    (actual,) = run_tolva(case.model(), [case.feed()])
    assert worst_error(actual, load_outputs(reference.outputs)) <= reference.tolerance
