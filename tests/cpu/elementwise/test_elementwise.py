"""Elementwise operators on every dtype, broadcast and layout, against NumPy and ONNX's reference."""

import ml_dtypes
import numpy as np
import pytest

import tolva
from tests.support import check_model, check_node, node_model, parse_model, random, run_node, run_oracle

FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
SIGNED = [np.int8, np.int16, np.int32, np.int64]
INTEGERS = [*SIGNED, np.uint8, np.uint16, np.uint32, np.uint64]
TOLERANCES = {np.float32: 1e-6, np.float64: 1e-7, np.float16: 1e-3, ml_dtypes.bfloat16: 8e-3}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, np.inf, -np.inf, np.nan]


def integers(dtype, seed):
    """All over the range, with its ends, and many small ones."""
    limits = np.iinfo(dtype)
    generator = np.random.default_rng(seed)
    wide = generator.integers(limits.min, limits.max, 600, dtype, endpoint=True)
    small = generator.integers(max(limits.min, -9), 70, 600, dtype)
    return generator.permutation(np.concatenate([wide, small, np.array([limits.min, limits.max], dtype)]))


def assert_same(actual, expected):
    """Equal, down to the sign of a zero."""
    assert actual.dtype == expected.dtype
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))


PLAIN = """Neg Abs Sign Floor Ceil Round Reciprocal Sqrt Exp Log Expm1 Log1p Erf Sin Cos Tan Asin Acos Atan
           Sinh Cosh Tanh Asinh Acosh Atanh Relu Sigmoid HardSwish Softplus Softsign Mish"""
