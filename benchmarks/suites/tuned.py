"""Models from `tolva.tune` beside the peers, in float32 and at any precision that keeps the same budget.

The budget is a relative L2 error of 0.05 on each of a task's unseen feeds. It holds for tolva as for the
peers: a tuned model that exceeds it counts with the time of float32.

Each case's result is a file of its own. The tables and the chart cover all that the folder holds, so a case
can be measured again alone.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from benchmarks.harness import limits, report
from benchmarks.harness.engines import ENGINES
from benchmarks.harness.judge import TIMED_TOLERANCE, race_judged
from benchmarks.harness.measure import HELD_TO_AN_ISA, Entry, Settings, in_own_process
from benchmarks.harness.rivals import keeps_budget, rivals
from benchmarks.models.tasks import MAX_ERROR, TASKS

TUNED, PLAIN = "tolva, tuned", "tolva"
FLOAT32 = {ENGINES[name].title: name for name in ("tolva", "onnxruntime", "openvino")}
RATIOS = {"versus_float32": "the best float32 peer", "versus_any": "the best peer within the budget"}


def tune(name: str, path: Path, threads: int) -> dict:
    """Saves the tuned model, and gives the tuner's own account of it."""
    import tolva

    source, feeds = TASKS[name].case.model(), TASKS[name].feeds("tuning")
    start = time.perf_counter()
    tuned = tolva.tune(source, feeds, max_error=MAX_ERROR, context=tolva.Context(threads=threads))
    seconds = time.perf_counter() - start
    tuned.save(path)
    return {
        "seconds": seconds,
        "error": float(tuned.error),
        "speedup": float(tuned.speedup),
        "report": str(tuned),
    }


def tuned_file(name: str, folder: Path, settings: Settings, reuse: bool) -> tuple[Path, dict]:
    path, account = folder / f"{name}.tolva", folder / f"{name}.tuning.json"
    if not (reuse and path.exists() and account.exists()):
        account.unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        try:
            report.write_json(account, in_own_process(tune, name, path, settings.threads, isa=settings.isa))
        except Exception as error:  # A crash too. The other cases are still worth their time.
            return path, {"failure": f"{type(error).__name__}: {error}"}
    return path, json.loads(account.read_text())


def measure_case(name: str, folder: Path, settings: Settings, options: argparse.Namespace) -> dict:
    task = TASKS[name]
    path, tuning = tuned_file(name, folder, settings, options.reuse is not None)
    entries = {title: Entry(engine, task.case.model()) for title, engine in FLOAT32.items()}
    verdicts = {title: {} for title in entries}  # Their timings check them far more closely.
    for title, entry, verdict in rivals(task, settings, may_make=not options.cached_peers):
        verdicts[title] = verdict
        if keeps_budget(verdict):
            entries[title] = entry
    if settings.isa:
        entries = {title: entry for title, entry in entries.items() if entry.engine in HELD_TO_AN_ISA}
    if "failure" in tuning:
        verdicts[TUNED] = tuning
    else:
        entries[TUNED] = Entry("tolva", path, tolerance=TIMED_TOLERANCE)
    return {
        **limits.machine(settings.threads, settings.isa),
        "versions": {engine: ENGINES[engine].version for engine in FLOAT32.values()},
        "measured": time.strftime("%Y-%m-%d %H:%M"),
        "title": task.case.title,
        "measure": task.measure.title,
        "source_bytes": task.case.model().stat().st_size,
        "tuned_bytes": None if "failure" in tuning else path.stat().st_size,
        "tuning": tuning,
        "engines": verdicts | race_judged(task, entries, verdicts, settings),
    }


def standing(engines: dict[str, dict]) -> dict:
    """Who counts, and the two ratios. Above 1 is faster; None is not known."""
    times = {
        title: each["seconds"] for title, each in engines.items() if "seconds" in each and keeps_budget(each)
    }
    ours = TUNED if TUNED in times else PLAIN
    peers = [title for title in times if title not in (TUNED, PLAIN)]
    best = {
        "versus_float32": min((title for title in peers if title in FLOAT32), key=times.get, default=None),
        "versus_any": min(peers, key=times.get, default=None),
    }
    ratios = {
        key: times[peer] / times[ours] if peer and ours in times else None for key, peer in best.items()
    }
    return {"counted": ours, "best_peers": best, **ratios}


def seconds_of(row: dict, title: str | None) -> float | None:
    return row["engines"].get(title, {}).get("seconds")


def case_text(row: dict) -> str:
    """Everything that was tried. A peer's error above the budget is its first such, and not its worst."""

    def note(title, result):
        if "failure" in result:
            return f"fails: {result['failure'][:80]}"
        if result.get("error", 0) > MAX_ERROR:
            return "over the budget"
        return "counts" if title in (row["counted"], *row["best_peers"].values()) else ""

    formats = {"error": ".4f", "agreement": ".4f"}
    lines = [
        [
            title,
            report.figure(result.get("seconds"), 1e3),
            *report.cells(result, formats),
            note(title, result),
        ]
        for title, result in row["engines"].items()
    ]
    ratios = ", ".join(f"{report.figure(row[key])} times {rival}" for key, rival in RATIOS.items())
    return f"{report.table([row['title'], 'ms', 'error', row['measure'], ''], lines)}\n{ratios}"


