"""Making a model faster or smaller within an error.

Every candidate is judged against the source's own results. The best few are saved, loaded again and measured
side by side with the source, so that the report is about the very file that the user gets.
"""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tolva import _core
from tolva._base.errors import ConfigError
from tolva._base.text import suggestion
from tolva._graph.graph import load
from tolva._runtime.context import Context
from tolva._runtime.feed import by_name
from tolva._runtime.model import Model
from tolva._runtime.precision import precision_options
from tolva._tools.samples import as_feeds
from tolva._tune import timing
from tolva._tune.candidates import Base, Recipe, Workshop, node_names, precision_rules
from tolva._tune.forms import AS_IT_IS, INT8, Plan
from tolva._tune.judge import Judge, Metric, Sample, check_budget, hold_back, run_samples
from tolva._tune.layers import Layer, find_layers
from tolva._tune.products import Array
from tolva._tune.stages import stages_of
from tolva._tune.surveys import Finalist, Surveyor
from tolva._tune.tuned import Tuned, TunedLayer
from tolva._tune.tuner import Tuner

_GOALS = ("speed", "size")

_MOST_FINALISTS = 3
# A smaller gain may be noise, and is not worth an error.
_LEAST_SPEEDUP = 1.05
# Layers are ranked on samples that have this many results together, if so few samples have them.
_PROBED_RESULTS = 20_000
_PROBES = 2, 4


class _Entry(NamedTuple):
    """A saved model. The source is no finalist."""

    finalist: Finalist | None
    contents: bytes
    error: float
    seconds: float = math.nan


def _check_options(goal: Any, metric: Any) -> None:
    if goal not in _GOALS:
        raise ConfigError(f"goal is 'speed' or 'size', not {goal!r}{suggestion(goal, _GOALS)}")
    if metric is not None and not callable(metric):
        raise ConfigError(f"metric is a function of (reference_outputs, outputs), not {metric!r}")


def _size(sample: Sample) -> int:
    values = sample.feed.values() if hasattr(sample.feed, "values") else sample.feed
    return sum(math.prod(getattr(value, "shape", ())) for value in values)


