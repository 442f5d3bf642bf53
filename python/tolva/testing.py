"""Checking a model against a reference, and finding the first node at which it goes wrong.

report = tolva.testing.compare("model.onnx", feed, precision="float16")
print(report.ok, report.first_divergence, report.first_nonfinite)
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

from tolva import _core
from tolva._base.errors import ConfigError
from tolva._base.text import Table, Tabular, listing, suggestion
from tolva._graph.graph import Graph, load
from tolva._runtime.context import Context
from tolva._runtime.feed import Feed, by_name
from tolva._runtime.model import Model
from tolva._runtime.result import Result
from tolva._tools import references
from tolva._tools.difference import SLACK_PER_RTOL, Difference, Tolerance, has_nonfinite, measure
from tolva._tools.rounding_bounds import Slack
from tolva._tools.samples import random_feed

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
    """

    ok: bool
    tensors: dict[str, Difference]
    first_divergence: str | None
    first_nonfinite: str | None
    reference: str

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
        if self.first_divergence is not None:
            verdict += f"; the first node that differs is {self.first_divergence!r}"
        if self.first_nonfinite is not None:
            verdict += f"; the first with NaN or infinity is {self.first_nonfinite!r}"
        return Table(("tensor", "node", "max error", "relative error", "verdict"), "<<>><", rows, verdict)


def _types_in(model: Model, graph: Graph) -> set[str]:
    """Those that the model computes in or stores."""
    types = {step.dtype.name for step in model.plan if step.dtype is not None and "float" in step.dtype.name}
    types.add(str(model._options["weights"] or model._header.get("weights")).partition(":")[0])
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


def _check_arguments(reference: object, rtol: object, atol: object) -> None:
    if not isinstance(reference, Mapping) and not (
        isinstance(reference, str) and reference in references.ENGINES
    ):
        engines = list(references.ENGINES)
        raise ConfigError(
            f"reference is one of {listing(engines)} or a mapping of expected values, not "
            f"{reference!r:.80}{suggestion(reference, engines)}"
        )
    if not reference:
        raise ConfigError("the expected values are empty, so there is nothing to compare")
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


def compare(
    source: object,
    feed: Feed | None = None,
    *,
    reference: str | Mapping[str, Any] | Result = "unoptimized",
    rtol: float | None = None,
    atol: float | None = None,
    **model_options: Any,
) -> Report:
    """Runs `Model(source, **model_options)`, or a Model, and a reference on one feed, by default random.

    The reference is "unoptimized", the graph run node by node on the CPU in its own types; "onnxruntime";
    "onnx", the standard's evaluator; or a mapping from names of any tensors to their expected values.
    An element may be off by `atol + rtol * abs(expected)`. By default `rtol` follows the narrowest type that
    the model computes in, and `atol` is each element's own: it follows the magnitudes that went into that
    element. Without an `atol`, the errors of a tensor and of each of its slices are also limited as a whole.
    """
    reference = dict(reference.items()) if isinstance(reference, Result) else reference
    _check_arguments(reference, rtol, atol)
    if isinstance(source, Model) and model_options:
        raise ConfigError(
            f"a Model is already built, so give its source to use {listing(list(model_options))}"
        )
    model = source if isinstance(source, Model) else Model(source, **model_options)
    graph = load(model._native)
    named = random_feed(model) if feed is None else by_name(feed, model.inputs.keys(), model._optional)
    comparison = _Comparison(model, graph, named)
    tolerance = Tolerance.of(rtol, atol, _types_in(model, graph))
    everything = list(comparison.makers)
    if isinstance(reference, Mapping):
        expected, deciding, label = dict(reference), list(reference), "the expected values"
    else:
        expected = references.run(reference, source, model, named, everything)
        deciding, label = list(comparison.outputs), f"the reference {reference!r}"

    actual = comparison.values(list(dict.fromkeys([*everything, *expected])))
    values = (
        references.typed_feed(model, named) | actual | ({} if isinstance(reference, Mapping) else expected)
    )
    share = SLACK_PER_RTOL * (tolerance.default if rtol is None else rtol)
    slack = Slack(graph, values, share, Context(threads=model.context.threads))
    tensors = comparison.differences(actual, expected, tolerance, slack)
    ok = all(tensors[name].ok for name in deciding)
    first = None if ok else _first_wrong(tensors)
    if first is not None and first.is_output and not isinstance(reference, Mapping):
        # The nodes are right one by one, so look at them as they are fused.
        fused = comparison.differences(
            comparison.values(comparison.step_results()), expected, tolerance, slack
        )
        first = _first_wrong(fused)
        tensors |= fused

    nonfinite = [name for name in everything if has_nonfinite(actual[name])]
    unexpected = [name for name in nonfinite if not has_nonfinite(expected.get(name))]
    first_nonfinite = next((comparison.makers[name] for name in unexpected or nonfinite), None)
    return Report(ok, tensors, first.node if first else None, first_nonfinite, label)


def assert_matches(source: object, feed: Feed | None = None, **options: Any) -> Report:
    """As `compare`, but a mismatch is an AssertionError. Its message shows its `report`."""
    __tracebackhide__ = True
    report = compare(source, feed, **options)
    if not report.ok:
        error = AssertionError(f"the model differs from {report.reference}\n{report}")
        error.report = report  # type: ignore[attr-defined]
        raise error
    return report
