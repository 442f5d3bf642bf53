"""Finding the precision plan that puts the most work in 16 bits within an error.

This is the search of `tune`, with one form and with arithmetic in place of time. Its layers are finer, and
the sensitivity of each is measured alone. Those that see values too large for the type stay in float32.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tolva import _core
from tolva._base.errors import ConfigError
from tolva._runtime.context import Context
from tolva._runtime.model import Model
from tolva._runtime.plan import Step
from tolva._runtime.precision import dtype_name, precision_options
from tolva._tools.difference import is_inexact
from tolva._tools.samples import as_feeds
from tolva._tune import timing
from tolva._tune.judge import Judge, Verdict, check_budget, run_samples
from tolva._tune.search import Option, search
from tolva._tune.stages import stages_of
from tolva._tune.tuning import EVERYTHING_ELSE, Layer, Tuning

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


def _options(layer: Layer, dtype: str, max_error: float) -> list[Option[str]]:
    wide = Option("float32", max(layer.flops, 1), 0)
    return [wide, Option(dtype, 0, layer.error**2)] if layer.error <= max_error else [wide]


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
    `progress` shows on a terminal; each stage is logged in any case. The plan may be no faster than the
    model, as the result's `speedup` tells: for speed, use `tune`.
    """
    dtype = dtype_name(dtype)
    if dtype not in _LARGEST:
        raise ConfigError(f"dtype must be 'float16' or 'bfloat16', not {dtype!r}")
    max_error = check_budget(max_error)
    feeds = as_feeds(samples)
    with stages_of("tuning", progress) as stages:
        stages.begin("running the model as it is")
        source = _core.derive(source, **precision_options({}, None))
        original = Model(source, context, precision={})
        judge = Judge(run_samples(original, feeds), max_error)
        stages.begin("looking for overflows")
        with Model(source, context, precision={}, optimize=False) as model:
            alone, overflows = _survey(model, feeds, _LARGEST[dtype])
        layers = list(_find_layers(original.plan.steps, alone, overflows))

        def rules(plan: Iterable[str]) -> dict[str, str]:
            return {node: own for layer, own in zip(layers, plan, strict=True) for node in layer.nodes}

        def trial(plan: Iterable[str]) -> Verdict:
            with Model(source, context, precision=rules(plan)) as model:
                return judge.verdict(model)

        for index, layer in enumerate(stages.count("measuring layers", layers)):
            if not layer.overflows:
                plan = [dtype if other is layer else "float32" for other in layers]
                with Model(source, context, precision=rules(plan)) as model:
                    layers[index] = replace(layer, error=judge.error(model))
        stages.begin("searching for a plan")
        options = [_options(layer, dtype, max_error) for layer in layers]
        found = search(options, trial, max_error, late_trials=_LATE_TRIALS)
        # A model that is not float32 may need its own types, which the empty plan leaves it.
        precision, error = (rules(found[0]), found[1].error) if found else ({}, 0.0)
        stages.begin("timing the plan")
        with original, Model(source, context, precision=precision) as model:
            before, after = timing.race([original, model], feeds[:1])
    return Tuning(precision, error, max_error, dtype, tuple(layers), tuple(overflows), before / after)
