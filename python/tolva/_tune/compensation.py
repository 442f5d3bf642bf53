"""Rounding a convolution's weights so that their errors cancel on real inputs.

Neighbouring pixels and channels are much alike. So what rounding adds to one weight can be taken from the
weights that are still to be rounded, in the proportions that the inputs' correlations give. This is the
method of GPTQ, in the form that needs only a Cholesky factor. Correlations are kept within blocks of weights,
which bounds the cost.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tolva._runtime.model import Model
from tolva._tune.calibration import activations
from tolva._tune.products import Array, Product
from tolva._tune.stages import Stages

_BLOCK = 288  # Weights, or one channel's if those are more.
_PATCHES = 4096  # From all samples together.
_LARGEST_WINDOW = 1024
_PANEL = 32  # Earlier panels' errors are applied in one matrix product.
# Correlations are trusted less where few patches show them: the diagonal grows by this share of itself.
_LEAST_DOUBT, _DOUBT_PER_WEIGHT = 0.01, 0.5


class Correlations:
    """Of the inputs that one convolution's weights meet."""

    def __init__(self, product: Product) -> None:
        _, channels, *self._window = product.values.shape
        self._groups = product.node.attrs["group"]
        self._dilations = product.node.attrs.get("dilations") or [1] * len(self._window)
        taps = math.prod(self._window)
        self._blocks = math.ceil(channels / max(_BLOCK // taps, 1))  # In each group.
        self._width = math.ceil(channels / self._blocks) * taps
        self._sums = np.zeros((self._groups * self._blocks, self._width, self._width), np.float32)
        self._count = 0

    def _in_blocks(self, lines: Array) -> Array:
        """From (groups, lines, depth) to (blocks of all groups, width, lines)."""
        spare = self._blocks * self._width - lines.shape[2]
        padded = np.pad(lines.transpose(0, 2, 1), ((0, 0), (0, spare), (0, 0)))
        return np.ascontiguousarray(padded).reshape(len(self._sums), self._width, lines.shape[1])

    def add(self, images: Array, most: int, random: np.random.Generator) -> None:
        spans = [(size - 1) * step + 1 for size, step in zip(self._window, self._dilations, strict=True)]
        padded = np.pad(images, [(0, 0), (0, 0), *((span // 2, span // 2) for span in spans)])
        windows = sliding_window_view(padded, spans, tuple(range(2, images.ndim)))
        taps: Any = (..., *(slice(None, None, step) for step in self._dilations))
        windows = np.moveaxis(windows[taps], 1, len(spans) + 1)
        places = windows.shape[: len(spans) + 1]
        chosen = random.choice(math.prod(places), min(most, math.prod(places)), replace=False)
        patches = windows[np.unravel_index(chosen, places)].reshape(len(chosen), self._groups, -1)
        blocks = self._in_blocks(patches.transpose(1, 0, 2))
        with np.errstate(all="ignore"):
            self._sums += blocks @ blocks.transpose(0, 2, 1)
        self._count += len(chosen)

    def _feedback(self) -> Array:
        """Row j has the share of each earlier weight's error that weight j makes up for."""
        sums = np.nan_to_num(self._sums.astype(np.float64), posinf=0, neginf=0)
        diagonal = np.einsum("bii->bi", sums)
        doubt = _LEAST_DOUBT + _DOUBT_PER_WEIGHT * self._width / max(self._count, 1)
        diagonal += doubt * diagonal + _LEAST_DOUBT * diagonal.mean(1, keepdims=True) + 1e-30
        upper = np.linalg.cholesky(sums[:, ::-1, ::-1])[:, ::-1, ::-1]
        return np.ascontiguousarray(
            (upper / np.einsum("bii->bi", upper)[:, None]).transpose(0, 2, 1), np.float32
        )

    def round(self, steps: Array, largest: int) -> Array:
        """The integers for a filter that is given in steps of its scales."""
        try:
            feedback = self._feedback()
        except np.linalg.LinAlgError:  # Inputs that were not finite have left no correlations.
            return np.asarray(np.rint(steps))
        exact = self._in_blocks(steps.reshape(self._groups, len(steps) // self._groups, -1))
        rounded, errors = np.empty_like(exact), np.empty_like(exact)
        for first in range(0, self._width, _PANEL):
            panel = slice(first, first + _PANEL)
            wanted = exact[:, panel] + feedback[:, panel, :first] @ errors[:, :first]
            for row in range(first, first + wanted.shape[1]):
                recent = feedback[:, row, None, first:row] @ errors[:, first:row]
                rounded[:, row] = np.rint(wanted[:, row - first] + recent[:, 0]).clip(-largest, largest)
                errors[:, row] = exact[:, row] - rounded[:, row]
        by_group = rounded.reshape(self._groups, -1, exact.shape[2])[:, : steps[0].size]
        return by_group.transpose(0, 2, 1).reshape(steps.shape)


def correlate(
    model: Model, products: Sequence[Product], feeds: Sequence[Any], stages: Stages
) -> dict[str, Correlations]:
    """For each convolution among the products, by its name."""
    readers: dict[str, dict[str, Correlations]] = {}
    for product in products:
        if product.node.type == "Conv" and product.values[0, 0].size <= _LARGEST_WINDOW:
            readers.setdefault(product.data.name, {})[product.node.name] = Correlations(product)
    random = np.random.default_rng(0)
    for name, images in activations(model, list(readers), feeds, "correlations", stages):
        for own in readers[name].values() if images.size else ():
            own.add(images, math.ceil(_PATCHES / len(feeds)), random)
    return {name: own for some in readers.values() for name, own in some.items()}
