"""Small graphs that reach every kernel of a device, at sizes that leave a tail on every tile."""

import numpy as np

from tests.support import parse_model, random

CASES = {}


def case(name, text, feed, constants=None, outputs=("y",), opset=23):
    feed = {key: random(*value) if isinstance(value, tuple) else value for key, value in feed.items()}
    constants = {k: random(*v, seed=1) if isinstance(v, tuple) else v for k, v in (constants or {}).items()}
    CASES[name] = (parse_model(text, feed, outputs, constants, opset=opset), feed)


def mask(*shape):
    return random(*shape) > -0.5


IMAGE = {"x": (2, 6, 9, 11)}
SPECIAL = np.float32([0, -0.0, 1, -1, 2.5, -3.5, np.inf, -np.inf, np.nan, 1e-20, 100, -100])
HALF = np.float32(0.5)

case("matmul", "y = MatMul(x, w)", {"x": (2, 35, 19)}, {"w": (19, 70)})
case("matmul of one row", "p = MatMul(x, w)  y = Add(p, b)", {"x": (1, 33)}, {"w": (33, 131), "b": (131,)})
case(
    "matmul of stacks",
    "t = Transpose<perm=[0,2,1]>(b)  y = MatMul(a, t)",
    {"a": (2, 1, 5, 7), "b": (3, 9, 7)},
)
case(
    "matmul of vectors",
    "y = MatMul(a, v)  z = MatMul(v, b)",
    {"a": (2, 5, 7), "v": (7,), "b": (2, 7, 3)},
    None,
    "yz",
)
case("matmul of no depth", "y = MatMul(a, b)", {"a": (5, 0), "b": (0, 6)})
case(
    "gemm",
    "y = Gemm<transA=1, transB=1, alpha=0.5, beta=0.5>(a, b, c)",
    {"a": (7, 5), "b": (9, 7), "c": (5, 1)},
)
case(
    "gemm of a vector",
    "y = Gemm<transA=1>(a, b, c)  z = Gemm(a, b, s)  u = Gemm<beta=0.0>(a, b, n)",
    {"a": (7,), "b": (7, 9), "c": (9,), "s": np.array(HALF), "n": np.float32([np.nan])},
    None,
    "yzu",
    opset=29,
)
case(
    "gemm of stacks",
    "y = Gemm<transA=1>(a, b, c)  z = Gemm<transB=1, alpha=2.0, beta=2.0>(a, w, r)  u = Gemm(a, v, d)",
    {"a": (2, 3, 2, 2, 7, 5), "b": (7, 9), "c": (3, 1, 1, 5, 1), "r": (2, 1, 2, 1, 7, 4), "d": (6,)},
    {"w": (4, 5), "v": (5, 6)},
    "yzu",
    opset=29,
)
case(
    "linear",
    "p = Gemm<transB=1>(x, w, b)  s = Add(p, r)  y = Relu(s)",
    {"x": (6, 8), "r": (6, 20)},
    {"w": (20, 8), "b": (20,)},
)
case(
    "conv",
    "p = Conv<pads=[1,0,2,1], strides=[2,1]>(x, w, b)  y = Relu(p)",
    IMAGE,
    {"w": (19, 6, 3, 3), "b": (19,)},
)
case("conv 1x1", "p = Conv(x, w)  s = Add(p, x)  y = Relu(s)", IMAGE, {"w": (6, 6, 1, 1)})
case("conv grouped", "y = Conv<group=2, dilations=[2,1]>(x, w, b)", IMAGE | {"w": (10, 3, 2, 3), "b": (10,)})
case("conv 1-D", 'y = Conv<auto_pad="SAME_LOWER">(x, w)', {"x": (1, 20, 30)}, {"w": (5, 20, 4)})
case("conv 3-D", "y = Conv<pads=[1,1,1,0,0,0]>(x, w)", {"x": (1, 2, 4, 5, 3)}, {"w": (3, 2, 2, 3, 2)})
case(
    "conv transposed",
    "y = ConvTranspose<group=2, strides=[2,3], pads=[1,0,0,1], output_padding=[1,1]>(x, w, b)",
    {"x": (1, 4, 3, 4)},
    {"w": (4, 3, 3, 2), "b": (6,)},
)
case(
    "depthwise",
    "p = Conv<group=6, pads=[2,2,2,2]>(x, w, b)  s = Add(p, x)  y = HardSwish(s)",
    IMAGE,
    {"w": (6, 1, 5, 5), "b": (6,)},
)
case(
    "depthwise doubling",
    "p = Conv<group=6, strides=[2,2], dilations=[2,1]>(x, w)  y = HardSwish(p)",
    IMAGE,
    {"w": (12, 1, 3, 3)},
)
case("max pool", "y = MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,1], ceil_mode=1>(x)", IMAGE)
case(
    "average pool",
    """y = AveragePool<kernel_shape=[3,3], strides=[2,3], pads=[1,1,0,0], ceil_mode=1,
     count_include_pad=1>(x)
     z = AveragePool<kernel_shape=[2,3], dilations=[2,1], pads=[1,1,1,1]>(x)""",
    IMAGE,
    None,
    "yz",
)
case("global pools", "y = GlobalAveragePool(x)  z = GlobalMaxPool(x)", IMAGE, None, "yz")
case(
    "reductions",
    "y = ReduceSum<keepdims=0>(x, a)  z = ReduceL2(x, b)  u = ReduceMin(x)",
    IMAGE,
    {"a": [0, 2], "b": [-1]},
    "yzu",
)
case("reduction of nothing", "y = ReduceSum(x, a)", {"x": (3, 0)}, {"a": [1]})
case("softmax", "y = Softmax(x)  z = Softmax<axis=0>(x)  u = LogSoftmax(x)", {"x": (21, 300)}, None, "yzu")
case("layer norm", "y = LayerNormalization<axis=-2>(x, g, b)", IMAGE, {"g": (9, 11), "b": (11,)})
case("rms norm", "y = RMSNormalization(x, g)", IMAGE, {"g": (11,)})
case("instance norm", "y = InstanceNormalization(x, g, b)", IMAGE, {"g": (6,), "b": (6,)})
case("group norm", "y = GroupNormalization<num_groups=2>(x, g, b)", IMAGE, {"g": (6,), "b": (6,)})
case(
    "group norm of a convolution",
    "c = Conv(x, w)  y = GroupNormalization<num_groups=4>(c, g, b)",
    IMAGE,
    {"w": (12, 6, 1, 1), "g": (12,), "b": (12,)},
)
case("batch norm", "y = BatchNormalization(x, g, g, g, v)", IMAGE, {"g": (6,), "v": random(6) ** 2})
case(
    "chain",
    "a = Mul(x, c)  b = Sigmoid(a)  d = Sub(b, r)  e = Gelu(d)  y = Max(e, x)",
    IMAGE | {"r": (9, 1)},
    {"c": (6, 1, 1)},
)
case(
    "special values",
    "a = Relu(x)  b = Min(a, h)  c = Tanh(x)  d = Softplus(x)  y = Sum(b, c, d)",
    {"x": SPECIAL},
    {"h": HALF},
)
case("where", "c = Less(x, r)  y = Where(c, x, h)", IMAGE | {"r": (11,)}, {"h": HALF}, ("y", "c"))
case(
    "casts",
    "y = Cast<to=1>(u)  z = Cast<to=10>(x)  i = Cast<to=6>(x)",
    {"u": np.uint8([0, 7, 255]), "x": np.float32([2049, 7e4, -2.7])},
    None,
    "yzi",
)
case(
    "integers",
    "s = Sub(a, b)  y = Div(s, b)",
    {"a": np.int32([-4, 5, 7, -(2**31) + 1]), "b": np.int32([3, -3, 2, 1])},
)
case(
    "gather",
    "y = Gather<axis=1>(x, i)  z = Gather(t, i)",
    IMAGE | {"i": np.int64([[5, -1], [0, 2]])},
    {"t": (8, 5)},
    "yz",
)
case("concat", "t = Transpose<perm=[0,1,3,2]>(r)  y = Concat<axis=2>(x, t, x)", IMAGE | {"r": (2, 6, 11, 3)})
case(
    "views",
    "s = Slice(x, a, b, c, d)  t = Transpose(s)  f = Flatten(t)  y = Concat<axis=0>(f, f)",
    IMAGE,
    {"a": [-2], "b": [0], "c": [3], "d": [-3]},
    ("y", "s"),
)
case(
    "pads",
    'y = Pad(x, p, h)  z = Pad<mode="reflect">(x, q)  u = Pad<mode="edge">(x, p)  v = Tile(x, t)',
    {"x": (4, 5)},
    {"p": [2, -1, 0, 3], "q": [3, 1, 2, 4], "t": [2, 3], "h": HALF},
    "yzuv",
)
case(
    "resize",
    'y = Resize(x, "", s)  z = Resize<mode="linear">(x, "", s)  u = Resize<mode="cubic">(x, "", s)',
    {"x": (1, 3, 5, 6)},
    {"s": np.float32([1, 1, 2.4, 0.6])},
    "yzu",
)
case(
    "attention",
    """t = Transpose<perm=[0,1,3,2]>(k)  p = MatMul(q, t)  s = Mul(p, h)  a = Add(s, bias)
     w = Where(keep, a, low)  f = Softmax(w)  y = MatMul(f, v)""",
    {"q": (1, 2, 11, 5), "k": (1, 2, 70, 5), "v": (1, 2, 70, 6), "bias": (2, 1, 70), "keep": mask(11, 70)},
    {"h": HALF, "low": np.float32(-1e9)},
)
case(
    "attention operator",
    "y = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1, softcap=3.0>(q, k, v, m)",
    {"q": (2, 9, 12), "k": (2, 10, 6), "v": (2, 10, 140), "m": mask(9, 10)},
)
case(
    "rotary",
    """a = Slice(x, z, h, l)  b = Slice(x, h, e, l)  n = Neg(b)  r = Concat<axis=-1>(n, a)
     u = Mul(x, c)  v = Mul(r, s)  y = Add(u, v)""",
    {"x": (1, 2, 3, 8), "c": (3, 8), "s": (1, 3, 8)},
    {"z": [0], "h": [4], "e": [8], "l": [-1]},
)
case(
    "lstm",
    'y, z, u = LSTM<hidden_size=5, direction="bidirectional">(x, w, r, b, "", h, h)',
    {"x": (3, 2, 4), "h": (2, 2, 5)},
    {"w": (2, 20, 4), "r": (2, 20, 5), "b": (2, 40)},
    "yzu",
)
