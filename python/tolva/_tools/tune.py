"""Finding the precision plan that puts the most work in 16 bits within an error.

The nodes are divided into layers, which change precision together so that fusions survive. Layers that see
values too large for the type stay in float32. Each other layer is narrowed alone, to measure its sensitivity,
and they are then admitted in order of error for work. Errors do not simply add up, so every plan that is
accepted has been run on all the samples.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tolva import _core
from tolva._base.errors import ConfigError, InputError, RunError, ShapeError
from tolva._base.log import logger
from tolva._base.progress import Progress
from tolva._runtime.context import Context
from tolva._runtime.model import Model
from tolva._runtime.plan import Step
from tolva._runtime.precision import dtype_name, precision_options
from tolva._tools.difference import Tolerance, is_inexact, measure
from tolva._tools.samples import as_feeds
from tolva._tools.tuning import EVERYTHING_ELSE, Layer, Tuning

_LARGEST = {"float16": 65504.0, "bfloat16": 3.3895313892515355e38}
_PRODUCTS = {"Conv", "ConvTranspose", "MatMul", "Gemm"}
_ATTACHED_TO_PRODUCT = {*_PRODUCTS, "Add", "BatchNormalization", "Clip", "Pad", "Relu", "Reshape"}
# Such steps compute nothing, and follow the type of their inputs.
_FREE_KERNELS = {"view", "copy", "settled by shapes", "Concat"}
# Layers that get a second chance, after the longest run of the best ones has been found.
_LATE_TRIALS = 16


def _exceeds(value: Any, largest: float) -> bool:
    if not isinstance(value, np.ndarray) or not is_inexact(value.dtype) or value.itemsize < 2:
        return False
    with np.errstate(invalid="ignore"):
        magnitudes = np.abs(value)
        return not float(magnitudes.max(initial=0)) <= largest and bool(
            np.isfinite(magnitudes[magnitudes.astype(np.float64) > largest]).any()
        )


def _is_all_nan(value: Any) -> bool:
    is_float = isinstance(value, np.ndarray) and is_inexact(value.dtype)
    return is_float and value.size > 0 and bool(np.isnan(value).all())


def _survey(model: Model, feeds: list[Any], largest: float) -> tuple[dict[str, Step], dict[str, None]]:
    """Each node's own step, and in order the nodes that read or write a number past `largest`."""
    overflows: dict[str, None] = {}

    def look(inputs: list[Any], outputs: list[Any], step: Step) -> None:
        if step.name not in overflows and any(_exceeds(value, largest) for value in (*inputs, *outputs)):
            overflows[step.name] = None

    for feed in feeds:
        model.run(feed, after=look)
    return {step.name: step for step in model.plan}, overflows


def _split_at_products(nodes: list[str], alone: Mapping[str, Step]) -> Iterator[list[str]]:
    """A step may hold a chain of convolutions, or several projections. Each is a layer."""
    starts = [index for index, node in enumerate(nodes) if alone[node].type in _PRODUCTS][1:]
    for begin, end in itertools.pairwise([0, *starts, len(nodes)]):
        yield nodes[begin:end]


def _set_apart(
    nodes: list[str], step: Step, alone: Mapping[str, Step], wide: Mapping[str, None]
) -> list[list[str]]:
    """Separates what overflows from what does not, but tears no fused function apart."""
    if wide.keys().isdisjoint(nodes):
        return [nodes]
    if step.type == "FusedElementwise":
        return [list(run) for _, run in itertools.groupby(nodes, wide.__contains__)]
    head = list(
        itertools.takewhile(lambda node: node not in wide and alone[node].type in _ATTACHED_TO_PRODUCT, nodes)
    )
    return [head, nodes[len(head) :]] if any(alone[node].type in _PRODUCTS for node in head) else [nodes]


def _find_layers(
    steps: Iterable[Step], alone: Mapping[str, Step], wide: Mapping[str, None]
) -> Iterator[Layer]:
    seen: set[str] = set()
    for step in steps:
        nodes = [node for node in step.nodes if node in alone and node not in seen]
        seen.update(nodes)
        computes = step.dtype is not None and is_inexact(step.dtype) and step.kernel not in _FREE_KERNELS
        if (
            not nodes
            or step.type in ("If", "Loop", "Scan")
            or (not computes and wide.keys().isdisjoint(nodes))
        ):
            continue
        attends = "Attention" in step.type
        for chained in [nodes] if attends else _split_at_products(nodes, alone):
            for part in _set_apart(chained, step, alone, wide) if not attends else [chained]:
                overflows = not wide.keys().isdisjoint(part)
                # Attention holds no weights and reads its cache in place, so 16 bits would only add copies.
                if overflows or not attends:
                    name = max(part, key=lambda node: alone[node].flops)
                    flops = sum(alone[node].flops for node in part)
                    yield Layer(name, tuple(part), flops, math.inf if overflows else 0.0, overflows)
    yield Layer(EVERYTHING_ELSE, (EVERYTHING_ELSE,), 0.0, 0.0, False)


