"""A campaign over many seeds: `python -m tests.random_graphs --count 50000`.

The seeds run in batches, each in a process of its own with the next ISA table, so a crash loses one graph.
`--show SEED` prints a graph and its steps, and checks it alone.
"""

import argparse
import json
import os
import subprocess
import sys
import traceback
from collections import Counter

import onnx

import tolva
from tests.random_graphs.check import check
from tests.random_graphs.generate import generate

# One core, and a heap that keeps the judge's large temporary arrays instead of faulting them in again.
FAST_NUMPY = {
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}


def work(seeds, opencl_every):
    """Writes a line of JSON before each seed and after it."""
    for seed in seeds:
        print(json.dumps({"seed": seed}), flush=True)
        counts = Counter()
        try:
            check(generate(seed), counts, opencl=opencl_every > 0 and seed % opencl_every == 0)
            print(json.dumps({"counts": counts}), flush=True)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            stage = [frame.name for frame in frames if "random_graphs" in frame.filename][-2:]
            print(json.dumps({"fault": f"{'/'.join(stage)}: {type(error).__name__}: {error}"}), flush=True)


def run_batch(seeds, isa, opencl_every=0):
    """Returns what was compared, and the faults."""
    counts, faults = Counter(), []
    while seeds:
        command = [sys.executable, "-m", "tests.random_graphs", "--worker", f"--opencl-every={opencl_every}"]
        command += [f"--first={seeds.start}", f"--count={len(seeds)}"]
        worker = subprocess.run(
            command, env=os.environ | FAST_NUMPY | {"TOLVA_ISA": isa}, capture_output=True, text=True
        )
        seed = None
        for report in map(json.loads, worker.stdout.splitlines()):
            seed = report.get("seed", seed)
            counts.update(report.get("counts", {}))
            faults += [f"seed {seed} ({isa}): {report['fault']}"] if "fault" in report else []
        if worker.returncode != 0:
            faults.append(f"seed {seed} ({isa}): exit status {worker.returncode}\n{worker.stderr[:3000]}")
        seeds = range(seeds.stop if seed is None else seed + 1, seeds.stop)
    return counts, faults


def show(seed, opencl):
    case = generate(seed)
    graph = case.model.graph
    for value in graph.input:
        print(
            onnx.helper.printable_value_info(value),
            case.feed[value.name].shape,
            [f[value.name].shape for f in case.other_feeds],
        )
    for tensor in graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        print(tensor.name, array.tolist() if array.size <= 8 else array.shape, end="; ")
    print("\nopset", case.model.opset_import[0].version, "outputs", [value.name for value in graph.output])
    print(*(onnx.printer.to_text(node).strip() for node in graph.node), sep="\n")
    print(tolva.Model(case.model).plan)
    check(case, Counter(), opencl)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=1000)
    parser.add_argument(
        "--opencl-every", type=int, default=0, metavar="N", help="also run each Nth on OpenCL"
    )
    parser.add_argument("--show", type=int, metavar="SEED")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    if options.show is not None:
        return show(options.show, options.opencl_every > 0)
    if options.worker:
        return work(seeds, options.opencl_every)
    isas = tolva.build_info()["isas"]
    total, fault_count = Counter(), 0
    for index, start in enumerate(range(0, len(seeds), options.batch)):
        batch = seeds[start : start + options.batch]
        counts, faults = run_batch(batch, isas[index % len(isas)], options.opencl_every)
        total += counts
        fault_count += len(faults)
        print(*faults, f"{start + len(batch)} graphs, {fault_count} faults", sep="\n", flush=True)
    print(*(f"{count:9} {what}" for what, count in sorted(total.items())), sep="\n")
    return int(fault_count > 0)


if __name__ == "__main__":
    sys.exit(main())
