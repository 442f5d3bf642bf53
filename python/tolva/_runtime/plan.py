"""How a model runs: its steps and its memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from tolva._base.text import Table, Tabular, byte_size, suggestion

_SHOWN_NODES = 3


@dataclass(frozen=True, slots=True)
class Step:
    """One kernel's work. It covers the source graph's `nodes`: several, if they were fused.

    `reason` says why it is not on an earlier device or in the precision asked for. `flops` and `bytes`, read
    and written, are 0 until its shapes are known.
    """

    index: int
    name: str
    type: str
    nodes: tuple[str, ...]
    device: str
    dtype: np.dtype[Any] | None
    kernel: str = field(compare=False)
    reason: str
    flops: float = field(compare=False, repr=False)
    bytes: float = field(compare=False, repr=False)

    def _cells(self) -> tuple[str, ...]:
        others = [node for node in self.nodes if node != self.name]
        more = f" and {len(others) - _SHOWN_NODES} more" if len(others) > _SHOWN_NODES else ""
        covered = ", ".join(others[:_SHOWN_NODES]) + more
        dtype = "" if self.dtype is None else str(self.dtype)
        return (str(self.index), self.name, self.type, self.device, dtype, self.kernel, covered, self.reason)


AnyStep = TypeVar("AnyStep", bound=Step)


def find_step(steps: Sequence[AnyStep], key: int | str) -> AnyStep:
    """By position, by its own name, or by that of a source node that it covers."""
    if not isinstance(key, str):
        return steps[key]
    by_name = {node: step for step in steps for node in step.nodes} | {step.name: step for step in steps}
    if key not in by_name:
        raise KeyError(f"no step is called {key!r} or covers a node of that name{suggestion(key, by_name)}")
    return by_name[key]


@dataclass(frozen=True, repr=False)
class Plan(Tabular):
    """A model's steps for the shapes that it ran last, or for its fixed ones. `plan["conv1"]` is that node's.

    `arena_bytes` is the working memory of one run, and `live_bytes` the most of it that holds tensors at one
    time. Both are 0 until shapes are known. `weight_bytes` counts the weights as the kernels keep them, and
    `original_bytes` those that are kept as their file had them, since no kernel's form gives them back.
    """

    steps: tuple[Step, ...]
    arena_bytes: int
    live_bytes: int
    weight_bytes: int
    original_bytes: int

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, key: int | str) -> Step:
        return find_step(self.steps, key)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def _table(self) -> Table:
        header = ("#", "name", "type", "device", "dtype", "kernel", "also covers", "reason")
        rows = [step._cells() for step in self.steps]
        used = [column for column in range(len(header)) if not rows or any(row[column] for row in rows)]
        nodes = len({node for step in self.steps for node in step.nodes})
        return Table(
            [header[column] for column in used],
            ">".ljust(len(used), "<"),
            [[row[column] for column in used] for row in rows],
            f"{len(rows)} steps for {nodes} nodes; "
            f"arena {byte_size(self.arena_bytes)}, weights {byte_size(self.weight_bytes)}",
        )