class _Trials:
    """Runs plans on the samples."""

    def __init__(self, source: object, context: Context | None, feeds: list[Any], dtype: str) -> None:
        self.source = source
        self.context = context
        self.feeds = feeds
        self.dtype = dtype
        with Model(source, context, precision={}) as model:
            self.expected = [list(model.run(feed)) for feed in feeds]
            self.steps = model.plan.steps
        for index, outputs in enumerate(self.expected):
            if outputs and all(map(_is_all_nan, outputs)):
                raise InputError(
                    f"sample {index} gives only NaN as the model is, so no error can be measured"
                )

    def plan(self, layers: Iterable[Layer], narrow: Iterable[Layer]) -> dict[str, str]:
        narrowed = {layer.name for layer in narrow}
        return {
            node: self.dtype if layer.name in narrowed else "float32"
            for layer in layers
            for node in layer.nodes
        }

    def error(self, precision: Mapping[str, str], give_up_above: float = math.inf) -> float:
        worst = 0.0
        with Model(self.source, self.context, precision=precision) as model:
            for feed, expected in zip(self.feeds, self.expected, strict=True):
                try:
                    actual = list(model.run(feed))
                except (RunError, ShapeError):  # Rounding has changed an index or a size.
                    return math.inf
                worst = max(worst, measure(actual, expected, Tolerance(math.inf, math.inf, 0))[1])
                if worst > give_up_above or worst == math.inf:
                    break
        return worst


def _search(trials: _Trials, layers: list[Layer], max_error: float) -> tuple[list[Layer], float]:
    """The layers to narrow and their error together, which is infinite if no plan was good enough."""
    usable = [layer for layer in layers if layer.error <= max_error]
    usable.sort(key=lambda layer: layer.error**2 / max(layer.flops, 1))
    best: tuple[list[Layer], float] = ([], math.inf)

    def accepts(narrow: list[Layer]) -> bool:
        nonlocal best
        error = trials.error(trials.plan(layers, narrow), max_error)
        best = (narrow, error) if error <= max_error else best
        return error <= max_error

    if accepts(usable) or not accepts([]):
        return best
    good, bad = 0, len(usable)
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if accepts(usable[:middle]) else (good, middle)
    # Independent errors add in squares. Twice that room is allowed for, since some cancel.
    hopeful = [layer for layer in usable[bad:] if layer.error**2 <= 2 * (max_error**2 - best[1] ** 2)]
    for layer in sorted(hopeful, key=lambda layer: -layer.flops)[:_LATE_TRIALS]:
        accepts([*best[0], layer])
    return best


def tune_precision(
    source: object,
    samples: Iterable[Any],
    *,
    max_error: float = 1e-2,
    dtype: str = "float16",
    context: Context | None = None,
    progress: bool = True,
) -> Tuning:
    """Finds which nodes can compute in `dtype`, "float16" or "bfloat16", on a list of real feeds.

    The error is the relative L2 distance from the model's own results, for the worst output and sample.
    `progress` shows on a terminal; each stage is logged in any case.
    """
    dtype = dtype_name(dtype)
    if dtype not in _LARGEST:
        raise ConfigError(f"dtype must be 'float16' or 'bfloat16', not {dtype!r}")
    if not isinstance(max_error, int | float | np.floating) or not 0 <= max_error < math.inf:
        raise ConfigError(f"max_error must be a number of at least 0, not {max_error!r}")
    feeds = as_feeds(samples)
    line = Progress("")

    def announce(stage: str) -> None:
        line.stage = stage
        logger.info("tuning: %s", stage)

    with line if progress else contextlib.nullcontext():
        announce("running the model as it is")
        source = _core.derive(source, **precision_options({}, None))
        trials = _Trials(source, context, feeds, dtype)
        announce("looking for overflows")
        with Model(source, context, precision={}, optimize=False) as model:
            alone, overflows = _survey(model, feeds, _LARGEST[dtype])
        layers = list(_find_layers(trials.steps, alone, overflows))
        for index, layer in enumerate(layers):
            announce(f"measuring layer {index + 1} of {len(layers)}")
            if not layer.overflows:
                layers[index] = replace(layer, error=trials.error(trials.plan(layers, [layer])))
        announce("searching for a plan")
        narrow, error = _search(trials, layers, max_error)
    # A model that is not float32 may need its own types, which the empty plan leaves it.
    precision, error = (trials.plan(layers, narrow), error) if error <= max_error else ({}, 0.0)
    return Tuning(precision, error, max_error, dtype, tuple(layers), tuple(overflows))
