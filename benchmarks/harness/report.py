"""Turns measurements into ratios, tables and a chart."""

import statistics
from pathlib import Path

from benchmarks.harness.engines import ENGINES

MISSING = "-"
COLOURS = {"onnxruntime": "#e69f00", "openvino": "#009e73", "ncnn": "#cc79a7", "mnn": "#666666"}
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


def geometric_means(rows: list[dict]) -> dict:
    """Each mean comes with the number of cases in it, since a case that failed is left out."""
    known = {key: [row[key] for row in rows if row[key]] for key in ("versus_best", "versus_onnxruntime")}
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


def describe_machine(results: dict) -> str:
    limits = results["limits"]
    threads = "1 thread" if results["threads"] == 1 else f"{results['threads']} threads"
    return (
        f"{results['processor']}, {results['isa']}, {threads}: "
        f"{limits['flops'] / 1e9:.0f} GFLOP/s, reads {limits['read_bytes'] / 1e9:.0f} GB/s"
    )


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


def draw_chart(results: dict, path: Path) -> None:
    """Every engine's speed as a multiple of the best peer's: tolva as a bar, the others as marks."""
    from matplotlib.figure import Figure

    rows = [row for row in results["cases"] if row["best_peer"]]
    chart = Figure(figsize=(9, 1.8 + 0.36 * len(rows)), layout="constrained")
    axes = chart.subplots()
    for name in results["versions"]:
        places = [place for place, row in enumerate(rows) if name in timings(row)]
        speeds = [timings(rows[at])[rows[at]["best_peer"]] / timings(rows[at])[name] for at in places]
        label = f"{ENGINES[name].title} {results['versions'][name]}"
        if name == "tolva":
            axes.barh(places, speeds, height=0.62, color="#8ec6ee", label=label)
        else:
            axes.scatter(speeds, places, 30, COLOURS[name], marker=MARKERS[name], label=label, zorder=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row["title"] for row in rows])
    axes.set(xlim=0, ylim=(max(len(rows), 1) - 0.4, -0.6))
    axes.set_xlabel("speed, as a multiple of the best peer's (further right is faster)")
    labels = [
        f"{row['versus_best']:.2f}x, {figure(timings(row)['tolva'], 1e3)} ms"
        if row["versus_best"]
        else MISSING
        for row in rows
    ]
    axes.secondary_yaxis("right").set_yticks(range(len(rows)), labels)
    axes.set_title(describe_machine(results), fontsize=10)
    chart.legend(loc="outside lower center", ncols=len(results["versions"]), frameon=False, fontsize=8)
    chart.savefig(path, dpi=120)