UNARY = {
    **{name: {} for name in PLAIN.split()},
    **{name: {"alpha": 0.75} for name in ("LeakyRelu", "ThresholdedRelu", "Elu", "Celu", "Swish")},
    "Selu": {"alpha": 0.75, "gamma": 1.5},
    "HardSigmoid": {"alpha": 0.25, "beta": 0.375},
    "Gelu": {"approximate": "tanh"},
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("op", UNARY)
def test_functions_of_one_float(op):
    for dtype in FLOATS:
        x = (2 * random(37, 29)).astype(dtype)
        (exact,) = run_oracle(*node_model(op, [x.astype(np.float64)], opset=29, **UNARY[op]), "onnx")
        (actual,) = run_node(op, [x], opset=29, **UNARY[op])
        assert actual.dtype == dtype
        rounded = exact.astype(dtype).astype(np.float64)
        np.testing.assert_allclose(actual.astype(np.float64), rounded, rtol=TOLERANCES[dtype], atol=2e-7)


EXACT = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Min": np.minimum,
    "Max": np.maximum,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
}
BITWISE = {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", FLOATS)
def test_float_arithmetic_is_exact_on_special_values_too(dtype):
    a = np.concatenate([SPECIAL, random(27)]).astype(dtype)
    for op, function in {**EXACT, "Div": np.divide}.items():
        np.testing.assert_array_equal(
            run_node(op, [a[:, None], a])[0].astype(np.float64),
            function(a[:, None], a).astype(np.float64),
            op,
        )
    wide = a.astype(np.float64)
    assert_same(run_node("Mod", [a[:, None], a], fmod=1)[0], np.fmod(wide[:, None], wide).astype(dtype))
    assert_same(run_node("Mod", [a[:, None], a], opset=28)[0], np.mod(wide[:, None], wide).astype(dtype))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_wraps(dtype):
    a, b = integers(dtype, 1), integers(dtype, 2)
    cases = [(op, [a, b], {}, function(a, b)) for op, function in (EXACT | BITWISE).items()]
    divisor = np.where(b == 0, dtype(7), b)
    cases += [
        ("Div", [a, divisor], {}, (a - np.fmod(a, divisor)) // divisor),
        ("Mod", [a, divisor], {}, np.mod(a, divisor)),
        ("Mod", [a, divisor], {"fmod": 1}, np.fmod(a, divisor)),
        ("BitShift", [a, b], {"direction": "LEFT"}, np.left_shift(a, b)),
        ("BitShift", [a, b], {"direction": "RIGHT"}, np.right_shift(a, b)),
        ("BitwiseNot", [a], {}, ~a),
        ("Abs", [a], {}, np.abs(a)),
        ("Sign", [a], {}, np.sign(a)),
        ("Clip", [a, dtype(3), dtype(50)], {}, np.clip(a, 3, 50)),
        ("Where", [a > b, a, b], {}, np.maximum(a, b)),
    ]
    if dtype in SIGNED:
        cases += [("Neg", [a], {}, -a), ("Relu", [a], {}, np.maximum(a, 0))]
    for op, inputs, attributes, expected in cases:
        (actual,) = run_node(op, inputs, opset=28, **attributes)
        np.testing.assert_array_equal(actual, expected, op, strict=True)


@pytest.mark.parametrize("constant", [(), (1,), (0, 1)])
def test_integer_division_truncates_and_survives_what_would_trap(constant):
    lowest = np.iinfo(np.int64).min
    a, b = np.array([-7, 8, 5, lowest]), np.array([2, -3, 6, -1])
    check_node("Div", [a, b], constant=constant, expected=[np.array([-3, -2, 0, lowest])])
    check_node("Mod", [a, b], constant=constant, expected=[np.array([1, -1, 5, 0])])
    a, b = np.array([5, -(2**31)], np.int32), np.array([6, -1], np.int32)
    check_node("Div", [a, b], constant=constant, expected=[np.array([0, -(2**31)], np.int32)])


@pytest.mark.parametrize(("op", "function"), [("Min", np.minimum), ("Max", np.maximum)])
def test_min_and_max_keep_nans_in_either_order(op, function):
    x = random(1000)
    x[::7] = np.nan
    one = np.array([0.25], np.float32)
    check_node(op, [x, one], constant=[1], expected=[function(x, one)])
    check_node(op, [one, x], expected=[function(x, one)])


@pytest.mark.parametrize("count", [1, 3, 5, 6, 14])
@pytest.mark.parametrize("op", ["Min", "Max", "Sum", "Mean"])
def test_any_number_of_inputs(op, count):
    shapes = [(70,), (1, 1), (3, 1, 70), (9, 1), ()]
    check_node(op, [random(*shapes[index % 5], seed=index) for index in range(count)])


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((2, 24, 56, 57), (24, 1, 1)),
        ((2, 24, 56, 57), ()),
        ((2, 3, 999, 5), (5,)),
        ((3, 130, 384), (3, 130, 1)),
        ((3, 130, 770), (770,)),
        ((4000, 3), (4000, 1)),
        ((7, 1, 9, 1, 40), (11, 1, 3, 1)),
        ((0, 5), (1, 5)),
        ((), ()),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
def test_broadcasts(a, b, dtype):
    x, y = (np.asarray(100 * random(*shape, seed=seed)).astype(dtype) for seed, shape in enumerate((a, b)))
    check_node("Sub", [x, y], expected=[x - y], tolerance=0)
    check_node("Sub", [y, x], constant=[0], expected=[y - x], tolerance=0)


@pytest.mark.parametrize("other", [(2, 24, 30, 31), (24, 1, 1), (2, 24, 1, 1), (2, 1, 30, 31), (31,)])
def test_a_channels_last_input_gives_a_channels_last_output(other):
    feed = {"x": random(2, 30, 31, 24), "z": random(*other)}
    text = "t = Transpose<perm=[0,3,1,2]>(x)  s = Mul(z, t)  y = Transpose<perm=[0,2,3,1]>(s)"
    model = parse_model(text, feed)
    check_model(model, feed, tolerance=0)
    plain = tolva.Model(model, optimize=False)
    plain.run(feed)
    assert [step.kernel for step in plain.plan] == ["view", "elementwise", "view"]


def test_reversed_and_spaced_views():
    feed = {"x": random(60, 90)}
    constants = {"first": [-1, -1], "last": [-99, -99], "axes": [0, 1], "steps": [-2, -3]}
    check_model(
        parse_model("v = Slice(x, first, last, axes, steps)  y = Exp(v)", feed, ["y"], constants), feed
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("exponent", [2, 3, 4, 1, 0, -1, 0.5, -0.5, -2, 2.5, np.nan])
def test_powers_agree_however_the_exponent_comes(exponent):
    x = np.concatenate([SPECIAL, random(90)]).astype(np.float32)
    (alone,) = run_node("Pow", [x, np.float32(exponent)], constant=[1])
    np.testing.assert_allclose(alone, np.power(x.astype(np.float64), np.full(100, exponent)), rtol=3e-7)
    assert_same(run_node("Pow", [x, np.full(100, exponent, np.float32)])[0], alone)


def test_powers_of_mixed_dtypes():
    check_node("Pow", [np.array([3, -2, 2, -1]), np.array([39, 63, -1, -3], np.int32)],
               expected=[np.array([3**39, -(2**63), 0, -1])])  # fmt: skip
    check_node("Pow", [np.array([9, 10], np.int32), np.float32(0.5)], expected=[np.array([3, 3], np.int32)])
    check_node("Pow", [np.float32([-1, -1]), np.array([2**40, 2**40 + 1])], expected=[np.float32([1, -1])])


@pytest.mark.parametrize("bounds", [(-1, 1), (None, 0.5), (0.5, None), (None, None), (1, -1)])
def test_clip(bounds):
    x = random(50, 50)
    check_node("Clip", [x, *(None if bound is None else np.float32(bound) for bound in bounds)], tolerance=0)
    given = {name: float(bound) for name, bound in zip(("min", "max"), bounds, strict=True) if bound}
    check_node("Clip", [x], opset=10, expected=[np.clip(x, bounds[0], bounds[1])], **given)


def test_logic():
    a, b = random(40, 1, 33) > 0, random(19, 33) > 0
    for op in ("And", "Or", "Xor", "Equal"):
        check_node(op, [a, b])
    check_node("Not", [a])


@pytest.mark.parametrize("dtype", [*FLOATS, np.bool_, np.complex64, np.complex128, np.str_])
def test_where(dtype):
    condition = random(30, 1, 21) > 0
    x, y = (np.round(9 * random(*shape)).astype(dtype) for shape in ((17, 21), (30, 1, 1)))
    x, y = (array.astype(object) if dtype is np.str_ else array for array in (x, y))
    check_node("Where", [condition, x, y], expected=[np.where(condition, x, y)], tolerance=0)


def test_equal_strings():
    words = np.array(["", "a", "ab", "ä", "a\0b", "a\0c"], object)
    check_node("Equal", [words[:, None], words], expected=[np.eye(6, dtype=bool)])


@pytest.mark.parametrize("dtype", [*FLOATS, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fnuz])
def test_nans_and_infinities_are_found(dtype):
    x = np.array(SPECIAL * 5).astype(dtype)
    wide = x.astype(np.float64)
    check_node("IsNaN", [x], expected=[np.isnan(wide)])
    check_node("IsInf", [x], expected=[np.isinf(wide)])
    check_node("IsInf", [x], detect_negative=0, expected=[wide == np.inf])
    check_node("IsInf", [x], detect_positive=0, expected=[wide == -np.inf])


def test_operators_with_a_slope_a_bias_or_a_gate():
    x = random(2, 16, 9, 9)
    check_node("PRelu", [x, random(16, 1, 1)], constant=[1], tolerance=0)
    check_node("PRelu", [np.array([-3, 4]), np.array([2])], expected=[np.array([-6, 4])])
    check_node("Shrink", [x], lambd=0.4, bias=0.25)
    check_node("Shrink", [np.arange(-5, 6, dtype=np.int8)], lambd=1.5, bias=1.5)
    check_node("Gelu", [x])
    check_node("SwiGLU", [x, x[::-1]], opset=28, alpha=1.7, oracle="onnx")
    for approximate in ("none", "tanh"):
        check_node("GeGLU", [x, x[::-1]], opset=29, approximate=approximate, oracle="onnx")


@pytest.mark.parametrize(
    ("op", "inputs", "message"),
    [
        ("Add", [random(2, 3), random(4)], r"\(2, 3\).*\(4,\)"),
        ("Add", [random(2), np.arange(2)], "one dtype"),
        ("PRelu", [random(3, 1), random(3, 4)], "does not broadcast"),
        ("Clip", [random(3), random(3)], "one element"),
        ("SwiGLU", [random(3, 4), random(1, 4)], "must have size 3"),
        ("Sqrt", [np.arange(2)], "int64"),
    ],
)
def test_what_cannot_work_is_refused(op, inputs, message):
    with pytest.raises((tolva.ShapeError, tolva.ModelError), match=message):
        run_node(op, inputs, opset=29)


@pytest.mark.parametrize(
    "text",
    [
        "a = Mul(n, three)  b = Sub(a, n)  size = Div(b, two)",
        "a = Neg(n)  b = Div(a, two)  c = Abs(b)  d = Mod(n, two)  e = Add(c, c)  size = Add(e, d)",
        "a = Equal(n, minus)  size = Where(a, three, n)",
        "a = Less(n, minus)  b = Not(a)  c = And(b, b)  d = Cast<to=7>(c)  size = Mul(d, n)",
        "a = Cast<to=6>(n)  b = Cast<to=7>(a)  c = Max(b, minus)  size = Relu(c)",
    ],
)
def test_arithmetic_on_sizes_leaves_no_step(text):
    constants = {"two": [2], "three": [3], "minus": [-1]}
    for length in (7, 10):
        feed = {"x": random(length)}
        nodes = f"n = Shape(x)  {text}  r = Reshape(x, size)  y = Exp(r)"
        model = parse_model(nodes, feed, ["y"], constants, shapes={"x": ["n"]})
        steps = check_model(model, feed, expected=[np.exp(feed["x"])]).plan.steps
        assert {step.type for step in steps} <= {"Reshape", "Exp"}


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64])
@pytest.mark.parametrize("width", [3, 40, 700])
def test_results_go_straight_into_a_concatenation(width, dtype):
    x, z = (9 * random(5, 61, width)).astype(dtype), (9 * random(width)).astype(dtype)
    feed = {"x": x, "z": z}
    model = parse_model("a = Sub(x, z)  b = Neg(x)  c = Concat<axis=2>(a, b)  y = Abs(c)", feed)
    steps = check_model(
        model, feed, expected=[np.abs(np.concatenate([x - z, -x], 2))], tolerance=0
    ).plan.steps
    assert [step.kernel for step in steps if step.type == "Concat"] == ["in place"]
