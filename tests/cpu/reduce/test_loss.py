import numpy as np
import pytest

import tolva
from tests.support import check_node, random, run_node


@pytest.mark.parametrize(
    ("op", "outputs"), [("NegativeLogLikelihoodLoss", 1), ("SoftmaxCrossEntropyLoss", 2)]
)
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("shape", [(40, 33), (3, 5, 9, 11)])
def test_weighted_losses_skip_the_ignored_label(op, outputs, reduction, shape):
    labels = np.random.default_rng(0).integers(-1, shape[1], (shape[0], *shape[2:]))
    inputs = [random(*shape), labels, np.abs(random(shape[1]))]
    check_node(op, inputs, oracle="onnx", outputs=outputs, reduction=reduction, ignore_index=-1)


def test_a_label_that_is_no_class_is_refused():
    with pytest.raises(tolva.RunError, match="a label is 3, but there are 3 classes"):
        run_node("SoftmaxCrossEntropyLoss", [random(2, 3), np.int32([0, 3])])
