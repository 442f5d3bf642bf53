"""Turns measurements into ratios, tables and a chart."""

import dataclasses
import json
import statistics
from pathlib import Path

from benchmarks.harness.engines import ENGINES
from benchmarks.models import cache

OUTPUT = cache.REPOSITORY / "build" / "bench"
MISSING = "-"
COLOURS = {
    "tolva": "#8ec6ee",
    "onnxruntime": "#e69f00",
    "openvino": "#009e73",
    "ncnn": "#cc79a7",
    "mnn": "#666666",
}
MARKERS = {"onnxruntime": "o", "openvino": "s", "ncnn": "^", "mnn": "D"}


def timings(row: dict) -> dict[str, float]:
    return {name: result["seconds"] for name, result in row["engines"].items() if "seconds" in result}


def ratios(row: dict) -> dict:
    """Compares tolva with the peers and the limit. Above 1 is faster; None is not known."""
    peers = timings(row)
    ours = peers.pop("tolva", None)
    best = min(peers, key=peers.get, default=None)
    others = {
        "versus_best": peers.get(best),
        "versus_onnxruntime": peers.get("onnxruntime"),
        "share_of_limit": row["limit_seconds"],
    }
    return {"best_peer": best} | {key: time / ours if time and ours else None for key, time in others.items()}


def geometric_means(rows: list[dict], keys=("versus_best", "versus_onnxruntime")) -> dict:
    """Each mean comes with the number of cases in it, since a case that failed is left out."""
    known = {key: [row[key] for row in rows if row[key]] for key in keys}
    return {
        key: {"mean": statistics.geometric_mean(values), "cases": len(values)}
        for key, values in known.items()
        if values
    }


def figure(value: float | None, scale: float = 1) -> str:
    """Three significant digits, never with an exponent."""
    if not value:
        return MISSING
    value *= scale
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def cells(result: dict, formats: dict[str, str]) -> list[str]:
    """Those of a result's values that `formats` names, each in its format."""
    return [
        MISSING if result.get(key) is None else format(result[key], form) for key, form in formats.items()
    ]


def table(header: list[str], lines: list[list[str]]) -> str:
    """A Markdown table that also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]

    def join(cells):
        return " | ".join([cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])])

    return "\n".join(f"| {join(cells)} |" for cells in [header, rule, *lines])


def speed_table(rows: list[dict], titles: list[str]) -> str:
    lines = [
        [
            row["title"],
            figure(row["limit_seconds"], 1e3),
            *(figure(result.get("seconds"), 1e3) for result in row["engines"].values()),
            *(f"{row[key]:.2f}" if row[key] else MISSING for key in ("versus_best", "versus_onnxruntime")),
            f"{row['share_of_limit']:.0%}" if row["share_of_limit"] else MISSING,
        ]
        for row in rows
    ]
    return table(["ms", "limit", *titles, "vs best", "vs ORT", "of limit"], lines)


def start_table(rows: list[dict], titles: list[str]) -> str:
    def cell(result):
        if "failure" in result:
            return MISSING
        return f"{result['first_seconds'] * 1e3:.0f} / {result['peak_bytes'] / 1e6:.0f}"

    lines = [[row["title"], *map(cell, row["engines"].values())] for row in rows]
    return table(["first result, ms / peak MB", *titles], lines)


def describe_threads(results: dict) -> str:
    threads = "1 thread" if results["threads"] == 1 else f"{results['threads']} threads"
    return f"{results['processor']}, {results['isa']}, {threads}"


def describe_machine(results: dict) -> str:
    limits = results["limits"]
    rates = f"{limits['flops'] / 1e9:.0f} GFLOP/s, reads {limits['read_bytes'] / 1e9:.0f} GB/s"
    return f"{describe_threads(results)}: {rates}"


def text(results: dict) -> str:
    rows = results["cases"]
    titles = [ENGINES[name].title for name in results["versions"]]
    rivals = {"versus_best": "the best peer", "versus_onnxruntime": "ONNX Runtime"}
    notes = [
        f"Geometric mean against {rivals[key]}: {value['mean']:.2f} ({value['cases']} of {len(rows)} cases)"
        for key, value in results["geometric_means"].items()
    ]
    notes += [
        f"{row['title']}, {ENGINES[name].title}: {result['failure']}"
        for row in rows
        for name, result in row["engines"].items()
        if "failure" in result
    ]
    parts = [describe_machine(results), speed_table(rows, titles), start_table(rows, titles)]
    return "\n\n".join([*parts, "\n".join(f"- {note}" for note in notes)]).rstrip()


@dataclasses.dataclass(frozen=True)
class Series:
    """A speed for each row of a chart, or None. It is drawn as bars if it has no marker."""

    label: str
    speeds: list[float | None]
    colour: str
    marker: str | None = None


def draw_speeds(rows: list[tuple[str, str]], series: list[Series], title: str, unit: str, path: Path) -> None:
    """Each row has a text on its left and on its right. A speed of 1 is that of `unit`."""
    from matplotlib.figure import Figure

    chart = Figure(figsize=(9, 1.8 + 0.36 * len(rows)), layout="constrained")
    axes = chart.subplots()
    for each in series:
        places = [place for place, speed in enumerate(each.speeds) if speed]
        speeds = [each.speeds[place] for place in places]
        if each.marker is None:
            axes.barh(places, speeds, height=0.62, color=each.colour, label=each.label)
        else:
            axes.scatter(speeds, places, 30, each.colour, marker=each.marker, label=each.label, zorder=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [left for left, _ in rows])
    axes.set(xlim=0, ylim=(max(len(rows), 1) - 0.4, -0.6))
    axes.set_xlabel(f"speed, as a multiple of {unit}'s (further right is faster)")
    axes.secondary_yaxis("right").set_yticks(range(len(rows)), [right for _, right in rows])
    axes.set_title(title, fontsize=10)
    chart.legend(loc="outside lower center", ncols=len(series), frameon=False, fontsize=8)
    chart.savefig(path, dpi=120)


def draw_chart(results: dict, path: Path) -> None:
    """Every engine's speed as a multiple of the best peer's: tolva as a bar, the others as marks."""
    rows = [row for row in results["cases"] if row["best_peer"]]

    def speed(row, name):
        times = timings(row)
        return times[row["best_peer"]] / times[name] if name in times else None

    def outcome(row):
        return (
            f"{row['versus_best']:.2f}x, {figure(timings(row)['tolva'], 1e3)} ms"
            if row["versus_best"]
            else MISSING
        )

    series = [
        Series(
            f"{ENGINES[name].title} {version}",
            [speed(row, name) for row in rows],
            COLOURS[name],
            MARKERS.get(name),
        )
        for name, version in results["versions"].items()
    ]
    texts = [(row["title"], outcome(row)) for row in rows]
    draw_speeds(texts, series, describe_machine(results), "the best peer", path)


def write_json(path: Path, results: dict) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")
