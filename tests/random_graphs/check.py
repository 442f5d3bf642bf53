"""Every way to run one graph must give results that the judge accepts."""

import functools
import pickle
import random
import tempfile
from pathlib import Path

import numpy as np

import tolva
from tests.random_graphs.builder import FIRST_LARGE_SEED
from tests.random_graphs.judge import ROUNDED_OPERANDS, Judge, OutOfBoundsError, identical

# Other sizes can broadcast a tensor to many times the generator's limit, which would take seconds to judge.
MOST_STEP_BYTES = 10_000_000


@functools.cache
def context(threads, parallel=False, device="cpu"):
    return tolva.Context(devices=[device], threads=threads, parallel=parallel)


def all_identical(arrays, others):
    return all(identical(a, b) for a, b in zip(arrays, others, strict=True))


class Trial:
    def __init__(self, case, counts):
        self.case = case
        self.counts = counts
        self.random = random.Random(case.seed)
        self.source = case.model.SerializeToString()
        self.judge = Judge(case.model)
        self.nodes = {node.name: node for node in case.model.graph.node}
        self.places = {name: place for place, name in enumerate(self.nodes)}
        self.plain = tolva.Model(self.source, context(1), optimize=False)
        self.optimized = tolva.Model(self.source, context(1))
        self.results = self.optimized.run(case.feed)

    def ends_with_its_result(self, step):
        """Not if its last node may be a duplicate of an earlier one, or it holds nodes from a branch."""
        places = [self.places.get(name) for name in step.nodes]
        return places and None not in places and places[-1] == max(places)

    def watch(self, model, feed, outputs=None):
        """The results of a run, and the graph's tensors that its steps gave on the way."""
        glimpses = {}

        def after(_, arrays, step):
            covered = [self.nodes[name] for name in step.nodes if name in self.nodes]
            # An earlier step that covers one of these nodes only prepared its operands.
            glimpses.update(dict.fromkeys(name for node in covered for name in node.output))
            if self.ends_with_its_result(step) and len(arrays) == len(covered[-1].output):
                glimpses.update(zip(covered[-1].output, arrays, strict=True))

        results = model.run(feed, outputs, after=after)
        assert all_identical(results, model.run(feed, outputs)), "a hook changes bits"
        return results, glimpses

    def assert_right(self, what, model, feed=None, outputs=None, judge=None):
        feed = feed or self.case.feed
        results, glimpses = self.watch(model, feed, outputs)
        self.counts[what] += 1
        try:
            return (judge or self.judge).check(feed, dict(results.items()), glimpses)
        except OutOfBoundsError as error:
            raise AssertionError(f"{what}: {error}") from None

    def assert_same_or_right(self, what, model):
        if all_identical(model.run(self.case.feed), self.results):
            self.counts[what] += 1
        else:
            self.assert_right(what, model)

    def assert_identical(self, what, actual):
        self.counts[what] += 1
        assert all_identical(actual, self.results), f"{what}: bits differ"

    def as_written(self):
        self.assert_right("node by node", self.plain)

    def as_optimized(self):
        bounds = self.assert_right("optimized", self.optimized)
        self.counts["elements of results"] += sum(x.low.size for x in bounds.values())
        self.counts["elements of results, unknown"] += sum(int(x.unknown.sum()) for x in bounds.values())

    def other_sizes(self):
        for feed in self.case.other_feeds:
            try:
                self.plain.run(feed)
            except (tolva.ShapeError, tolva.RunError):
                continue  # A fusion may have removed the node that these sizes do not suit.
            differs = any(array.shape != self.case.feed[name].shape for name, array in feed.items())
            if differs and all(step.bytes < MOST_STEP_BYTES for step in self.plain.plan.steps):
                self.assert_right("other sizes", self.optimized, feed)
        self.assert_identical("repeated", self.optimized.run(self.case.feed))

    def threads(self):
        model = tolva.Model(self.source, context(3, parallel=self.random.random() < 0.5))
        self.assert_identical("threads", model.run(self.case.feed))

    def inner_outputs(self):
        names = [name for node in self.case.model.graph.node for name in node.output]
        self.assert_right(
            "inner outputs", self.optimized, outputs=self.random.sample(names, min(len(names), 3))
        )

    def into_arrays(self):
        out = {name: np.empty_like(array, order="F") for name, array in self.results.items()}
        self.optimized.run({name: np.asarray(a, order="F") for name, a in self.case.feed.items()}, out=out)
        self.assert_identical("into arrays", out.values())

    def pinned(self):
        shapes = {name: array.shape for name, array in self.case.feed.items()}
        self.assert_same_or_right("pinned", tolva.Model(self.source, context(1), shapes=shapes))

    def saved(self):
        self.assert_same_or_right("saved", tolva.Model(tolva.load(self.source).to_onnx(), context(1)))

    def pickled(self):
        self.assert_same_or_right("pickled", pickle.loads(pickle.dumps(self.optimized)))

    def converted(self):
        with tempfile.TemporaryDirectory() as folder:
            tolva.convert(self.source, Path(folder, "model.tolva"), packed=True)
            with tolva.Model(Path(folder, "model.tolva"), context(1)) as model:
                self.assert_same_or_right("converted", model)

    def narrowed(self):
        option = self.random.choice(["precision", "weights"])
        model = tolva.Model(self.source, context(1), **{option: "float16"})
        self.assert_right(f"narrow {option}", model, judge=Judge(self.case.model, option))

    def in_int8(self):
        """Rules by type also round the short sums that a blanket spares."""
        rules = {f"type:{op}": "int8" for op in ROUNDED_OPERANDS}
        model = tolva.Model(self.source, context(1), precision=rules)
        self.assert_right("int8", model, judge=Judge(self.case.model, int8=True))
        threaded = tolva.Model(self.source, context(3), precision=rules)
        assert all_identical(threaded.run(self.case.feed), model.run(self.case.feed)), (
            "int8: threads change bits"
        )

    def on_opencl(self):
        self.assert_right("opencl", tolva.Model(self.source, context(1, device="opencl")))


def assert_refused(case, counts, opencl):
    for optimize, device in [(False, "cpu"), (True, "cpu")] + [(True, "opencl")] * opencl:
        try:
            tolva.Model(case.model, context(1, device=device), optimize=optimize).run(case.feed)
        except tolva.RunError:
            counts["divisions by zero refused"] += 1
        else:
            raise AssertionError(f"an integer division by zero gave a result on {device}")


def check(case, counts, opencl=False):
    """Raises if anything is wrong. `counts` is a Counter of what was checked."""
    counts["graphs"] += 1
    counts["nodes"] += len(case.model.graph.node)
    if case.divides_by_zero:
        return assert_refused(case, counts, opencl)
    trial = Trial(case, counts)
    written = {node.op_type for node in case.model.graph.node}
    steps = trial.optimized.plan.steps
    counts.update(f"step {step.type}" for step in steps if len(step.nodes) > 1 and step.type not in written)
    counts.update(f"kernel {step.kernel}" for step in steps if "winograd" in step.kernel)
    ways = ["inner_outputs", "into_arrays", "pinned", "saved", "pickled", "converted", "narrowed", "in_int8"]
    ways = trial.random.sample(ways, 2) if case.seed < FIRST_LARGE_SEED else ways
    for way in ["as_written", "as_optimized", "other_sizes", "threads", *ways, *["on_opencl"] * opencl]:
        getattr(trial, way)()
