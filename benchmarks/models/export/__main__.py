"""``python -m benchmarks.models.export RECIPE MODEL EXPORTER TARGET`` writes one ONNX file."""

import sys

import torch

from benchmarks.models.export.recipes import RECIPES, Export

# The first opset with LayerNormalization, and the oldest that the newer exporter writes.
TORCHSCRIPT_OPSET = 17
DYNAMO_OPSET = 18


class Positional(torch.nn.Module):
    """Gives both exporters the plainest signature: tensors in, a tuple of tensors out."""

    def __init__(self, export: Export):
        super().__init__()
        self.model = export.model
        self.call = export.call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def write(export: Export, exporter: str, target: str) -> None:
    if exporter == "dynamo":
        shapes = tuple(export.free_axes.get(name) for name in export.inputs)
        options = {"dynamo": True, "opset_version": DYNAMO_OPSET, "dynamic_shapes": (shapes,)}
    else:
        options = {"dynamo": False, "opset_version": TORCHSCRIPT_OPSET, "dynamic_axes": export.free_axes}
    torch.onnx.export(
        Positional(export).eval(),
        tuple(export.inputs.values()),
        target,
        input_names=list(export.inputs),
        output_names=export.outputs,
        external_data=False,
        **options,
    )


if __name__ == "__main__":
    recipe, model, exporter, target = sys.argv[1:]
    torch.manual_seed(0)
    with torch.no_grad():
        write(RECIPES[recipe](model), exporter, target)
