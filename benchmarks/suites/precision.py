"""Each way to narrow a model without a search: its speed, its file's size and its error, beside float32.

Every choice is converted to a .tolva file, which is timed in a process of its own. The error is the relative
L2 error of the worst of the task's unseen feeds.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.harness import limits, report
from benchmarks.harness.judge import TIMED_TOLERANCE, race_judged
from benchmarks.harness.measure import Entry, Settings, in_own_process
from benchmarks.models import cache
from benchmarks.models.tasks import TASKS

USUAL_CASES = ["minilm_batch", "vit_base", "resnet50"]
# The arguments of `tolva.convert`.
CONVERSIONS = {
    "float32": {},
    "float16": {"precision": "float16"},
    "bfloat16": {"precision": "bfloat16"},
    "int8": {"precision": "int8"},
    "int8-weights": {"weights": "int8"},
    "int4-weights": {"weights": "int4"},
    "int4-int8": {"weights": "int4", "precision": "int8"},
}
# The last choice converts what `tolva.quantize` makes of the samples.
CHOICES = CONVERSIONS | {"quantize": {}}


def write_files(name: str, paths: dict[str, Path]) -> dict[str, str]:
    """Gives why tolva refused a choice, for those that it did."""
    import tolva

    refusals = {}
    for choice, path in paths.items():
        source = TASKS[name].case.model()
        try:
            if choice == "quantize":
                source = tolva.quantize(source, TASKS[name].feeds("tuning"), progress=False)
            tolva.convert(source, path, **CHOICES[choice])
        except tolva.Error as error:
            refusals[choice] = str(error)
    return refusals


def measure_case(name: str, choices: list[str], settings: Settings) -> dict[str, dict]:
    with tempfile.TemporaryDirectory(dir=cache.folder("converted")) as scratch:
        paths = {choice: Path(scratch, f"{choice}.tolva") for choice in choices}
        refusals = in_own_process(write_files, name, paths, isa=settings.isa)
        entries = {
            choice: Entry("tolva", path, tolerance=None if choice == "float32" else TIMED_TOLERANCE)
            for choice, path in paths.items()
            if choice not in refusals
        }
        results = race_judged(TASKS[name], entries, {}, settings)
        for choice, result in results.items():
            result["bytes"] = paths[choice].stat().st_size
            if "seconds" in result and "seconds" in results.get("float32", {}):
                result["speedup"] = results["float32"]["seconds"] / result["seconds"]
    return {choice: results.get(choice) or {"failure": refusals[choice]} for choice in choices}


def spelling(choice: str) -> str:
    arguments = ", ".join(f'{name}="{value}"' for name, value in CHOICES[choice].items())
    return f"`{arguments}`" if arguments else "`quantize` with samples" if choice == "quantize" else choice


def case_table(name: str, results: dict[str, dict]) -> str:
    formats = {"speedup": ".2f", "error": ".4f", "median_error": ".4f", "agreement": ".4f"}
    lines = [
        [
            spelling(choice),
            report.figure(result.get("seconds"), 1e3),
            report.figure(result.get("bytes"), 1e-6),
            *report.cells(result, formats),
        ]
        for choice, result in results.items()
    ]
    task = TASKS[name]
    header = [task.case.title, "ms", "MB", "speed", "worst error", "median error", task.measure.title]
    failures = [
        f"- {choice}: {result['failure']}" for choice, result in results.items() if "failure" in result
    ]
    return "\n".join([report.table(header, lines), *failures])


def summary_table(cases: dict[str, dict[str, dict]]) -> str:
    def cell(result):
        if "speedup" not in result:
            return report.MISSING
        return f"{result['speedup']:.2f}x, {report.figure(result['bytes'], 1e-6)} MB, {result['error']:.3f}"

    choices = next(iter(cases.values()))
    lines = [[spelling(choice), *(cell(results[choice]) for results in cases.values())] for choice in choices]
    return report.table(["speed, size, error", *(TASKS[name].case.title for name in cases)], lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suites.precision", description=__doc__)
    add = parser.add_argument
    add("--case", action="append", choices=TASKS, help=f"default: {', '.join(USUAL_CASES)}")
    add("--choice", action="append", choices=CHOICES, help="beside float32; default: all")
    add("--threads", type=int, default=Settings.threads)
    add("--rounds", type=int, default=4)
    add("--output", type=Path, default=report.OUTPUT, help="the folder for precision-ISA.json")
    limits.add_isa_option(parser)
    options = parser.parse_args()
    settings = Settings(threads=options.threads, rounds=options.rounds, isa=options.isa)
    choices = list(dict.fromkeys(["float32", *(options.choice or CHOICES)]))
    about, cases = limits.machine(options.threads, options.isa), {}
    for name in options.case or USUAL_CASES:
        cases[name] = measure_case(name, choices, settings)
        print(case_table(name, cases[name]), end="\n\n", flush=True)
        report.write_json(options.output / f"precision-{about['isa']}.json", about | {"cases": cases})
    print(summary_table(cases))


if __name__ == "__main__":
    main()
