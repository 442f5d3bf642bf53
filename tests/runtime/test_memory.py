import sys

import numpy as np
import pytest

import tolva
from tests.runtime.small_models import in_new_process, tower
from tests.support import assert_close, check_model, parse_model, random


def with_allocator(proto, allocator, **options):
    return tolva.Model(proto, tolva.Context(threads=1, allocator=allocator), **options)


def test_the_arena_is_close_to_the_peak_of_live_tensors():
    model = with_allocator(tower(depth=8), None, optimize=False)
    x = random(4096, 64)
    model(x)
    assert 3 * x.nbytes <= model.plan.live_bytes <= model.plan.arena_bytes <= 1.15 * 3 * x.nbytes


def test_models_that_share_an_allocator_need_the_largest_arena():
    pool = tolva.Allocator()
    models = [with_allocator(tower(), pool) for _ in range(3)]
    for _ in range(2):
        for model, rows in zip(models, (300, 2000, 1500), strict=True):
            model(random(rows, 64))
    largest = models[1].plan.arena_bytes
    assert (pool.in_use, pool.peak) == (0, largest)
    assert largest <= pool.reserved <= 1.07 * largest
    pool.trim()
    assert pool.reserved == 0


@pytest.mark.parametrize("limit", ["limit", "max_block"])
def test_a_limit_refuses_a_run_before_anything_is_allocated(limit):
    pool = tolva.Allocator(**{limit: 100_000})
    model = with_allocator(tower(), pool)
    with pytest.raises(tolva.LimitError, match=f"{limit} is 100000"):
        model(random(4096, 64))
    assert (pool.peak, pool.reserved) == (0, 0)
    assert model(random(2, 64)).shape == ()


def test_an_arena_may_fill_the_limit_exactly():
    x = random(1001, 64)
    free = with_allocator(tower(), None)
    expected = free(x)
    pool = tolva.Allocator(limit=free.plan.arena_bytes)
    assert with_allocator(tower(), pool)(x) == expected
    assert pool.reserved == pool.limit


@pytest.mark.parametrize("text", ["y = ConstantOfShape(n)", "t = ConstantOfShape(n)  y = Softmax(t)"])
def test_sizes_that_data_decides_are_limited_too(text):
    proto = parse_model(text, {"n": np.int64([1])})
    pool = tolva.Allocator(limit=1 << 20)
    with pytest.raises(tolva.LimitError):
        with_allocator(proto, pool)([1 << 20])
    with pytest.raises(tolva.LimitError):
        tolva.Model(proto)([1 << 46])
    kept = with_allocator(proto, pool)([100_000])
    assert (kept.shape, pool.in_use) == ((100_000,), 0)


MIB = 1 << 20
THREE_OUTPUTS = {
    "planned": "a = Neg(x)  b = Abs(x)  c = Exp(x)",
    "copied at the end": "a = Identity(x)  b = Identity(x)  c = Identity(x)",
    "sized by data": "a = Expand(one, n)  b = Neg(a)  c = Abs(a)",
    "by running": "a = Compress(x, all)  b = Compress<axis=0>(x, all)  c = Compress<axis=-1>(x, all)",
    "from a branch": "a, b, c = If<then_branch = f () => (float[] p, float[] q, float[] r)"
    " { p = Expand(one, n)  q = Neg(p)  r = Abs(p) },"
    " else_branch = g () => (float[] s, float[] t, float[] u) { s = Neg(one)"
    "  t = Abs(one)  u = Exp(one) }>(yes)",
}


