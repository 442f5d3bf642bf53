"""For each operator, nodes that would run long, or else the reason why none can.

A case is a function of `n`, the number of elements that its tensors may have, and gives a model and its feed.
Inputs are zeros where they can be, since those cost nothing until they are read. Shapes are the awkward ones:
one long row, one large matrix, one wide window.
"""

from collections import defaultdict
from functools import cache
from math import isqrt

import numpy as np
from onnx import TensorProto, numpy_helper

from tests.support import node_model, parse_model

ML = {"domain": "ai.onnx.ml", "opset": 5}
MICROSOFT = {"domain": "com.microsoft", "opset": 1}

CASES = defaultdict(list)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def longs(*shape):
    return zeros(*shape, dtype=np.int64)


def octets(*shape):
    return zeros(*shape, dtype=np.uint8)


@cache
def noise(count):
    return np.random.default_rng(0).random(count, np.float32)


def words(*shape, text="some words"):
    return np.full(shape, text, object)


def node(ops, inputs, **options):
    """Adds a case of one node to each of the operators. An option may be a function of `n` too."""

    def make(op, n):
        settled = {name: value(n) if callable(value) else value for name, value in options.items()}
        return node_model(op, inputs(n), symbolic=True, **{"opset": 29} | settled)

    for op in ops.split():
        CASES[op].append(lambda n, op=op: make(op, n))


def graph(ops, text, feed, constants=None, **options):
    """Adds a case of several nodes, in ONNX's text syntax, with `{op}` for the operator."""

    def make(op, n):
        fed = {name: np.asarray(value) for name, value in feed(n).items()}
        stored = constants(n) if constants else None
        return parse_model(text.replace("{op}", op), fed, constants=stored, **{"opset": 29} | options), fed

    for op in ops.split():
        CASES[op].append(lambda n, op=op: make(op, n))


def in_int8(op, inputs, **options):
    """Adds a case of one node that asks for int8. Its inputs after the first are constants."""

    def make(n):
        source, feed = node_model(op, inputs(n), constant=[1, 2], symbolic=True, **options)
        source.graph.node[0].metadata_props.add(key="tolva.precision", value="int8")
        return source, feed

    CASES[op].append(make)


def crossed(dtype):
    return lambda n: [zeros(isqrt(n), 1, dtype=dtype), zeros(1, isqrt(n), dtype=dtype)]


