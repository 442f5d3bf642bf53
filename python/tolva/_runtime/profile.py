"""Where a run's time goes."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from tolva import _core
from tolva._base.info import Shape
from tolva._base.text import Table, Tabular, byte_size, plot_label, printable
from tolva._runtime.context import whole_number
from tolva._runtime.plan import Step, find_step

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_RUNS = 1_000_000


def run_count(runs: int) -> int:
    return whole_number(runs, "runs", 1, _MOST_RUNS)


@dataclass(frozen=True, slots=True)
class TimedStep(Step):
    """A step with the `shape` of its first output and its median time in `seconds`."""

    shape: Shape
    seconds: float

    @property
    def gflops(self) -> float:
        """Billions of floating-point operations a second."""
        return _billions(self.flops, self.seconds)


def _billions(count: float, seconds: float) -> float:
    return 1e-9 * count / seconds if seconds > 0 else 0.0


def _cost_cells(seconds: float, total: float, flops: float, moved: float) -> tuple[str, ...]:
    return (
        f"{seconds * 1e6:.1f}",
        f"{seconds / total:.1%}" if total > 0 else "",
        f"{_billions(flops, seconds):.1f}" if flops else "",
        byte_size(moved) if moved else "",
        f"{_billions(moved, seconds):.1f}" if moved else "",
    )


_COST_HEADER = ("µs", "share", "GFLOP/s", "bytes", "GB/s")


class Totals(Tabular):
    """A profile's steps added up by operator and kernel, slowest first."""

    def __init__(self, steps: Sequence[TimedStep], seconds: float) -> None:
        groups: dict[tuple[str, str], list[TimedStep]] = {}
        for step in steps:
            groups.setdefault((step.type, step.kernel), []).append(step)
        self.groups = dict(sorted(groups.items(), key=lambda item: -sum(step.seconds for step in item[1])))
        self._seconds = seconds

    def _table(self) -> Table:
        rows = []
        for key, steps in self.groups.items():
            seconds, flops, moved = np.sum([(step.seconds, step.flops, step.bytes) for step in steps], axis=0)
            rows.append((*key, str(len(steps)), *_cost_cells(seconds, self._seconds, flops, moved)))
        return Table(("type", "kernel", "steps", *_COST_HEADER), "<<>>>>>>", rows)


class Profile(Tabular):
    """Each step's time, as the median of `runs`. `seconds` is that of a whole run.

    `overhead` is the part of a run that is in no step: finding its plan and memory, and copying results out.
    A step on an OpenCL device has the time that the device reports for its kernels and copies.
    """

    def __init__(self, steps: Sequence[tuple[Step, Shape]], readings: bytes, device_readings: bytes) -> None:
        # A row for each run: its start, that of its first step, the end of each step, and its own end.
        self._clock = np.frombuffer(readings, np.float64).reshape(-1, len(steps) + 3)
        spans = np.diff(self._clock)
        durations = spans[:, 1:-1]
        if device_readings:
            on_device = [step.device == "opencl" for step, _ in steps]
            durations = np.where(
                on_device, np.frombuffer(device_readings).reshape(durations.shape), durations
            )
        self._durations = durations
        names = [field.name for field in fields(Step)]
        self.steps = tuple(
            TimedStep(**{name: getattr(step, name) for name in names}, shape=shape, seconds=float(seconds))
            for (step, shape), seconds in zip(steps, np.median(durations, axis=0), strict=True)
        )
        self.runs = len(spans)
        self.seconds = float(np.median(spans.sum(axis=1)))
        self.overhead = float(np.median(spans[:, 0] + spans[:, -1]))

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, key: int | str) -> TimedStep:
        return find_step(self.steps, key)

    def __iter__(self) -> Iterator[TimedStep]:
        return iter(self.steps)

    def by_type(self) -> Totals:
        """The same, added up by operator and kernel."""
        return Totals(self.steps, self.seconds)

    def _table(self) -> Table:
        rows = [
            (
                *(str(step.index), step.name, step.type, step.kernel, "x".join(map(str, step.shape or ()))),
                *_cost_cells(step.seconds, self.seconds, step.flops, step.bytes),
            )
            for step in self.steps
        ]
        rate = _billions(sum(step.flops for step in self.steps), self.seconds)
        footer = (
            f"{self.seconds * 1e3:.3f} ms a run (median of {self.runs}), {rate:.1f} GFLOP/s; "
            f"{self.overhead * 1e6:.1f} µs of it outside the steps"
        )
        return Table(("#", "name", "type", "kernel", "output", *_COST_HEADER), "><<<<>>>>>", rows, footer)

    def plot(self, top: int = 20, ax: "Axes | None" = None) -> "Axes":
        """A bar for each of the `top` slowest steps, coloured by operator. Needs matplotlib."""
        slowest = sorted(self.steps, key=lambda step: -step.seconds)[:top]
        if ax is None:
            import matplotlib.pyplot as plt

            ax = plt.subplots(figsize=(8, 1.2 + 0.28 * len(slowest)), layout="constrained")[1]
        for kind in dict.fromkeys(step.type for step in slowest):
            places = [place for place, step in enumerate(slowest) if step.type == kind]
            ax.barh(places, [slowest[place].seconds * 1e3 for place in places], label=plot_label(kind))
        ax.set_yticks(range(len(slowest)), [plot_label(step.name) for step in slowest])
        ax.set_ylim(len(slowest), -1)
        ax.set_xlabel("milliseconds")
        ax.set_title(
            f"The slowest {len(slowest)} of {len(self.steps)} steps; a run takes {self.seconds * 1e3:.3g} ms"
        )
        if slowest:
            ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
        return ax

    def _events(self) -> Iterator[dict[str, Any]]:
        def event(name: str, kind: str, start: float, end: float, **details: object) -> dict[str, Any]:
            timing = {"ph": "X", "ts": start / 1e3, "dur": (end - start) / 1e3, "pid": 0, "tid": 0}
            return {"name": printable(name), "cat": printable(kind), **timing, "args": details}

        nanoseconds = np.round((self._clock - self._clock[0, 0]) * 1e9).tolist()
        for run, clock in enumerate(nanoseconds):
            yield event(f"run {run}", "run", clock[0], clock[-1])
            for step, start, end in zip(self.steps, clock[1:-2], clock[2:-1], strict=True):
                details = {"kernel": step.kernel, "device": step.device, "shape": step.shape}
                costs = {"flops": step.flops, "bytes": step.bytes, "nodes": list(map(printable, step.nodes))}
                yield event(step.name, step.type, start, end, **details, **costs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes every run in Chrome's trace format, which Perfetto opens."""
        _core.write_file(path, json.dumps({"traceEvents": list(self._events())}).encode())