@pytest.mark.parametrize("count", [MIB // 4, 1000])
@pytest.mark.parametrize("text", THREE_OUTPUTS.values(), ids=THREE_OUTPUTS)
def test_a_limit_counts_all_outputs_together_until_the_caller_has_them(text, count):
    feed = {"x": random(count), "one": random(1), "n": np.int64([count])}
    feed |= {"all": np.ones(count, bool), "yes": np.array(True)}
    proto, size = parse_model(text, feed, ["a", "b", "c"]), feed["x"].nbytes
    tight = tolva.Allocator(limit=3 * size - 1)
    with pytest.raises(tolva.LimitError, match=f"limit is {tight.limit}"):
        with_allocator(proto, tight).run(feed)
    model = with_allocator(proto, tolva.Allocator(limit=8 * size))
    held = [model.run(feed) for _ in range(4)]
    assert sum(array.nbytes for result in held for array in result) == 12 * size


def test_a_limit_counts_outputs_with_the_arena_but_not_the_callers_arrays():
    feed = {"x": random(512, 512)}
    proto = parse_model("a = MatMul(x, x)  y = MatMul(a, x)", feed)
    needed = tolva.Model(proto, tolva.Context(threads=1)).plan.arena_bytes + MIB
    assert with_allocator(proto, tolva.Allocator(limit=needed)).run(feed)[0].nbytes == MIB
    pool = tolva.Allocator(limit=needed - 1)
    with pytest.raises(tolva.LimitError, match=f"{needed} bytes are needed"):
        with_allocator(proto, pool).run(feed)
    assert pool.reserved == 0
    with_allocator(proto, pool).run(feed, out={"y": np.empty((512, 512), np.float32)})


@pytest.mark.parametrize(
    "text",
    [
        "many = Expand(word, n)  both = StringConcat(many, many)  y = Equal(both, many)",
        "s = SplitToSequence(x)  m = SequenceMap<body = f (float[] a) => (float[] b) { b = Expand(a, n) }>(s)"
        "  y = SequenceLength(m)",
    ],
    ids=["strings", "results of a body"],
)
def test_a_limit_counts_what_piles_up_during_a_run(text):
    feed = {"word": np.array(["w" * 4000], object), "x": random(1000), "n": np.int64([1000])}
    model = with_allocator(parse_model(text, feed), tolva.Allocator(limit=MIB))
    for _ in range(2):
        with pytest.raises(tolva.LimitError):
            model.run(feed)
        model.run(feed | {"n": np.int64([100])})


def test_the_memory_of_a_dropped_result_serves_the_next():
    model = tolva.Model(parse_model("y = Neg(x)", {"x": random(1)}, shapes={"x": ["n"]}))
    x = np.ones(1_000_000, np.float32)
    held = model(x)
    address = model(x).ctypes.data
    assert held.ctypes.data != address == model(x[:-1]).ctypes.data


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.measures_memory
def test_ten_thousand_shapes_need_no_more_than_the_largest(tmp_path):
    script = """
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096
        model = tolva.Model(path, tolva.Context(threads=1))
        x = np.ones((10_000, 4), np.float32)
        model(x)
        start = resident()
        for rows in range(1, 10_000):
            model(x[:rows])
        print(resident() - start)
    """
    assert int(in_new_process(script, tower(depth=1, width=4), tmp_path)) < 8 << 20


@pytest.mark.measures_memory
@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_a_narrow_model_makes_no_copy_of_a_source_in_memory(precision, tmp_path):
    script = f"""
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
        contents = open(path, "rb").read()
        start = peak()
        tolva.Model(contents, tolva.Context(threads=1), precision={precision!r})
        print((peak() - start) / len(contents))
    """
    weights = {f"w{index}": random(1024, 1024, seed=index) for index in range(24)}
    text = "  ".join(f"x{index + 1} = MatMul(x{index}, {name})" for index, name in enumerate(weights))
    source = parse_model(text, {"x0": random(2, 1024)}, [f"x{len(weights)}"], weights)
    assert float(in_new_process(script, source, tmp_path)) < 1


JOINS = {
    "both parts": ("a = Neg(x)  b = Abs(x)  y = Concat<axis=0>(a, b)", ["y"], 1),
    "nested": (
        "a = Neg(x)  b = Abs(x)  c = Concat<axis=0>(a, b)  d = Exp(c)  y = Concat<axis=0>(d, c)",
        ["y"],
        2,
    ),
    "a part twice": ("a = Neg(x)  y = Concat<axis=0>(a, x, a)", ["y"], 0),
    "a part in two": (
        "a = Neg(x)  b = Abs(x)  y = Concat<axis=0>(a, b)  z = Concat<axis=0>(b, a)",
        ["y", "z"],
        1,
    ),
    "a part is an output": ("a = Neg(x)  b = Abs(x)  y = Concat<axis=0>(a, b)", ["a", "y"], 1),
    "the whole is overwritten": (
        "a = Neg(x)  b = Abs(x)  c = Concat<axis=0>(a, b)  y = Exp(c)  z = Exp(a)",
        ["y", "z"],
        1,
    ),
    "a part is overwritten": (
        "a = Neg(x)  b = Abs(x)  c = Concat<axis=0>(a, b)  z = Exp(b)  y = Exp(c)",
        ["y", "z"],
        1,
    ),
    "interleaved": ("a = Neg(x)  b = Abs(x)  y = Concat<axis=1>(a, b)", ["y"], 1),
    "a transposed part": ("a = Neg(x)  b = Abs(x)  t = Transpose(b)  y = Concat<axis=0>(a, t)", ["y"], 0),
}


@pytest.mark.parametrize(("text", "outputs", "free_joins"), JOINS.values(), ids=JOINS)
def test_parts_of_a_concatenation_are_made_in_place_where_that_is_safe(text, outputs, free_joins):
    feed = {"x": random(5, 5)}
    proto = parse_model(text, feed, outputs)
    check_model(proto, feed)
    steps = tolva.Model(proto, optimize=False).plan.steps
    assert sum(step.kernel == "in place" for step in steps) == free_joins


# Each makes the parts `a` and `b`, lists what is joined, and says whether that then costs nothing.
CHANNEL_JOINS = {
    "two branches": ("a = Conv(x, one)  b = Conv<pads=[1,1,1,1]>(x, three)", "a, b", True),
    "a part feeds the next": ("a = Conv(x, one)  b = Conv<group=20, pads=[1,1,1,1]>(a, each)", "b, a", True),
    "a chain": (
        "a = Conv(x, one)  t = Conv(x, other)  b = Conv<group=20, pads=[1,1,1,1]>(t, each)",
        "b, a",
        True,
    ),
    "an enlarged part": (
        'a = Conv(x, one)  t = Conv<strides=[2,2]>(x, other)  b = Resize(t, "", double)',
        "b, a",
        True,
    ),
    "a blended part": (
        'a = Conv(x, one)  t = Conv<strides=[2,2]>(x, other)  b = Resize<mode="linear">(t, "", double)',
        "b, a",
        True,
    ),
    "pooled parts": (
        "a = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)  t = Conv(x, one)"
        "  b = AveragePool<kernel_shape=[2,2], pads=[0,0,1,1]>(t)",
        "b, a",
        True,
    ),
    "a part is copied": ("a = Conv(x, one)  b = Neg(x)", "x, a, b", False),
    "a part twice": ("a = Conv(x, one)", "a, a", False),
    "another order wins": ("a = Conv(x, one)  b = Tile(x, twice)", "a, b", False),
    "a part outlives it": (
        "p = Conv(x, one)  t = Concat<axis=1>(p, x)  a = Exp(t)  b = Abs(p)",
        "a, b",
        True,
    ),
}


@pytest.mark.parametrize("size", [(1, 16, 2, 2), (2, 16, 14, 10), (1, 16, 96, 96)])
@pytest.mark.parametrize(("text", "parts", "free"), CHANNEL_JOINS.values(), ids=CHANNEL_JOINS)
def test_channels_are_written_straight_into_a_concatenation(text, parts, free, size):
    feed = {"x": random(*size)}
    weights = {"one": (20, 16, 1, 1), "other": (20, 16, 1, 1), "three": (37, 16, 3, 3), "each": (20, 1, 3, 3)}
    constants = {name: random(*shape, seed=len(name)) / 8 for name, shape in weights.items()}
    constants |= {"twice": np.int64([1, 2, 1, 1]), "double": np.float32([1, 1, 2, 2])}
    model = check_model(parse_model(f"{text}  y = Concat<axis=-3>({parts})", feed, ["y"], constants), feed)
    assert model.plan.steps[-1].kernel == ("in place" if free else "Concat") or size[2] == 2


def test_dynamic_steps_overwrite_only_what_nobody_needs():
    text = "a = Compress<axis=0>(x, keep)  b = Neg(a)  v = Transpose(b)  c = Exp(b)"
    text += "  d = Add(c, a)  e = Abs(d)  y = MatMul(v, e)"
    feed = {"x": random(300, 20), "keep": random(300) > 0}
    check_model(parse_model(text, feed), feed)

    pool = tolva.Allocator()
    chain = parse_model("a = Compress<axis=0>(x, keep)  b = Neg(a)  c = Abs(b)  y = ReduceMax(c)", feed)
    kept = feed["x"][feed["keep"]]
    assert_close(with_allocator(chain, pool, optimize=False)(**feed), np.abs(kept).max(keepdims=True))
    assert pool.peak < 1.5 * kept.nbytes


def test_a_lack_of_memory_names_the_largest_result():
    feed = {"x": random(1)}
    proto = parse_model("a = Neg(x)  y = Expand(a, shape)", feed, ["y"], {"shape": np.int64([1 << 20] * 2)})
    with pytest.raises(tolva.LimitError, match=r"\(Expand\).*1048576, 1048576.*bytes are needed"):
        tolva.Model(proto).run(feed)
