"""Checking a model against a reference, and finding the first node at which it goes wrong.

report = tolva.testing.compare("model.onnx", feed, precision="float16")
print(report.ok, report.first_divergence, report.first_nonfinite)
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from tolva import _core
from tolva._base.errors import ConfigError
from tolva._base.info import Named
from tolva._base.text import Table, Tabular, listing, suggestion
from tolva._graph.graph import Graph, load
from tolva._runtime.context import Context
from tolva._runtime.feed import Feed, by_name
from tolva._runtime.model import Model
from tolva._tools import counterparts, references
from tolva._tools.difference import SLACK_PER_RTOL, Difference, Tolerance, has_nonfinite, measure
from tolva._tools.rounding_bounds import Slack
from tolva._tools.samples import as_feeds, random_feed

__all__ = ["Difference", "Report", "assert_matches", "compare"]

_SHOWN_WRONG_TENSORS = 8
# After these, one rounding that goes the other way is a whole step of an 8-bit scale.
_QUANTIZING = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul")


@dataclass(frozen=True, repr=False)
class Report(Tabular):
    """How a model's tensors differ from the reference's, by name, in the order in which they are computed.

    `ok` says whether all outputs are within tolerance. If not, `first_divergence` names the first node whose
    result is outside it. `first_nonfinite` names the first node that gives a NaN or an infinity where the
    reference does not, or else the first that gives one at all.

    Of several feeds, `failed_feeds` has the places of those that are not ok. Each tensor then has its worst
    difference, and the two nodes are those of the first feed that has one.
    """

    ok: bool
    tensors: dict[str, Difference]
    first_divergence: str | None
    first_nonfinite: str | None
    reference: str
    feeds: int = 1
    failed_feeds: tuple[int, ...] = ()

    @property
    def errors(self) -> dict[str, float]:
        """Each tensor's relative L2 error."""
        return {name: difference.relative_error for name, difference in self.tensors.items()}

    def __bool__(self) -> bool:
        return self.ok

    def _table(self) -> Table:
        wrong = [each for each in self.tensors.values() if not (self.ok or each.ok)][:_SHOWN_WRONG_TENSORS]
        rows = [
            (
                each.name,
                each.node or "",
                f"{each.max_error:.2e}",
                f"{each.relative_error:.2e}",
                each.problem or "ok",
            )
            for each in self.tensors.values()
            if each.is_output or each in wrong
        ]
        verdict = f"{'matches' if self.ok else 'differs from'} {self.reference}; {len(self.tensors)} compared"
        if self.feeds > 1:
            verdict += f" on {self.feeds} feeds"
            if self.failed_feeds:
                verdict += f", of which {len(self.failed_feeds)} failed, first feed {self.failed_feeds[0]}"
        if self.first_divergence is not None:
            verdict += f"; the first node that differs is {self.first_divergence!r}"
        if self.first_nonfinite is not None:
            verdict += f"; the first with NaN or infinity is {self.first_nonfinite!r}"
        return Table(("tensor", "node", "max error", "relative error", "verdict"), "<<>><", rows, verdict)


def _types_in(model: Model, graph: Graph) -> set[str]:
    """Those that the model computes in or stores."""
    types = {step.dtype.name for step in model.plan if step.dtype is not None and "float" in step.dtype.name}
    types.add(str(model._header.get("weights")).partition(":")[0])
    nodes = list(graph._all_nodes())
    if any(node.type in _QUANTIZING for node in nodes):
        types.add("int8")
    # A plan does not show the steps of bodies.
    asked = {node._precision for node in nodes}
    types |= {name for name in ("float16", "bfloat16", "int8") if _core.dtype_number(name) in asked}
    if len(nodes) > len(graph.nodes) and any(
        getattr(device, "fp16", False) for device in model.context.devices
    ):
        types.add("float16")
    return types


def _is_list_of_feeds(items: Sequence[Any], model: Model) -> bool:
    """A list is one feed by position, unless its items can only be feeds themselves."""
    inputs, first = model.inputs, model.inputs[0]
    if all(isinstance(item, Mapping | Named) for item in items):
        return first.kind != "map" or all(first.name in item for item in items)
    if all(isinstance(item, np.ndarray) for item in items):
        return len(inputs) == 1
    if all(isinstance(item, list | tuple) and item and isinstance(item[0], np.ndarray) for item in items):
        # As the value of an input, such a list would have one more axis.
        has_its_rank = first.shape is not None and len(first.shape) == items[0][0].ndim
        return first.kind == "tensor" and (has_its_rank or len(items) > len(inputs))
    return False