# Elementwise.
node(
    """Abs Acos Acosh Asin Asinh Atan Atanh Bernoulli Ceil Celu Clip Cos Cosh Elu Erf Exp Expm1 Floor Gelu
    HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Log1p Mish Neg RandomNormalLike RandomUniformLike
    Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh
    ThresholdedRelu""",
    lambda n: [zeros(n)],
)
node(
    "Add Sub Mul Div Pow Max Min Mean Sum Equal Greater GreaterOrEqual Less LessOrEqual", crossed(np.float32)
)
node("Mod", crossed(np.float64), fmod=1)
node("BitwiseAnd BitwiseOr BitwiseXor", crossed(np.int32))
node("BitShift", crossed(np.uint32), direction="LEFT")
node("And Or Xor", crossed(bool))
node("BitwiseNot", lambda n: [zeros(n, dtype=np.int32)])
node("GeGLU SwiGLU PRelu", lambda n: [zeros(n), zeros(n)])
node("Where", lambda n: [np.array([True]), *crossed(np.float32)(n)])
node("Cast", lambda n: [zeros(n)], to=TensorProto.FLOAT8E4M3FN)
node("Cast", lambda n: [zeros(n // 16)], to=TensorProto.STRING)
node("CastLike", lambda n: [zeros(n), longs(1)])
node("BitCast", lambda n: [octets(n)], to=TensorProto.BOOL)
node("Dropout", lambda n: [zeros(n // 2, dtype=np.float64), np.float64(0.5), np.array(True)])
graph("Not", "a = Expand(x, s)  y = Not(a)", lambda n: {"x": [True], "s": [2 * n]})

# Making and moving.
node("RandomNormal RandomUniform", lambda n: [], shape=lambda n: [n])
node("HannWindow HammingWindow BlackmanWindow", lambda n: [np.int64(n)])
node("ConstantOfShape", lambda n: [np.int64([n])])
node("Range", lambda n: [np.float32(0), np.float32(n), np.float32(1)])
node("EyeLike Trilu", lambda n: [zeros(1, n)])
node("OneHot", lambda n: [longs(n // 4), np.int64(1), zeros(2)])
node("MelWeightMatrix", lambda n: [*np.int64([1, n, 16000]), np.float32(0), np.float32(8000)])
node("Multinomial", lambda n: [zeros(1, n // 4, dtype=np.float64)])
node("Multinomial", lambda n: [zeros(1, 1000)], sample_size=lambda n: n // 4)
node("Identity Transpose Flatten", lambda n: [zeros(isqrt(n), isqrt(n))])
node("Reshape Expand", lambda n: [zeros(n), np.int64([1, n])])
node("Squeeze Unsqueeze", lambda n: [zeros(1, n), np.int64([0])])
node("Slice", lambda n: [zeros(n), np.int64([1]), np.int64([n])])
node("Split", lambda n: [zeros(n)], outputs=2, num_outputs=2)
node("Concat", lambda n: [zeros(n // 2), zeros(n // 2)], axis=0)
node("Tile CenterCropPad", lambda n: [zeros(1), np.int64([n])])
node("Pad", lambda n: [zeros(3), np.int64([0, n])], mode="reflect")
node("DepthToSpace SpaceToDepth", lambda n: [zeros(1, 4, 2, n // 8)], blocksize=2)
node("ReverseSequence", lambda n: [zeros(1, n // 8), longs(n // 8)])
node("Gather", lambda n: [zeros(1, n), longs(1)])
node("Gather GatherElements", lambda n: [zeros(1), longs(n // 4)])
node("GatherND", lambda n: [zeros(1), longs(n // 4, 1)])
node("Scatter", lambda n: [zeros(1), longs(n // 2), zeros(n // 2)], opset=9)
node("ScatterElements", lambda n: [zeros(1), longs(n // 2), zeros(n // 2)], reduction="add")
node("ScatterND", lambda n: [zeros(1, 1024), longs(n // 1024, 1), zeros(n // 1024, 1024)], reduction="max")
node("TensorScatter", lambda n: [zeros(n // 64, 2, 1), zeros(n // 64, 1, 1)])
node("MaxUnpool", lambda n: [zeros(1, 1, n // 4), longs(1, 1, n // 4)], kernel_shape=[1])
node("Col2Im", lambda n: [zeros(1, 1024, n // 1024), np.int64([1, n // 1024 + 1023]), np.int64([1, 1024])])
node("Pack", lambda n: [octets(n)], bits=4)
node("Unpack", lambda n: [octets(n // 2), np.int64(n)], bits=4)

# Choosing and sorting.
node("Compress", lambda n: [zeros(n // 16, 8), np.ones(n // 16, bool)], axis=0)
node("NonZero", lambda n: [zeros(2, n // 4, dtype=np.float16)])
node("Unique", lambda n: [noise(n // 32)], outputs=4)
node("Unique", lambda n: [zeros(2, n // 16)], axis=0)
node("TopK", lambda n: [noise(n // 32), np.int64([n // 32])], outputs=2)
node(
    "NonMaxSuppression",
    lambda n: [zeros(1, n // 4096, 4), zeros(1, 1, n // 4096), np.int64([n]), np.float32([0.5])],
)

# Along an axis.
REDUCTIONS = """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare ArgMax ArgMin Softmax LogSoftmax Hardmax LogCumSumExp LpNormalization"""
node(REDUCTIONS, lambda n: [zeros(n)])
node(REDUCTIONS, lambda n: [zeros(n // 2, dtype=np.float64)])
node("CumSum CumProd", lambda n: [zeros(n), np.int64(0)])
node("GlobalAveragePool GlobalMaxPool GlobalLpPool MeanVarianceNormalization", lambda n: [zeros(1, 1, 1, n)])
node("LayerNormalization RMSNormalization", lambda n: [zeros(n), zeros(n)])
node("InstanceNormalization", lambda n: [zeros(1, 1, n), zeros(1), zeros(1)])
node("GroupNormalization", lambda n: [zeros(1, 1, n), zeros(1), zeros(1)], num_groups=1)
node("BatchNormalization", lambda n: [zeros(1, 1, n), *zeros(4, 1)])
node("LRN", lambda n: [zeros(1, n // 1024, 1, 1)], size=lambda n: n // 1024)
node("NegativeLogLikelihoodLoss", lambda n: [zeros(n // 2, 1), longs(n // 2)])
node("SoftmaxCrossEntropyLoss", lambda n: [zeros(1, n), longs(1)])
node("DFT", lambda n: [zeros(1, n // 64 + 1, 1)])
node("DFT", lambda n: [zeros(n // 4096, 2039, 1)])
node("STFT", lambda n: [zeros(1, n // 4096, 1), np.int64(1), None, np.int64(61)])

# Windows and sampling.
for planes in (1, 16):
    node(
        "MaxPool AveragePool LpPool",
        lambda n, planes=planes: [zeros(1, planes, 1, n // 1024)],
        kernel_shape=lambda n: [1, n // 4096],
    )
node("MaxPool", lambda n: [octets(1, 1, n // 1024)], kernel_shape=lambda n: [n // 4096])
node("RoiAlign", lambda n: [zeros(1, 1, 8, 8), zeros(n // 2**18, 4), longs(n // 2**18)], sampling_ratio=65536)
node(
    "MaxRoiPool",
    lambda n: [zeros(1, 1, 1024, 1024), np.tile(np.float32([0, 0, 0, 1023, 1023]), (n // 2**18, 1))],
    pooled_shape=[1, 1],
)
node("Resize", lambda n: [zeros(2), None, None, np.int64([n // 8])], mode="cubic")
node("Resize", lambda n: [zeros(2, 2), None, None, np.int64([isqrt(n)] * 2)], mode="linear")
node("Resize", lambda n: [octets(4, n // 4), None, None, np.int64([2, n // 4])], mode="cubic")
node("Resize", lambda n: [octets(1, n // 2), None, None, np.int64([2, n // 2])], mode="linear")
node("Resize", lambda n: [zeros(4, n // 4), None, None, np.int64([2, n // 4])], mode="nearest")
node(
    "Resize", lambda n: [zeros(n // 2048, 2048), None, None, np.int64([1, 2048])], mode="linear", antialias=1
)
node("Upsample", lambda n: [zeros(1, 1), np.float32([isqrt(n)] * 2)], opset=9)
node("GridSample", lambda n: [zeros(1, 1, *[4] * 6), zeros(1, n // 1024, *[1] * 5, 6)], mode="cubic")
node("AffineGrid", lambda n: [zeros(1, 2, 3), np.int64([1, 1, 2, n // 4])])


# Products.
def matrices(dtype, *batch):
    return lambda n: [zeros(*batch, isqrt(n) // 4, isqrt(n) // 4, dtype=dtype)] * 2


def image_and_filter(dtype=np.float32):
    return lambda n: [zeros(1, 256, 64, n // 2**18, dtype=dtype), zeros(256, 256, 5, 5, dtype=dtype)]


def scaled(pair):
    """The inputs of a QLinear operator."""
    parameters = [np.float32(1), np.uint8(0)]
    return lambda n: [pair(n)[0], *parameters, pair(n)[1], *parameters, *parameters]


def recurrent(gates, dtype=np.float32):
    return lambda n: [
        zeros(*shape, dtype=dtype)
        for shape in ((2, n // 2**14, 1), (1, gates * 1024, 1), (1, gates * 1024, 1024))
    ]


for kind in (np.float32, np.float64, np.int64):
    node("MatMul Gemm", matrices(kind))
    node("Einsum", matrices(kind), equation="ij,jk->ik")
node("MatMul", matrices(np.float32, 8))
node("MatMul", lambda n: [zeros(isqrt(n), 0), zeros(0, isqrt(n))])
node("Gemm", lambda n: [*crossed(np.float32)(n), zeros(1)], beta=2.0)
node("MatMul", lambda n: [zeros(1, isqrt(n), dtype=np.int64), zeros(isqrt(n), isqrt(n) // 2, dtype=np.int64)])
node(
    "GroupedMatMul",
    lambda n: [matrices(np.float64)(n)[0], matrices(np.float64, 1)(n)[0], longs(isqrt(n) // 4, 1)],
)
node("MatMulInteger", matrices(np.uint8))
node("MatMulInteger", matrices(np.uint8, 2))
node("QLinearMatMul", scaled(matrices(np.uint8)))
node(
    "MatMulNBits",
    lambda n: [zeros(n // 4096, 1024), octets(1024, 32, 16), zeros(1024, 32)],
    **MICROSOFT | {"K": 1024, "N": 1024, "block_size": 32},
)
node("Det", lambda n: [np.eye(isqrt(n) // 8)])
node("Conv ConvTranspose", image_and_filter())
node("Conv", image_and_filter(np.float64))
node(
    "Conv",
    lambda n: [zeros(1, 256, 64, n // 2**18), noise(256 * 256 * 9).reshape(256, 256, 3, 3)],
    constant=[1],
)
node("Conv", lambda n: [zeros(1, 16, 512, 512), zeros(16, 1, isqrt(n) // 64, 256)], group=16)
in_int8("Conv", lambda n: [zeros(1, 256, 64, n // 2**18), noise(256 * 256 * 9).reshape(256, 256, 3, 3)])
in_int8("Conv", lambda n: [zeros(1, 1, n // 2**10), noise(64 * 2**13).reshape(64, 1, -1)], pads=[2**13, 0])
node("ConvInteger", image_and_filter(np.uint8))
node("QLinearConv", scaled(image_and_filter(np.uint8)))
node(
    "DeformConv", lambda n: [zeros(1, 512, 8, n // 2**14), zeros(512, 512, 1, 1), zeros(1, 2, 8, n // 2**14)]
)
node("CausalConvWithState", lambda n: [zeros(1, 1, n // 256), zeros(1, 1, n // 2**13)], outputs=2)
for name, count in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():
    node(name, recurrent(count), direction="forward")
node(
    "LSTM",
    lambda n: [zeros(2, n // 2**14, 1), zeros(2, 4096, 1), zeros(2, 4096, 1024)],
    direction="bidirectional",
)
in_int8(
    "RNN",
    lambda n: [zeros(n // 2**14, 1, 16), noise(2**14).reshape(1, -1, 16), noise(2**20).reshape(1, 1024, -1)],
)
node("LSTM", lambda n: [zeros(n // 64, 1, 1), zeros(1, 4, 1), zeros(1, 4, 1)])
for kind in (np.float32, np.float64):
    node("Attention", lambda n, kind=kind: [zeros(1, 1, n // 4096, 64, dtype=kind)] * 3)
node(
    "GroupQueryAttention",
    lambda n: [*zeros(3, 1, n // 4096, 64), None, None, np.int32([n // 4096 - 1]), np.int32(n // 4096)],
    **MICROSOFT | {"outputs": 3, "num_heads": 1, "kv_num_heads": 1},
)
node(
    "LinearAttention",
    lambda n: [zeros(1, n // 4096, 512)] * 3,
    outputs=2,
    q_num_heads=1,
    kv_num_heads=1,
    update_rule="linear",
)
node("RotaryEmbedding", lambda n: [zeros(1, 1, n // 8, 2), zeros(1, 1), zeros(1, 1), longs(1, n // 8)])

# Quantising.
node("QuantizeLinear", lambda n: [zeros(n), np.float32(1)], output_dtype=TensorProto.INT16)
node("DequantizeLinear", lambda n: [octets(n), np.float32(1)])
node("DynamicQuantizeLinear", lambda n: [zeros(n)], outputs=3)
node("DequantizePacked", lambda n: [octets(n // 32 * 34)], format="gguf:q8_0", shape=lambda n: [n])

# Strings. An Expand makes many of one, which Python would take long to.
MANY = "a = Expand(x, s)  "


def many(text, share=64):
    return lambda n: {"x": words(1, text=text), "s": [n // share]}


LONG = "word " * 20_000
graph("StringConcat", MANY + "y = StringConcat(a, a)", many(LONG, 2**16))
graph("StringSplit", MANY + "y, z = StringSplit(a)", many(LONG, 2**16))
graph("StringNormalizer", MANY + 'y = StringNormalizer<case_change_action="UPPER">(a)', many(LONG, 2**16))
graph(
    "Equal",
    MANY + "b = Expand(w, s)  y = Equal(a, b)",
    lambda n: many(LONG, 256)(n) | {"w": words(1, text=LONG)},
)
graph("Unique", MANY + "y = Unique(a)", many(LONG, 1024))
graph("Cast", MANY + "y = Cast<to=1>(a)", many("1.5", 32))
node("RegexFullMatch", lambda n: [words(1, text=LONG)], pattern="(.*o.*){900}")
node(
    "Tokenizer",
    lambda n: [words(1, text=LONG)],
    **MICROSOFT,
    mark=0,
    mincharnum=1,
    pad_value="",
    tokenexp=".*!",
)
node(
    "TfIdfVectorizer",
    lambda n: [longs(n // 4096)],
    mode="TF",
    min_gram_length=2,
    max_gram_length=2,
    max_skip_count=2**20,
    ngram_counts=[0, 0],
    ngram_indexes=[0],
    pool_int64s=[0, 0],
)

# Classical models.
node("Binarizer Scaler Normalizer", lambda n: [zeros(1, n // 2)], **ML)
node("Imputer", lambda n: [zeros(1, n)], **ML, imputed_value_floats=[1.0])
node("Imputer", lambda n: [longs(1, n // 2)], **ML, imputed_value_int64s=[1])
node("FeatureVectorizer", lambda n: [zeros(1, n)], **ML, inputdimensions=lambda n: [n])
node("ArrayFeatureExtractor", lambda n: [zeros(1, 1), longs(n // 4)], **ML)
node("LabelEncoder", lambda n: [longs(n // 4)], **ML, keys_int64s=[0], values_int64s=[1])
node("CategoryMapper", lambda n: [longs(n // 4)], **ML, cats_int64s=[0], cats_strings=["a"])
node("OneHotEncoder", lambda n: [longs(n // 32)], **ML, cats_int64s=[0])
node("ZipMap", lambda n: [zeros(n // 256, 1)], **ML, classlabels_int64s=[0])
ROWS = {"inputs": lambda n: [zeros(n // 64, 16)], **ML}
SUPPORTS = {
    "support_vectors": [0.0] * 16 * 4096,
    "coefficients": [1.0] * 4096,
    "rho": [0.0],
    "kernel_type": "RBF",
}
node("LinearRegressor", **ROWS, coefficients=[0.0] * 16 * 32, targets=32)
node("LinearClassifier", **ROWS, outputs=2, coefficients=[0.0] * 16 * 32, classlabels_ints=range(32))
node("SVMRegressor", **ROWS, **SUPPORTS, n_supports=4096)
node("SVMClassifier", **ROWS, **SUPPORTS, outputs=2, classlabels_ints=[0, 1], vectors_per_class=[2048] * 2)

# One chain of tests, which every tree of the new form shares.
DEPTH = 4096
CHAIN = {
    "nodes_treeids": [0] * (DEPTH + 1),
    "nodes_nodeids": range(DEPTH + 1),
    "nodes_featureids": [0] * (DEPTH + 1),
    "nodes_modes": ["BRANCH_LEQ"] * DEPTH + ["LEAF"],
    "nodes_values": [1.0] * (DEPTH + 1),
    "nodes_truenodeids": [*range(1, DEPTH + 1), 0],
    "nodes_falsenodeids": [*range(1, DEPTH + 1), 0],
    "opset": 3,
}
LEAF = {"treeids": [0], "nodeids": [DEPTH], "ids": [0], "weights": [1.0]}
node("TreeEnsembleRegressor", **ROWS | CHAIN, **{f"target_{key}": LEAF[key] for key in LEAF}, n_targets=1)
node(
    "TreeEnsembleClassifier",
    **ROWS | CHAIN,
    **{f"class_{key}": LEAF[key] for key in LEAF},
    outputs=2,
    classlabels_int64s=[0, 1],
)
node(
    "TreeEnsemble",
    **ROWS,
    tree_roots=[0] * 512,
    n_targets=1,
    leaf_targetids=[0],
    leaf_weights=numpy_helper.from_array(zeros(1)),
    nodes_featureids=[0] * DEPTH,
    nodes_modes=numpy_helper.from_array(octets(DEPTH)),
    nodes_splits=numpy_helper.from_array(zeros(DEPTH)),
    **{f"nodes_{way}nodeids": [*range(1, DEPTH), 0] for way in ("true", "false")},
    **{f"nodes_{way}leafs": [0] * (DEPTH - 1) + [1] for way in ("true", "false")},
)

# Sequences and bodies.
graph("SplitToSequence", "s = SplitToSequence(x)  y = SequenceLength(s)", lambda n: {"x": zeros(n // 128)})
graph("SequenceConstruct", "s = SequenceConstruct(x)  y = SequenceLength(s)", lambda n: {"x": zeros(n)})
graph(
    "SequenceInsert",
    "e = SequenceEmpty()  s = SequenceInsert(e, x)  y = SequenceLength(s)",
    lambda n: {"x": zeros(n)},
)
graph(
    "SequenceErase",
    "a = SplitToSequence(x)  s = SequenceErase(a)  y = SequenceLength(s)",
    lambda n: {"x": zeros(n // 128)},
)
graph(
    "ConcatFromSequence",
    f"s = SequenceConstruct({', '.join('x' * 256)})  y = ConcatFromSequence<axis=0>(s)",
    lambda n: {"x": zeros(n // 256)},
)
graph("Optional OptionalGetElement", "o = Optional(x)  y = OptionalGetElement(o)", lambda n: {"x": zeros(n)})
graph(
    "SequenceMap",
    "s = SplitToSequence(x)  m = SequenceMap<body = f (float[] a) => (float[] b) { p = Expand(a, size)"
    "  e = Exp(p)  b = ReduceMax(e) }>(s)  y = SequenceLength(m)",
    lambda n: {"x": zeros(n // 2**16), "size": [2**18]},
)
graph(
    "Loop",
    "y = Loop<body = f (int64 i, bool c, float[1] a) => (bool d, float[1] b)"
    ' { d = Identity(c)  b = Neg(a) }>(n, "", x)',
    lambda n: {"n": n, "x": zeros(1)},
)
graph(
    "Scan",
    "y = Scan<num_scan_inputs=1, body = f (float a, float s) => (float b) { b = Add(a, s) }>(z, x)",
    lambda n: {"z": zeros(), "x": zeros(n)},
)
graph(
    "If",
    "y = If<then_branch = f () => (float[] a) { a = Neg(x) },"
    " else_branch = g () => (float[] b) { b = Abs(x) }>(c)",
    lambda n: {"c": True, "x": zeros(n)},
)

# What the optimiser makes.
graph("FusedElementwise", "a = Add(x, x)  b = Sin(a)  y = Mul(b, x)", lambda n: {"x": zeros(n)})
graph(
    "FusedMatMul",
    "a = MatMul(x, w)  y = Relu(a)",
    lambda n: {"x": zeros(n // 4096, 1024)},
    lambda n: {"w": noise(2**20).reshape(1024, 1024)},
)
NBITS = "com.microsoft.MatMulNBits<K=1024, N=1024, block_size=32, accuracy_level=4>"
graph(
    "MatMulChain",
    f"a = RMSNormalization(x, g)  b = {NBITS}(a, w, s)  c = Relu(b)  y = {NBITS}(c, w, s)",
    lambda n: {"x": zeros(n // 4096, 1024)},
    lambda n: {"g": noise(1024), "w": octets(1024, 32, 16), "s": zeros(1024, 32)},
)
graph(
    "FusedAttention",
    "k = Transpose<perm=[0, 1, 3, 2]>(x)  s = MatMul(x, k)  p = Softmax(s)  y = MatMul(p, x)",
    lambda n: {"x": zeros(1, 1, n // 4096, 64)},
)
graph(
    "ConvChain",
    "a = Conv(x, wide)  b = Conv<group=512, pads=[1, 1, 1, 1]>(a, each)  y = Conv(b, narrow)",
    lambda n: {"x": zeros(1, 64, 256, n // 2**16)},
    lambda n: {
        name: noise(np.prod(shape)).reshape(shape)
        for name, shape in {
            "wide": (512, 64, 1, 1),
            "each": (512, 1, 3, 3),
            "narrow": (64, 512, 1, 1),
        }.items()
    },
)
STEP = {"s": np.float32(1 / 64)}
graph(
    "QuantizedConvChain",
    """a = QLinearConv(x, s, z, wide, s, z, s, z)
    b = QLinearConv<group=512, pads=[1, 1, 1, 1]>(a, s, z, each, s, z, s, z)
    y = QLinearConv(b, s, z, narrow, s, z, s, z)""",
    lambda n: {"x": zeros(1, 64, 256, n // 2**15, dtype=np.uint8)},
    lambda n: (
        STEP
        | {
            "z": np.uint8(128),
            "wide": octets(512, 64, 1, 1),
            "each": octets(512, 1, 3, 3),
            "narrow": octets(64, 512, 1, 1),
        }
    ),
)
graph(
    "QuantizedAttention",
    """q = DequantizeLinear(x, s)  k = Transpose<perm=[0, 2, 1]>(q)  a = MatMul(q, k)  p = Softmax(a)
    b = QuantizeLinear(p, s)  w = DequantizeLinear(b, s)  y = MatMul(w, q)""",
    lambda n: {"x": zeros(1, min(n // 4096, 2**15), 64, dtype=np.uint8)},
    lambda n: STEP,
)
graph(
    "QuantizedNormalization",
    "d = DequantizeLinear(x, s)  p = Softmax(d)  y = QuantizeLinear(p, s)",
    lambda n: {"x": zeros(n // 64, 64, dtype=np.uint8)},
    lambda n: STEP,
)
graph(
    "QuantizedAveragePool",
    "t = Transpose<perm=[0, 3, 1, 2]>(x)  d = DequantizeLinear(t, s)  y = GlobalAveragePool(d)",
    lambda n: {"x": zeros(1, 64, n // 64, 2, dtype=np.uint8)},
    lambda n: STEP,
)

# Why an operator has no case of its own.
NO_CASE = {
    **dict.fromkeys(["Shape", "Size", "SequenceLength", "OptionalHasElement"], "it reads no element"),
    "SequenceEmpty": "it makes no element",
    "SequenceAt": "it shares the item's memory",
    "Constant": "it is folded, or else copied as Identity is",
    "CastMap": "it takes less time for an entry than Python takes to feed it",
    "DictVectorizer": "it takes less time for an entry than Python takes to feed it",
    "Partition": "a delegate is foreign code",
    **dict.fromkeys(["FusedConv", "FusedConvTranspose"], "it has the kernel of Conv"),
    "WideningMatMul": "it has the kernel of MatMul",
    "WideningAttention": "it has the kernel of FusedAttention",
    "QuantizedConv": "it has the kernel of QLinearConv",
    "QuantizedMatMul": "it has the kernel of QLinearMatMul",
    "FusedRotary": "it has the loop of RotaryEmbedding",
    "ByteLookup": "it is one parallel loop over elements, as DequantizeLinear is",
}
