"""References that are not the model's own graph: another model, or any function of its inputs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tolva._base.arrays import as_numpy
from tolva._base.errors import ConfigError
from tolva._base.info import Named
from tolva._base.text import listing
from tolva._graph.graph import Graph, load
from tolva._runtime.model import Model
from tolva._tools.references import Values, typed_feed


def _paired(ours: Sequence[str], theirs: Sequence[str], what: str) -> dict[str, str]:
    """Their name for each of ours: the same if they have them all, and else the one in the same place."""
    if set(ours) <= set(theirs):
        return {name: name for name in ours}
    if len(ours) != len(theirs):
        raise ConfigError(
            f"the model's {what} are {listing(ours)}, but the reference's are {listing(theirs)}"
        )
    return dict(zip(ours, theirs, strict=True))


class OtherModel:
    """It gives the outputs, and the inner tensors that a node of the same name makes in both graphs."""

    def __init__(self, other: Model, model: Model, graph: Graph) -> None:
        self.model = other
        self.graph = load(other._native)
        self._inputs = _paired(model.inputs.keys(), [*other.inputs.keys()], "inputs")
        self._outputs = _paired(model.outputs.keys(), other.outputs.keys(), "outputs")
        theirs = {(name, tensor.node.name) for name, tensor in self.graph.tensors.items()}
        self._shared = [
            name
            for name, tensor in graph.tensors.items()
            if (name, tensor.node.name) in theirs and not tensor.node._is_source and name not in self._outputs
        ]

    def run(self, feed: Mapping[str, Any]) -> Values:
        """Asking for inner tensors keeps them out of fusions, so the outputs have a run of their own."""
        renamed = {self._inputs.get(name, name): value for name, value in feed.items()}
        inner = dict(self.model.run(renamed, self._shared).items()) if self._shared else {}
        outputs = self.model.run(renamed)
        return inner | {ours: outputs[theirs] for ours, theirs in self._outputs.items()}


def _binds(signature: inspect.Signature, /, *positional: Any, **named: Any) -> bool:
    try:
        signature.bind(*positional, **named)
    except TypeError:
        return False
    return True


def _apply(function: Callable[..., Any], feed: Values) -> Any:
    """Passes the inputs by name, by position or as one dict, whichever the function takes."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # Some built-in functions have none.
        return function(*feed.values())
    takes_names, takes_dict = _binds(signature, **feed), _binds(signature, feed)
    if takes_names and feed.keys() <= signature.parameters.keys():
        return function(**feed)
    if takes_dict and next(iter(signature.parameters)) == "feed":
        return function(feed)
    if _binds(signature, *feed.values()):
        try:
            return function(*feed.values())
        except Exception:
            if len(feed) == 1:  # A signature cannot tell one array from one dict.
                with suppress(Exception):
                    return function(feed)
            raise
    if takes_names or takes_dict:
        return function(**feed) if takes_names else function(feed)
    raise ConfigError(
        f"the reference takes {signature}, which fits neither the inputs {listing(list(feed))} nor a feed"
    )


def call(function: Callable[..., Any], model: Model, feed: Mapping[str, Any]) -> Values:
    """What the function gives for a copy of the feed, by the names of the model's tensors."""
    typed = typed_feed(model, feed)
    in_order = {name: typed[name] for name in [*model.inputs.keys(), *typed] if name in typed}
    given = _apply(function, in_order)
    outputs = model.outputs
    # A model's one output may itself be a map or a list.
    own_type = {"map": dict, "sequence": list}.get(outputs[0].kind, ()) if len(outputs) == 1 else ()
    if isinstance(given, own_type) and not (isinstance(given, dict) and outputs[0].name in given):
        values = {outputs[0].name: given}
    elif isinstance(given, Mapping | Named):
        values = dict(given.items())
    else:
        results = given if isinstance(given, list | tuple) else [] if given is None else [given]
        if len(results) != len(outputs):
            names = listing(outputs.keys())
            raise ConfigError(
                f"the model's outputs are {names}, but the reference gave {len(results)} values"
            )
        values = dict(zip(outputs.keys(), results, strict=True))
    return {
        name: as_numpy(value) if hasattr(value, "__dlpack__") else value for name, value in values.items()
    }