def speed_table(rows: list[dict]) -> str:
    def line(row):
        titles = [PLAIN, TUNED, *row["best_peers"].values()]
        times = [report.figure(seconds_of(row, title), 1e3) for title in titles]
        ratios = report.cells(row, dict.fromkeys(RATIOS, ".2f"))
        return [row["title"], *times, titles[-1] or report.MISSING, *ratios]

    header = [
        "ms",
        "tolva",
        "tuned",
        "float32 peer",
        "any peer",
        "which is",
        "vs float32 peer",
        "vs any peer",
    ]
    return report.table(header, list(map(line, rows)))


def quality_table(rows: list[dict]) -> str:
    def line(row):
        formats = {"error": ".3f", "agreement": ".4f"}
        ours, theirs = (row["engines"].get(title, {}) for title in (TUNED, row["best_peers"]["versus_any"]))
        errors, agreements = zip(report.cells(ours, formats), report.cells(theirs, formats), strict=True)
        sizes = [report.figure(row[key], 1e-6) for key in ("source_bytes", "tuned_bytes")]
        return [
            row["title"],
            *errors,
            row["measure"],
            *agreements,
            *sizes,
            report.figure(row["tuning"].get("seconds")),
        ]

    header = ["", "error", "peer's", "measure", "tuned", "peer's", "source, MB", "tuned, MB", "tuning, s"]
    return report.table(header, list(map(line, rows)))


def text(rows: list[dict]) -> str:
    notes = [
        f"Geometric mean against {RATIOS[key]}: {value['mean']:.2f} ({value['cases']} of {len(rows)} cases)"
        for key, value in report.geometric_means(rows, RATIOS).items()
    ]
    notes += [
        f"{row['title']} counts in float32: {row['engines'][TUNED].get('failure', 'it is over the budget')}"
        for row in rows
        if row["counted"] != TUNED
    ]
    notes += [
        f"{row['title']}, {title}: {result['failure']}"
        for row in rows
        for title, result in row["engines"].items()
        if "failure" in result and title != TUNED
    ]
    dates = sorted(row["measured"] for row in rows)
    notes.append(f"The cases were measured between {dates[0]} and {dates[-1]}")
    parts = [report.describe_threads(rows[0]), speed_table(rows), quality_table(rows)]
    return "\n\n".join([*parts, "\n".join(f"- {note}" for note in notes)])


def draw_chart(rows: list[dict], path: Path) -> None:
    machine = report.describe_threads(rows[0])
    rows = [row for row in rows if row["versus_float32"]]

    def speeds(title_in):
        pairs = [
            (seconds_of(row, row["best_peers"]["versus_float32"]), seconds_of(row, title_in(row)))
            for row in rows
        ]
        return [unit / seconds if seconds else None for unit, seconds in pairs]

    def outcome(row):
        error = f"error {row['engines'][TUNED]['error']:.3f}" if row["counted"] == TUNED else "in float32"
        return (
            f"{row['versus_float32']:.2f}x, {report.figure(seconds_of(row, row['counted']), 1e3)} ms, {error}"
        )

    series = [
        report.Series("tolva.tune: mixed precision", speeds(lambda row: row["counted"]), "#f5c58a"),
        report.Series("tolva in float32", speeds(lambda _: PLAIN), "#0072b2", "o"),
        report.Series(
            "the best peer at any precision, within the same error",
            speeds(lambda row: row["best_peers"]["versus_any"]),
            "#009e73",
            "s",
        ),
    ]
    title = (
        f"A CHANGE OF PRECISION: results are within {MAX_ERROR:.0%} of float32's "
        f"(relative L2 error on unseen input)\n{machine}"
    )
    report.draw_speeds(
        [(row["title"], outcome(row)) for row in rows], series, title, "the best float32 peer", path
    )


def read_row(file: Path) -> dict:
    row = json.loads(file.read_text())
    return row | standing(row["engines"])


def publish(folder: Path) -> str:
    """Writes the tables, JSON and chart of every case that has a result, and gives the tables."""
    rows = [read_row(file) for name in TASKS if (file := folder / f"{name}.json").exists()]
    means = report.geometric_means(rows, RATIOS)
    report.write_json(folder / "results.json", {"geometric_means": means, "cases": rows})
    (folder / "results.md").write_text("\n\n".join([text(rows), *map(case_text, rows)]) + "\n")
    draw_chart(rows, folder / "results.svg")
    return text(rows)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suites.tuned", description=__doc__)
    add = parser.add_argument
    add("--case", action="append", choices=TASKS, help="those to measure; default: all")
    add(
        "--reuse",
        choices=["models", "results"],
        help="time the tuned models of an earlier run again, or measure only the cases that have no result",
    )
    add("--cached-peers", action="store_true", help="leave out quantised files that are not yet made")
    add("--threads", type=int, default=Settings.threads)
    add("--rounds", type=int, default=4)
    add("--output", type=Path, default=report.OUTPUT / "tuned", help="the folder for models and results")
    limits.add_isa_option(parser)
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    settings = Settings(threads=options.threads, rounds=options.rounds, isa=options.isa)
    folder = options.output.resolve() / f"{options.isa or limits.widest_isa()}-{options.threads}"
    folder.mkdir(parents=True, exist_ok=True)
    for name in options.case or TASKS:
        file = folder / f"{name}.json"
        if options.reuse != "results" or not file.exists():
            print(f"{TASKS[name].case.title}...", file=sys.stderr, flush=True)
            report.write_json(file, measure_case(name, folder, settings, options))
            print(case_text(read_row(file)), end="\n\n", flush=True)
    print(publish(folder))
    print(f"\nThe models, tables, JSON and chart are in {folder}", file=sys.stderr)


if __name__ == "__main__":
    main()