def _feeds(feed: Feed | None, model: Model) -> list[dict[str, Any]]:
    if feed is None:
        return [random_feed(model)]
    is_list = isinstance(feed, list | tuple) and feed and model.inputs and _is_list_of_feeds(feed, model)
    feeds = as_feeds(feed) if is_list else [feed]
    return [by_name(each, model.inputs.keys(), model._optional) for each in feeds]


@dataclass(frozen=True)
class _Reference:
    """`values` takes a feed's place, the feed and the names of all tensors, and gives those that it can."""

    label: str
    values: Callable[[int, dict[str, Any], list[str]], references.Values]
    # A model's inner tensors only help to find a fault, but every value that the user states must match.
    is_model: bool
    types: frozenset[str] = frozenset()


def _is_source(reference: object) -> bool:
    if isinstance(reference, str):  # A bare word that names no file is more likely a misspelt engine.
        return os.path.isfile(reference) or "." in reference or os.sep in reference
    is_proto_or_file = hasattr(reference, "SerializeToString") or hasattr(reference, "read")
    return is_proto_or_file or isinstance(reference, Model | Graph | bytes | os.PathLike)


def _reference(reference: Any, source: object, model: Model, graph: Graph, feeds: int) -> _Reference:
    if isinstance(reference, str) and reference in references.ENGINES:
        return _Reference(
            f"the reference {reference!r}",
            lambda _place, feed, names: references.run(reference, source, model, feed, names),
            is_model=True,
        )
    if _is_source(reference):
        is_path = isinstance(reference, str | os.PathLike)
        label = f"the model {os.fsdecode(reference)!r}" if is_path else "the other model"
        if not isinstance(reference, Model):
            reference = Model(reference, Context(threads=model.context.threads))
        other = counterparts.OtherModel(reference, model, graph)
        types = frozenset(_types_in(other.model, other.graph))
        return _Reference(label, lambda _place, feed, _names: other.run(feed), is_model=True, types=types)
    if callable(reference):
        label = f"the function {getattr(reference, '__name__', type(reference).__name__)!r}"
        return _Reference(
            label, lambda _place, feed, _names: counterparts.call(reference, model, feed), is_model=False
        )
    stated = reference if isinstance(reference, list | tuple) else [reference]
    if not all(isinstance(each, Mapping | Named) for each in stated):
        engines = list(references.ENGINES)
        raise ConfigError(
            f"reference is one of {listing(engines)}, another model, a function or a mapping of expected "
            f"values, not {reference!r:.80}{suggestion(reference, engines)}"
        )
    if len(stated) != feeds:
        raise ConfigError(
            f"each feed needs its mapping of expected values, but there are {len(stated)} for {feeds}"
        )
    return _Reference("the expected values", lambda place, *_: dict(stated[place].items()), is_model=False)


def _check_tolerances(rtol: object, atol: object) -> None:
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not (isinstance(value, Real) and float(value) >= 0):
            raise ConfigError(f"{name} is a number from 0 up, not {value!r}")


class _Comparison:
    """One model on one feed. Asking for a tensor keeps it out of fusions, so each view takes a run."""

    def __init__(self, model: Model, graph: Graph, feed: dict[str, Any]) -> None:
        self.model = model
        self.feed = feed
        self.outputs = dict(model.run(feed).items())
        self.makers: dict[str, str | None] = {
            name: tensor.node.name for name, tensor in graph.tensors.items() if not tensor.node._is_source
        }
        for name, tensor in graph.outputs.items():
            self.makers.setdefault(name, self.makers.get(tensor.name))

    def values(self, names: list[str]) -> dict[str, Any]:
        inner = [name for name in names if name not in self.outputs]
        return (dict(self.model.run(self.feed, inner).items()) if inner else {}) | self.outputs

    def step_results(self) -> list[str]:
        """The tensors that fusion leaves: each step's last node's."""
        order = {node: place for place, node in enumerate(self.makers.values())}
        last = {
            max(step.nodes, key=lambda node: order.get(node, -1), default=None) for step in self.model.plan
        }
        return [name for name, node in self.makers.items() if node in last]

    def differences(
        self, actual: Mapping[str, Any], expected: Mapping[str, Any], tolerance: Tolerance, slack: Slack
    ) -> dict[str, Difference]:
        return {
            name: Difference(
                name,
                self.makers.get(name),
                name in self.outputs,
                *measure(actual[name], expected[name], replace(tolerance, slack=partial(slack.of, name))),
            )
            for name in dict.fromkeys([*self.makers, *expected])
            if name in actual and name in expected
        }