def _typical_feeds(samples: Sequence[Sample]) -> list[Any]:
    """That of the median size first, and then the quartiles if they differ from it."""
    ranked = sorted(samples, key=_size)
    chosen = [ranked[len(ranked) * quarter // 4] for quarter in (2, 1, 3)]
    return [sample.feed for sample in {_size(sample): sample for sample in chosen}.values()]


def _probes(samples: Sequence[Sample]) -> Sequence[Sample]:
    least, most = _PROBES
    results = min((value.size for value in samples[0].expected if isinstance(value, np.ndarray)), default=0)
    return samples[: min(max(least, math.ceil(_PROBED_RESULTS / max(results, 1))), most)]


def _choose(
    original: Model, source: _Entry, tuner: Tuner, judge: Judge, feeds: list[Any], goal: str
) -> tuple[_Entry, _Entry]:
    """The source and the winner, with their times."""
    entries, models = [source], [original]
    with contextlib.ExitStack() as stack:
        for found in sorted(tuner.finalists, key=lambda finalist: finalist.cost):
            if len(entries) > (_MOST_FINALISTS if goal == "speed" else 1):
                break
            finalist = tuner.with_narrow_tables(found)
            contents = finalist.base.recipe(finalist.plan).saved()
            model = stack.enter_context(Model(contents, original.context))
            if (error := judge.error(model)) <= judge.max_error:
                entries.append(_Entry(finalist, contents, error))
                models.append(model)
        times = timing.race(models, feeds)
    source, *others = (entry._replace(seconds=own) for entry, own in zip(entries, times, strict=True))
    if goal == "size":
        return source, min((source, *others), key=lambda entry: len(entry.contents))
    faster = [entry for entry in others if entry.seconds * _LEAST_SPEEDUP <= source.seconds]
    return source, min(faster, key=lambda entry: entry.seconds, default=source)


def _report_layers(
    layers: Sequence[Layer], seconds: Array, finalist: Finalist | None
) -> Iterable[TunedLayer]:
    for index, layer in enumerate(layers):
        form, before = finalist.plan[index] if finalist else AS_IT_IS, float(seconds[index])
        is_smoothed = finalist and form.is_integer and not finalist.base.products.isdisjoint(layer.heavy)
        after = float(finalist.seconds[index]) if finalist else before
        label = f"{form}, smoothed" if is_smoothed else str(form)
        yield TunedLayer(layer.name, layer.type, tuple(layer.nodes), label, before, after)


def _note_on_samples(count: int, calibration: Sequence[Sample], held_back: Sequence[Sample]) -> str:
    if not calibration:
        return "one input is too few to calibrate on, and makes the error a guess: give more samples"
    if count == 1:
        return "half of the batch was held back from calibration"
    return f"{len(held_back)} of {count} samples were held back from calibration"


def _notes_on_metric(judge: Judge) -> Iterable[str]:
    if judge.source_error == math.inf:
        yield "the metric is NaN or infinite for the source itself"
    elif judge.source_error > judge.max_error:
        yield "the metric is over max_error for the source itself: it must be a loss, where less is better"


def _narrow_weights(layers: Sequence[Layer], plan: Plan) -> frozenset[str]:
    pairs = zip(layers, plan, strict=False)
    return frozenset(name for layer, form in pairs if form.weights for name in layer.weight_names)


def tune(
    source: object,
    samples: Iterable[Any],
    *,
    max_error: float = 1e-2,
    metric: Metric | None = None,
    goal: str = "speed",
    onnx: bool = False,
    context: Context | None = None,
    progress: bool = True,
) -> Tuned:
    """The fastest form of a model, or with `goal="size"` the smallest, whose error stays within `max_error`.

    `samples` is a list of real feeds. The error is the relative L2 distance from the source's results, for
    the worst output and sample; `metric(reference_outputs, outputs)` replaces it with your own loss for one
    sample. Time is measured in `context`. With `onnx`, only forms that an ONNX file can hold are tried.
    `progress` shows on a terminal; each stage is logged in any case.
    """
    max_error = check_budget(max_error)
    _check_options(goal, metric)
    feeds = as_feeds(samples)
    if isinstance(source, Model):
        context = context or source.context
        source = _core.derive(source._native, shapes=source._native.shapes)
    source = _core.derive(source)
    with stages_of("tuning", progress) as stages, Model(source, context) as original:
        stages.begin("running the model as it is")
        given = run_samples(original, feeds)
        fed = {name for feed in feeds for name in by_name(feed, original._input_names, original._optional)}
        calibration, held_back = hold_back(original, given)
        # A metric may rely on the feeds being the user's own, as one that holds their labels does.
        halves = [] if metric else [sample for sample in held_back if sample not in given]
        judge = Judge([*given, *halves], max_error, metric, held_back)
        unchanged = _Entry(None, Recipe(source).saved(), judge.source_error)
        timed = _typical_feeds(given)
        graph = _core.load_graph(_core.derive(unchanged.contents, **precision_options({}, None)))
        with Model(graph, context, precision={}) as model:
            yardstick = timing.Yardstick(model, timed[0])
            layers = find_layers(load(graph), (step for step, _ in yardstick.steps), fed)
            shop = Workshop(layers, [sample.feed for sample in calibration], context, stages, bool(onnx))
            probes = _probes([sample for sample in calibration if sample in given or not metric] or given)
            plain = Base(shop, graph)
            size = len(unchanged.contents) if goal == "size" else None
            surveyor = Surveyor(plain, judge, probes, yardstick, size)
            tuner = Tuner(plain, surveyor)
            tuner.run()
        stages.begin("timing the best against the source")
        before, after = _choose(original, unchanged, tuner, judge, timed, goal)
    finalist = after.finalist
    plan, names = finalist.plan if finalist else (), set(node_names(source))
    return Tuned(
        goal=goal,
        improved=finalist is not None,
        error=after.error,
        max_error=max_error,
        seconds=after.seconds,
        source_seconds=before.seconds,
        source_bytes=len(before.contents),
        precision=precision_rules(layers, [INT8 if own.calibrated else own for own in plan], names),
        layers=tuple(_report_layers(layers, surveyor.seconds, finalist)),
        candidates=tuple(surveyor.candidates.values()),
        notes=(_note_on_samples(len(given), calibration, held_back), *_notes_on_metric(judge)),
        _narrow_weights=_narrow_weights(layers, plan),
        _contents=after.contents,
        _context=context,
    )
