"""What a layer can become."""

from collections import Counter
from dataclasses import dataclass

from tolva._tune.layers import Layer

_SCALE_AND_ZERO_BITS = 40


@dataclass(frozen=True, slots=True)
class Form:
    """`precision` and `weights` are those of `Model`. A `calibrated` layer is as `quantize` makes it.

    A `stepped` layer has its input smoothed by a step of its own.
    """

    precision: str | None = None
    weights: str | None = None
    calibrated: bool = False
    stepped: bool = False

    def __str__(self) -> str:
        weights = self.weights and f"{self.weights} weights"
        parts = (
            self.calibrated and "calibrated int8",
            self.precision,
            weights,
            self.stepped and "a smoothing step",
        )
        return " with ".join(part for part in parts if part) or "as it is"

    @property
    def has_16_bit_activations(self) -> bool:
        return self.precision in ("float16", "bfloat16")

    @property
    def has_narrow_activations(self) -> bool:
        """Then a neighbour in another form costs a conversion."""
        return self.calibrated or self.has_16_bit_activations

    @property
    def is_integer(self) -> bool:
        return self.calibrated or self.precision == "int8" or (self.weights or "").startswith("int")

    @property
    def is_in_onnx(self) -> bool:
        """ONNX has no word for the precision that an engine computes in."""
        return self.precision is None

    def suits(self, layer: Layer, is_for_size: bool) -> bool:
        """A lookup reads a few rows, so a narrow table has an error and saves no time."""
        if is_for_size or self.precision is None or self.weights:
            return bool(layer.weight_shapes) and (
                layer.type != "Gather" or (is_for_size and not self.calibrated)
            )
        return layer.type != "Gather"

    @property
    def bits(self) -> float:
        """About how many a weight takes."""
        name, _, block = (self.weights or self.precision or "int8").partition(":")
        if not name.startswith("int"):
            return 16
        usual = 256 if self.weights is None else 32 if name == "int4" else 64
        return int(name[3:]) + (0 if self.calibrated else _SCALE_AND_ZERO_BITS / int(block or usual))


Plan = tuple[Form, ...]  # One for each layer.

AS_IT_IS = Form()
INT8 = Form("int8")
CALIBRATED = Form(calibrated=True)

FOR_SPEED = (INT8, CALIBRATED, Form("bfloat16"), Form("float16"))
# Worth trying for speed only where a model waits for its weights, as one that decodes a token does.
FOR_BANDWIDTH = (Form("int8", "int4"), *(Form(weights=name) for name in ("float16", "int8", "int4")))
# More exact than INT8, and a little slower. Activations are rounded in the blocks of the weights.
NEAR_INT8 = (Form("int8", "int8:64"), Form("int8", stepped=True), Form("int8", "int8:64", stepped=True))
FOR_TABLES = (INT8, Form(weights="float16"))
FOR_SIZE = (
    CALIBRATED,
    *(Form(weights=name) for name in ("float16", "int8", "int8:256", "int4", "int4:128")),
)


def summary(plan: Plan) -> str:
    """Such as "40 int8 + 3 bfloat16"."""
    counts = Counter(form for form in plan if form != AS_IT_IS).most_common()
    return " + ".join(f"{count} {form}" for form, count in counts) or str(AS_IT_IS)
