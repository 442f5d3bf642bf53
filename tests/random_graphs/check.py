"""Every way to run one graph must give the same results."""

import functools
import pickle
import random
import tempfile
from pathlib import Path

import numpy as np
from onnx import TensorProto

import tolva
from tests.random_graphs.builder import FIRST_LARGE_SEED
from tests.random_graphs.closeness import differences, unexplained
from tests.random_graphs.oracles import check_against_oracles


@functools.cache
def context(threads, parallel=False, device="cpu"):
    return tolva.Context(devices=[device], threads=threads, parallel=parallel)


def coarsest_float(graph):
    """Decides the tolerance."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    codes = {info.type.tensor_type.elem_type for info in graph.input}
    codes |= {attribute.i for attribute in attributes if attribute.name == "to"}
    inner = [coarsest_float(attribute.g) for attribute in attributes if attribute.HasField("g")]
    if TensorProto.FLOAT16 in codes or "float16" in inner:
        return "float16"
    return "float32" if TensorProto.FLOAT in codes or "float32" in inner else "float64"


class Trial:
    def __init__(self, case, counts):
        self.case = case
        self.counts = counts
        self.random = random.Random(case.seed)
        self.source = case.model.SerializeToString()
        self.precision = coarsest_float(case.model.graph)
        self.plain = tolva.Model(self.source, context(1), optimize=False)
        self.optimized = tolva.Model(self.source, context(1))
        self.expected = self.plain.run(case.feed)
        self.results = self.optimized.run(case.feed)

    def assert_close(self, what, actual, expected=None, feed=None, outputs=None, precision=None):
        expected = self.expected if expected is None else expected
        precision = precision or self.precision
        self.counts[what] += 1
        self.counts["second hearings"] += bool(differences(actual, expected, precision))
        complaint = unexplained(self.case.model, feed or self.case.feed, outputs, actual, expected, precision)
        assert not complaint, f"{what}: {complaint}"

    def assert_identical(self, what, actual):
        self.counts[what] += 1
        for array, first in zip(actual, self.results, strict=True):
            assert array.shape == first.shape and array.tobytes() == first.tobytes(), f"{what}: bits differ"

    def other_sizes(self):
        for feed in self.case.other_feeds:
            try:
                expected = self.plain.run(feed)
            except (tolva.ShapeError, tolva.RunError):
                continue  # A fusion may have removed the node that these sizes do not suit.
            self.assert_close("other sizes", self.optimized.run(feed), expected, feed)
        self.assert_identical("repeated", self.optimized.run(self.case.feed))

    def threads(self):
        model = tolva.Model(self.source, context(3, parallel=self.random.random() < 0.5))
        self.assert_identical("threads", model.run(self.case.feed))

    def inner_outputs(self):
        names = [name for node in self.case.model.graph.node for name in node.output]
        names = self.random.sample(names, min(len(names), 3))
        actual, expected = (model.run(self.case.feed, names) for model in (self.optimized, self.plain))
        self.assert_close("inner outputs", actual, expected, outputs=names)

    def hooked(self):
        self.assert_identical("hooked", self.optimized.run(self.case.feed, after=lambda *_: None))

    def into_arrays(self):
        out = {name: np.empty_like(array, order="F") for name, array in self.results.items()}
        self.optimized.run({name: np.asarray(a, order="F") for name, a in self.case.feed.items()}, out=out)
        self.assert_identical("into arrays", out.values())

    def pinned(self):
        model = tolva.Model(self.source, context(1), shapes={n: a.shape for n, a in self.case.feed.items()})
        self.assert_close("pinned", model.run(self.case.feed))

    def saved(self):
        model = tolva.Model(tolva.load(self.source).to_onnx(), context(1))
        self.assert_close("saved", model.run(self.case.feed))

    def pickled(self):
        self.assert_close("pickled", pickle.loads(pickle.dumps(self.optimized)).run(self.case.feed))

    def converted(self):
        with tempfile.TemporaryDirectory() as folder:
            tolva.convert(self.source, Path(folder, "model.tolva"))
            with tolva.Model(Path(folder, "model.tolva"), context(1)) as model:
                self.assert_close("converted", model.run(self.case.feed))

    def narrowed(self):
        if self.precision == "float32":
            model = tolva.Model(
                self.source, context(1), **{self.random.choice(["precision", "weights"]): "float16"}
            )
            self.assert_close("narrowed", model.run(self.case.feed), precision="float16")

    def on_opencl(self):
        self.assert_close("opencl", tolva.Model(self.source, context(1, device="opencl")).run(self.case.feed))


def check(case, counts, opencl=False):
    """Raises if anything disagrees. `counts` is a Counter of what was compared."""
    trial = Trial(case, counts)
    check_against_oracles(case, trial.plain, trial.expected, trial.precision, counts)
    trial.assert_close("optimized", trial.results)
    trial.other_sizes()
    trial.threads()
    ways = ["inner_outputs", "hooked", "into_arrays", "pinned", "saved", "pickled", "converted", "narrowed"]
    ways = trial.random.sample(ways, 2) if case.seed < FIRST_LARGE_SEED else ways
    for way in ways + ["on_opencl"] * opencl:
        getattr(trial, way)()
    written = {node.op_type for node in case.model.graph.node}
    steps = trial.optimized.plan.steps
    counts.update(f"step {step.type}" for step in steps if len(step.nodes) > 1 and step.type not in written)
    counts["graphs"] += 1
    counts["nodes"] += len(case.model.graph.node)