def _first_wrong(differences: Mapping[str, Difference]) -> Difference | None:
    return next((each for each in differences.values() if not each.ok), None)


def _shape(value: object) -> object:
    return getattr(value, "shape", None)


def _compare_feed(
    model: Model,
    graph: Graph,
    place: int,
    feed: dict[str, Any],
    reference: _Reference,
    rtol: float | None,
    atol: float | None,
) -> Report:
    comparison = _Comparison(model, graph, feed)
    tolerance = Tolerance.of(rtol, atol, _types_in(model, graph) | reference.types)
    everything = list(comparison.makers)
    expected = reference.values(place, feed, everything)
    if not expected:
        raise ConfigError("the expected values are empty, so there is nothing to compare")

    actual = comparison.values(list(dict.fromkeys([*everything, *expected])))
    values = references.typed_feed(model, feed) | actual
    if reference.is_model:  # Another model may have a tensor of another shape under the same name.
        values |= {name: value for name, value in expected.items() if _shape(value) == _shape(actual[name])}
    share = SLACK_PER_RTOL * (tolerance.default if rtol is None else rtol)
    slack = Slack(graph, values, share, Context(threads=model.context.threads))
    tensors = comparison.differences(actual, expected, tolerance, slack)
    ok = all(tensors[name].ok for name in (comparison.outputs if reference.is_model else expected))
    first = None if ok else _first_wrong(tensors)
    if first is not None and first.is_output and reference.is_model:
        # The nodes are right one by one, so look at them as they are fused.
        fused = comparison.differences(
            comparison.values(comparison.step_results()), expected, tolerance, slack
        )
        first = _first_wrong(fused)
        tensors |= fused

    nonfinite = [name for name in everything if has_nonfinite(actual[name])]
    unexpected = [name for name in nonfinite if not has_nonfinite(expected.get(name))]
    first_nonfinite = next((comparison.makers[name] for name in unexpected or nonfinite), None)
    return Report(ok, tensors, first.node if first else None, first_nonfinite, reference.label)


def _merged(reports: list[Report]) -> Report:
    found: dict[str, list[Difference]] = {}
    for report in reports:
        for name, difference in report.tensors.items():
            found.setdefault(name, []).append(difference)
    failed = tuple(place for place, report in enumerate(reports) if not report.ok)
    return Report(
        not failed,
        {name: max(each, key=lambda one: (not one.ok, one.relative_error)) for name, each in found.items()},
        next(filter(None, (report.first_divergence for report in reports)), None),
        next(filter(None, (report.first_nonfinite for report in reports)), None),
        reports[0].reference,
        len(reports),
        failed,
    )


def compare(
    source: object,
    feed: Feed | None = None,
    *,
    reference: object = "unoptimized",
    rtol: float | None = None,
    atol: float | None = None,
    **model_options: Any,
) -> Report:
    """Runs `Model(source, **model_options)`, or a Model, and a reference on a feed, by default random.

    `feed` may also be a list of feeds, or of arrays for a model with one input. All must then match.

    The reference is "unoptimized", the graph run node by node on the CPU in its own types; "onnxruntime";
    "onnx", the standard's evaluator; another Model or its source; a function; or a mapping from names of any
    tensors to their expected values, in a list if there are several feeds. A function takes the inputs as
    its arguments or as one dict, and returns the outputs or such a mapping.

    An element may be off by `atol + rtol * abs(expected)`. By default `rtol` follows the narrowest type that
    the model, or the other model, computes in, and `atol` is each element's own: it follows the magnitudes
    that went into that element. Without an `atol`, the errors of a tensor and of each of its slices are also
    limited as a whole.
    """
    _check_tolerances(rtol, atol)
    if isinstance(source, Model) and model_options:
        raise ConfigError(
            f"a Model is already built, so give its source to use {listing(list(model_options))}"
        )
    if hasattr(source, "read"):  # A stream can be read once, and the reference needs it too.
        source = _core.snapshot(source)
    model = source if isinstance(source, Model) else Model(source, **model_options)
    graph = load(model._native)
    feeds = _feeds(feed, model)
    against = _reference(reference, source, model, graph, len(feeds))
    return _merged([_compare_feed(model, graph, *each, against, rtol, atol) for each in enumerate(feeds)])


def assert_matches(source: object, feed: Feed | None = None, **options: Any) -> Report:
    """As `compare`, but a mismatch is an AssertionError. Its message shows its `report`."""
    __tracebackhide__ = True
    report = compare(source, feed, **options)
    if not report.ok:
        error = AssertionError(f"the model differs from {report.reference}\n{report}")
        error.report = report  # type: ignore[attr-defined]
        raise error
    return report
