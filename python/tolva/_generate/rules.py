"""Rules of precision for an export of several files, in which each rule may suit only one of them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tolva import _core
from tolva._base.errors import ConfigError
from tolva._runtime.precision import weights_options


def _has_node(source: object, key: str) -> bool:
    try:
        _core.derive(source, **weights_options({key: "float32"}))
    except ConfigError:
        return False
    return True


def share_rules(models: list[Path], options: Mapping[str, Any]) -> dict[Path, dict[str, Any]]:
    """Each model's options, without the rules that only the others have nodes for."""
    shares = {model: dict(options) for model in models}
    for option in ("precision", "weights"):
        if len(models) > 1 and isinstance(rules := options.get(option), Mapping):
            sources = {model: _core.snapshot(model) for model in models}
            takers = {
                key: [model for model in models if _has_node(sources[model], key)] or models for key in rules
            }
            for model in models:
                shares[model][option] = {key: rule for key, rule in rules.items() if model in takers[key]}
    return shares
