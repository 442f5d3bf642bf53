"""One operator at a time, at the sizes that real models use, beside ONNX Runtime.

Each time is that of a whole call, and so includes making a row-major result: an operator that is a free view
inside a model pays here for a copy. The engines take turns on one thread, and the fastest call counts.
"""

import argparse
import dataclasses
import math
import time

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.harness import report
from benchmarks.harness.engines import ENGINES, TOLVA_TOLERANCE

OPSET = 21
IR_VERSION = 10
SLOWEST_RATIO = 1.5  # Nothing may take longer than this many times ONNX Runtime's time.
ROUNDS = 3

IMAGE = (1, 64, 56, 56)
TOKENS = (1, 197, 768)
SCORES = (1, 12, 197, 197)


@dataclasses.dataclass(frozen=True)
class Values:
    """Random values: whole ones up to `below`, or else standard normal ones."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    below: int | None = None
    constant: bool = False

    def make(self, generator: np.random.Generator) -> np.ndarray:
        if self.below is None:
            return generator.standard_normal(self.shape).astype(self.dtype)
        return generator.integers(0, self.below, self.shape).astype(self.dtype)


def weights(*shape: int) -> Values:
    return Values(shape, constant=True)


def indices(below: int, *shape: int) -> Values:
    return Values(shape, "int64", below)


class Operator:
    """An input is `Values`, a tuple for fed floats of that shape, None if absent, or else a constant."""

    def __init__(self, title: str, *inputs, outputs: int = 1, **attributes):
        self.title = title
        self.inputs = [Values(item) if isinstance(item, tuple) else item for item in inputs]
        self.outputs = [f"y{index}" for index in range(outputs)]
        self.attributes = attributes

    def build(self) -> tuple[bytes, dict[str, np.ndarray]]:
        generator = np.random.default_rng(0)
        names = ["" if item is None else f"x{index}" for index, item in enumerate(self.inputs)]
        feed, constants = {}, []
        for name, item in zip(names, self.inputs, strict=True):
            array = item.make(generator) if isinstance(item, Values) else np.asarray(item)
            if isinstance(item, Values) and not item.constant:
                feed[name] = array
            elif name:
                constants.append(numpy_helper.from_array(array, name))
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feed.items()
        ]
        node = helper.make_node(self.title.split()[0], names, self.outputs, **self.attributes)
        outputs = [onnx.ValueInfoProto(name=name) for name in self.outputs]
        graph = helper.make_graph([node], self.title, inputs, outputs, constants)
        versions = [helper.make_opsetid("", OPSET), helper.make_opsetid("ai.onnx.ml", 3)]
        return helper.make_model(
            graph, opset_imports=versions, ir_version=IR_VERSION
        ).SerializeToString(), feed


def forest(trees: int, depth: int, features: int) -> dict:
    """Full trees, in which node i has the children 2i + 1 and 2i + 2."""
    generator = np.random.default_rng(0)
    size = 2 ** (depth + 1) - 1
    tree, node = np.divmod(np.arange(trees * size), size)
    leaf = node >= size // 2
    lists = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_featureids": generator.integers(0, features, node.size),
        "nodes_values": generator.standard_normal(node.size) / 2,
        "nodes_modes": np.where(leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_truenodeids": np.where(leaf, 0, 2 * node + 1),
        "nodes_falsenodeids": np.where(leaf, 0, 2 * node + 2),
        "target_treeids": tree[leaf],
        "target_nodeids": node[leaf],
        "target_ids": 0 * node[leaf],
        "target_weights": generator.standard_normal(leaf.sum()),
    }
    return {"domain": "ai.onnx.ml", "n_targets": 1} | {name: items.tolist() for name, items in lists.items()}


def numbers(count: int) -> list[float]:
    return np.random.default_rng(count).standard_normal(count).tolist()


ML = {"domain": "ai.onnx.ml"}
HALF, ONE = np.float32(0.5), np.float32([1])
POOL = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}
BYTES = Values(TOKENS, "uint8", 256)
UNARY = [
    "Relu",
    "LeakyRelu",
    "Sigmoid",
    "HardSwish",
    "Tanh",
    "Gelu",
    "Erf",
    "Exp",
    "Softplus",
    "Sin",
    "Neg",
    "Abs",
    "Floor",
    "Reciprocal",
]

FAMILIES = {
    "elementwise": lambda: [
        *(Operator(op, TOKENS) for op in UNARY),
        *(Operator(op, Values(TOKENS, below=9)) for op in ("Sqrt", "Log")),
        *(Operator(op, TOKENS, TOKENS) for op in ("Add", "Div", "Max", "Less")),
        Operator("Mul by channel", IMAGE, (1, 64, 1, 1)),
        Operator("Add of int64", indices(9, *TOKENS), indices(9, 768)),
        Operator("Pow", TOKENS, np.float32(3)),
        Operator("Clip", IMAGE, -HALF, HALF),
        Operator("PRelu", IMAGE, weights(64, 1, 1)),
        Operator("Where", Values((197, 197), "bool", 2), SCORES, HALF),
        Operator("Cast to float16", TOKENS, to=onnx.TensorProto.FLOAT16),
        Operator("Cast from uint8", BYTES, to=onnx.TensorProto.FLOAT),
    ],
    "movement": lambda: [
        Operator("Transpose of heads", (1, 197, 12, 64), perm=[0, 2, 1, 3]),
        Operator("Transpose of keys", (1, 197, 12, 64), perm=[0, 2, 3, 1]),
        Operator("Transpose to channels", (1, 224, 224, 3), perm=[0, 3, 1, 2]),
        Operator("Transpose to pixels", IMAGE, perm=[0, 2, 3, 1]),
        Operator("Concat of channels", IMAGE, IMAGE, axis=1),
        Operator("Concat of columns", (8400, 2), (8400, 2), axis=1),
        Operator("Split", TOKENS, axis=2, num_outputs=3, outputs=3),
        Operator("Slice", IMAGE, [0, 1], [56, 56], [2, 3], [2, 2]),
        Operator("Expand", (1, 1, 1, 197), list(SCORES)),
        Operator("Tile", (1, 197, 64), [2, 1, 6]),
        Operator("Pad", IMAGE, [0, 0, 1, 1] * 2),
        Operator("Pad by reflection", IMAGE, [0, 0, 1, 1] * 2, mode="reflect"),
        Operator("DepthToSpace", IMAGE, blocksize=2, mode="CRD"),
        Operator("SpaceToDepth", IMAGE, blocksize=2),
        Operator("Trilu", (512, 512)),
        Operator("Gather of rows", weights(8000, 384), indices(8000, 8, 128)),
        Operator("Gather of columns", (512, 512), indices(512, 256), axis=1),
        Operator("GatherElements", (512, 512), indices(512, 512, 256), axis=1),
        Operator("GatherND", (200, 200, 16), indices(200, 5000, 2)),
        Operator("ScatterElements", (512, 512), indices(512, 512, 256), (512, 256), reduction="add"),
        Operator("ScatterND", (200, 200, 16), indices(200, 5000, 2), (5000, 16), reduction="add"),
        Operator("OneHot", indices(100, 2000), 100, np.float32([0, 1])),
    ],
    "selection": lambda: [
        Operator("TopK of logits", (1, 50257), [50], outputs=2),
        Operator("TopK of experts", (1024, 64), [4], outputs=2),
        Operator("TopK of proposals", (1, 24000), [1000], outputs=2),
        Operator("NonZero", Values((300, 300), "bool", 2)),
        Operator("Compress", (10000, 4), Values((10000,), "bool", 2), axis=0),
        Operator("Unique", indices(1000, 20000)),
        Operator("NonMaxSuppression", (1, 8400, 4), (1, 20, 8400), [100], ONE / 2, ONE * 2),
        Operator("ArgMax", (64, 8000), axis=1),
    ],
    "reduction": lambda: [
        Operator("ReduceMean of rows", TOKENS, [2]),
        Operator("ReduceSum of columns", TOKENS, [1]),
        Operator("ReduceMax of channels", IMAGE, [1]),
        Operator("ReduceL2", TOKENS, [2]),
        Operator("CumSum of rows", TOKENS, 2),
        Operator("CumSum of columns", TOKENS, 1),
        Operator("Softmax", SCORES),
        Operator("Softmax of channels", IMAGE, axis=1),
        Operator("LogSoftmax", TOKENS),
        Operator("LayerNormalization", TOKENS, weights(768), weights(768)),
        Operator("InstanceNormalization", IMAGE, weights(64), weights(64)),
        Operator("BatchNormalization", IMAGE, *[weights(64)] * 3, np.ones(64, np.float32)),
    ],
    "image": lambda: [
        Operator("Conv", IMAGE, weights(64, 64, 3, 3), pads=[1] * 4),
        Operator("Conv of points", IMAGE, weights(128, 64, 1, 1)),
        Operator("Conv by depth", IMAGE, weights(64, 1, 3, 3), pads=[1] * 4, group=64),
        Operator("Conv of a line", (1, 128, 1000), weights(128, 128, 7), dilations=[3]),
        Operator("ConvTranspose", IMAGE, weights(64, 32, 2, 2), strides=[2, 2]),
        Operator("MaxPool", IMAGE, **POOL),
        Operator("AveragePool", IMAGE, **POOL),
        Operator("GlobalAveragePool", IMAGE),
        *(
            Operator(f"Resize {m}", IMAGE, None, np.float32([1, 1, 2, 2]), mode=m)
            for m in ("nearest", "linear")
        ),
        Operator("GridSample", IMAGE, (1, 56, 56, 2)),
    ],
    "product": lambda: [
        Operator("MatMul", TOKENS, weights(768, 768)),
        Operator("MatMul of heads", (12, 197, 64), (12, 64, 197)),
        Operator("Gemm of one row", (1, 2048), weights(1000, 2048), weights(1000), transB=1),
        Operator("Einsum", (1, 197, 12, 64), (1, 197, 12, 64), equation="bqhd,bkhd->bhqk"),
        Operator("Einsum of rows", TOKENS, TOKENS, equation="bid,bid->bi"),
        Operator("LSTM", (50, 1, 128), *[Values((1, 512, 128), below=1, constant=True)] * 2, hidden_size=128),
        Operator("GRU", (50, 1, 128), *[Values((1, 384, 128), below=1, constant=True)] * 2, hidden_size=128),
    ],
    "quantized": lambda: [
        Operator("QuantizeLinear", TOKENS, HALF, np.uint8(128)),
        Operator("DequantizeLinear", BYTES, HALF, np.uint8(128)),
        Operator("DynamicQuantizeLinear", TOKENS, outputs=3),
        Operator("MatMulInteger", BYTES, Values((768, 768), "int8", 64, constant=True)),
    ],
    "signal": lambda: [
        Operator("STFT", (1, 16000, 1), 160, weights(400)),
        Operator("DFT", (64, 1024, 2)),
    ],
    "classical": lambda: [
        Operator("TreeEnsembleRegressor", (500, 30), **forest(100, 7, 30)),
        Operator("TreeEnsembleRegressor of one row", (1, 30), **forest(100, 7, 30)),
        Operator("LinearRegressor", (2000, 100), coefficients=numbers(1000), targets=10, **ML),
        Operator("Scaler", (2000, 100), offset=numbers(100), scale=numbers(100), **ML),
        Operator("Normalizer", (2000, 100), norm="L2", **ML),
        Operator(
            "SVMRegressor",
            (200, 30),
            support_vectors=numbers(9000),
            coefficients=numbers(300),
            n_supports=300,
            kernel_type="RBF",
            kernel_params=[0.03, 0.0, 0.0],
            rho=[0.0],
            **ML,
        ),
    ],
}


def fastest_call(run, seconds: float) -> float:
    fastest = math.inf
    now = start = time.perf_counter()
    while now - start < seconds:
        run()
        before, now = now, time.perf_counter()
        fastest = min(fastest, now - before)
    return fastest


def time_operator(operator: Operator, seconds: float) -> tuple[float, float]:
    """Gives tolva's seconds and ONNX Runtime's, after checking that their results agree."""
    model, feed = operator.build()
    runs = [ENGINES[name].load(model, feed, operator.outputs, 1) for name in ("tolva", "onnxruntime")]
    for ours, theirs in zip(*(run() for run in runs), strict=True):
        expected = theirs.astype(np.float64)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(ours, expected, atol=TOLVA_TOLERANCE * scale, err_msg=operator.title)
    rounds = [[fastest_call(run, seconds / ROUNDS) for run in runs] for _ in range(ROUNDS)]
    ours, theirs = np.min(rounds, axis=0)
    return ours, theirs


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suites.operators", description=__doc__)
    parser.add_argument("--family", action="append", choices=FAMILIES, help="default: all")
    parser.add_argument("--only", default="", help="operators whose names contain this")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each operator and engine")
    arguments = parser.parse_args()
    lines, faults = [], []
    for operator in (item for family in arguments.family or FAMILIES for item in FAMILIES[family]()):
        if arguments.only not in operator.title:
            continue
        try:
            ours, theirs = time_operator(operator, arguments.seconds)
        except (NotImplementedError, AssertionError) as error:
            faults.append(f"{operator.title} is not timed: {error}")
            continue
        times = [report.figure(seconds, 1e6) for seconds in (ours, theirs)]
        lines.append([operator.title, *times, f"{ours / theirs:.2f}"])
        if ours > SLOWEST_RATIO * theirs:
            faults.append(f"{operator.title} takes {ours / theirs:.1f} times as long")
    print(report.table(["operator", "tolva, µs", "ONNX Runtime, µs", "ratio"], lines))
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
