"""Times tolva beside other engines on real models, after checking their outputs."""

import argparse
import dataclasses
import importlib.util
import inspect
import sys
from pathlib import Path

from benchmarks.harness import limits, report
from benchmarks.harness.engines import ENGINES
from benchmarks.harness.measure import HELD_TO_AN_ISA, Settings, measure
from benchmarks.harness.reference import reference_for
from benchmarks.models.architectures import ARCHITECTURES
from benchmarks.models.cases import CASES, Case
from benchmarks.models.real_models import REAL_MODELS
from benchmarks.models.sources import UnavailableError

ALL_CASES = CASES | REAL_MODELS | ARCHITECTURES


def names_from(known: dict):
    def parse(text: str) -> list[str]:
        names = text.split(",")
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"no {unknown[0]!r}; choose from {', '.join(known)}")
        return names

    return parse


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is below 1")
    return int(text)


def size(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    return name, int(value)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--case", type=names_from(ALL_CASES), action="extend", help=f"some of: {', '.join(ALL_CASES)}")
    add("--engines", type=names_from(ENGINES), help=f"some of: {', '.join(ENGINES)}; default: all installed")
    add("--threads", type=positive, default=Settings.threads)
    add("--rounds", type=positive, default=Settings.rounds)
    add("--seconds", type=float, default=Settings.seconds, help="of timed runs in each round")
    limits.add_isa_option(parser)
    add("--size", type=size, action="append", default=[], help="such as batch=8, for the cases that take it")
    add("--output", type=Path, default=report.OUTPUT, help="the folder for results")
    arguments = parser.parse_args()
    arguments.cases = choose_cases(arguments.case or CASES, dict(arguments.size))
    if not arguments.cases:
        parser.error("none of the cases takes those sizes")
    candidates = arguments.engines or (HELD_TO_AN_ISA if arguments.isa else ENGINES)
    missing = [name for name in candidates if not importlib.util.find_spec(ENGINES[name].package)]
    if missing and arguments.engines:
        parser.error(f"not installed: {', '.join(missing)}")
    arguments.engines = tuple(dict.fromkeys(name for name in candidates if name not in missing))
    return arguments


def choose_cases(names, sizes: dict[str, int]) -> list[Case]:
    cases = [ALL_CASES[name].resized(**sizes) for name in names]
    return [case for case in cases if sizes.keys() <= inspect.signature(case.make_feed).parameters.keys()]


def measure_case(case: Case, settings: Settings) -> dict:
    print(f"{case.title}...", file=sys.stderr, flush=True)
    row = {"name": case.name, "title": case.title, "sizes": case.sizes, "operations": 0, "weight_bytes": 0}
    try:
        reference = reference_for(case)
        row |= {"operations": reference.operations, "weight_bytes": reference.weight_bytes}
        return row | {"engines": measure(case, reference, settings)}
    except UnavailableError as error:
        return row | {"engines": dict.fromkeys(settings.engines, {"failure": str(error)})}  # noqa: RUF024


def run(cases: list[Case], settings: Settings) -> dict:
    # A shared machine's speed drifts, so its limits are the best of those around every case.
    machine = limits.measure_limits(settings.threads, settings.isa)
    rows = []
    for case in cases:
        rows.append(measure_case(case, settings))
        machine = machine.best_with(limits.measure_limits(settings.threads, settings.isa))
    for row in rows:
        row["limit_seconds"] = machine.least_seconds(row["operations"], row["weight_bytes"])
        row |= report.ratios(row)
    return {
        **limits.machine(settings.threads, settings.isa),
        "limits": dataclasses.asdict(machine),
        "versions": {engine: ENGINES[engine].version for engine in settings.engines},
        "geometric_means": report.geometric_means(rows),
        "cases": rows,
    }


def main() -> None:
    arguments = parse_arguments()
    settings = Settings(
        arguments.engines, arguments.threads, arguments.rounds, arguments.seconds, arguments.isa
    )
    results = run(arguments.cases, settings)
    text = report.text(results)
    print(text)
    report.write_json(arguments.output / "results.json", results)
    (arguments.output / "results.md").write_text(text + "\n")
    report.draw_chart(results, arguments.output / "results.png")
    print(f"\nThe table, JSON and chart are in {arguments.output}", file=sys.stderr)


if __name__ == "__main__":
    main()
