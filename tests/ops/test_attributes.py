"""Zero, empty and other edge values of attributes give ONNX Runtime's result, or are refused."""

import numpy as np
import pytest

import tolva
from tests.support import check_node, node_model, random, run_node, run_oracle

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent_inputs(op):
    return [random(3, 2, 4), random(1, GATES[op] * 5, 4), random(1, GATES[op] * 5, 5)]


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("clip", [0.0, -1.0])
def test_a_clip_that_would_leave_nothing_is_none(op, clip):
    unclipped = run_oracle(*node_model(op, recurrent_inputs(op), hidden_size=5))
    check_node(op, recurrent_inputs(op), hidden_size=5, clip=clip, expected=unclipped)


def test_a_negative_clip_is_none_for_a_plain_cell():
    check_node("RNN", recurrent_inputs("RNN"), hidden_size=5, clip=-1.0)


def test_so_it_is_in_a_quantized_lstm():
    weights = [np.ones((1, size, 20), np.int8) for size in (4, 5)]
    inputs = [random(3, 2, 4), *weights, *[None] * 5, *[np.float32([0.1]), np.int8([0])] * 2]
    options = {"hidden_size": 5, "domain": "com.microsoft", "opset": 1}
    unclipped = run_node("DynamicQuantizeLSTM", inputs, **options)
    assert unclipped[0].any()
    check_node("DynamicQuantizeLSTM", inputs, clip=0.0, expected=unclipped, **options)


@pytest.mark.parametrize("function", ["Affine", "ScaledTanh", "ThresholdedRelu"])
def test_activations_whose_defaults_are_disputed_need_their_parameters(function):
    options = {"hidden_size": 5, "activations": [function]}
    with pytest.raises(tolva.ModelError, match=f"{function} needs its value in activation_alpha"):
        run_node("RNN", recurrent_inputs("RNN"), **options)
    check_node("RNN", recurrent_inputs("RNN"), activation_alpha=[0.5], activation_beta=[0.2], **options)


@pytest.mark.parametrize(
    ("op", "more", "flag"),
    [
        ("ReduceSum", [], "keepdims"),
        ("ReduceMax", [], "noop_with_empty_axes"),
        ("ArgMax", [], "keepdims"),
        ("MaxPool", [], "ceil_mode"),
        ("TopK", [np.array([2])], "largest"),
        ("Unique", [], "sorted"),
        ("CumSum", [np.array(0)], "reverse"),
        ("Reshape", [np.array([0, -1])], "allowzero"),
        ("Attention", [random(1, 2, 3, 4)] * 2, "is_causal"),
    ],
)
def test_a_flag_is_zero_or_one(op, more, flag):
    """Some engines take any other number for true, and ONNX Runtime takes it for false."""
    options = {"MaxPool": {"kernel_shape": [2, 2]}, "TopK": {"outputs": 2}}.get(op, {})
    with pytest.raises(tolva.ModelError, match=f"'{flag}'.*0, 1"):
        run_node(op, [random(1, 2, 3, 4), *more], opset=23, **options, **{flag: 2})


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_auto_pad_overrules_pads_in_a_convolution_as_in_pooling(op):
    inputs = [random(1, 1, 8), random(1, 1, 3)]
    valid = run_oracle(*node_model(op, inputs, auto_pad="VALID"))
    check_node(op, inputs, auto_pad="VALID", pads=[1, 1], expected=valid)
    assert run_node(op, inputs, auto_pad="SAME_UPPER", pads=[0, 0])[0].shape == (1, 1, 8)


def test_squeeze_takes_an_empty_list_of_axes_for_none():
    check_node("Squeeze", [random(1, 3, 1), np.array([], np.int64)], constant=[1])


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
def test_a_linear_classifier_with_one_score_for_two_classes(transform):
    weights = {"coefficients": [0.3, -0.2], "intercepts": [0.1], "classlabels_ints": [4, 7]}
    options = {"post_transform": transform, "outputs": 2, "domain": "ai.onnx.ml", "opset": 1}
    check_node("LinearClassifier", [random(20, 2)], **weights, **options)


def test_a_locale_is_refused_if_it_would_change_the_result():
    words, options = [np.array(["i"], object)], {"case_change_action": "UPPER"}
    assert run_node("StringNormalizer", words, locale="de_DE.UTF-8", **options)[0].tolist() == ["I"]
    with pytest.raises(tolva.UnsupportedError, match="tr_TR"):
        run_node("StringNormalizer", words, locale="tr_TR.UTF-8", **options)


def test_an_embedding_counts_only_the_ones_of_its_mask():
    inputs = [np.int32([[1, 2, 3]]), None, random(5, 4), random(6, 4), None, random(4), random(4)]
    check_node(
        "EmbedLayerNormalization",
        [*inputs, np.int32([[2, 1, 0]])],
        outputs=2,
        domain="com.microsoft",
        opset=1,
    )
