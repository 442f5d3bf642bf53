"""Each allocation of a task fails in turn. The outcome is a LimitError or the right result, and no leak."""

import contextlib
import gc
import itertools
import os

import numpy as np
import pytest

import tolva
from tests.generate import tiny_decoder
from tests.passes.quantized.support import quantized_model, random_bytes
from tests.random_graphs.generate import generate
from tests.runtime.small_models import long_loop, perceptron
from tests.support import assert_close, parse_model, random
from tolva import _core, ops

# Set it to a range, such as 0:500, for a longer search.
SEEDS = range(*map(int, os.environ.get("TOLVA_FAILURE_SEEDS", "0:12").split(":")))
# Under ASan every small request is an allocation of its own, so there are too many to try all.
MOST_TRIES = 60 if "LD_PRELOAD" in os.environ else 10**6
PLENTY = 10**9


def fail_each_allocation(task, live_blocks):
    """`task` returns a list of arrays."""
    expected = [array.copy() for array in task()]
    _core.fail_allocation(PLENTY)
    task()
    allocations = PLENTY - _core.fail_allocation(-1)
    blocks = live_blocks()
    for count in itertools.count(step=1 + allocations // MOST_TRIES):
        _core.fail_allocation(count)
        try:
            results = task()
        except tolva.LimitError:
            results = None
        finally:
            failed = _core.fail_allocation(-1) < 0
        assert failed or results is not None
        # What only saves time, such as a cache, may be done without.
        for actual, wanted in zip(results or [], expected, strict=results is not None):
            assert_close(actual, wanted, 2e-5)
        results = actual = None
        gc.collect(0)
        assert _core.live_blocks() == blocks or live_blocks() == blocks, f"allocation {count} leaks"
        if not failed:
            assert count > 0
            return


@pytest.mark.parametrize("seed", SEEDS)
def test_while_a_random_graph_is_loaded_built_and_run(seed, live_blocks):
    cases = map(generate, itertools.count(100 * seed))
    case = next(case for case in cases if len(case.model.graph.node) < 14 and not case.divides_by_zero)
    source = case.model.SerializeToString()
    context = tolva.Context(threads=1)
    fail_each_allocation(lambda: list(tolva.Model(source, context).run(case.feed)), live_blocks)


def with_options(tmp_path):
    context = tolva.Context(threads=2, parallel=True, allocator=tolva.Allocator())
    model = tolva.Model(perceptron(), context, precision={"MatMul_0": "float16"}, weights="int8")
    model.resize({"x": (3, 8)})
    assert model.plan.steps
    assert model.profile([random(3, 8)], runs=1).steps
    return list(model.run([random(3, 8)], ["a", "y"], before=lambda *_: None, after=lambda *_: None))


def through_files(tmp_path):
    tolva.load(perceptron()).save(tmp_path / "model.onnx")
    tolva.convert(tmp_path / "model.onnx", tmp_path / "model.tolva", packed=True)
    assert len(list(tmp_path.iterdir())) == 2
    return [tolva.Model(tmp_path / "model.tolva")(random(3, 8))[0]]


def through_narrow_files(tmp_path):
    """One product takes a factor into its 16-bit weights, and the other has 4 bits."""
    feed, constants = {"x": random(2, 8)}, {"a": random(8, 64), "g": random(64), "b": random(64, 64)}
    source = parse_model("p = MatMul(x, a)  m = Mul(p, g)  y = Gemm(m, b)", feed, constants=constants)
    precision = {"type:MatMul": "float16", "type:Mul": "float16"}
    tolva.convert(source, tmp_path / "model.tolva", precision=precision, weights={"type:Gemm": "int4"})
    exported = tolva.load(tmp_path / "model.tolva").to_onnx()
    return list(tolva.Model(exported, tolva.Context(threads=1)).run(feed))


def with_the_builder(tmp_path):
    x = ops.Data("x", shape=["n", 4], dtype="float32")
    graph = tolva.Graph("net", inputs=[x], outputs=[ops.Relu(x[:, 1:] * 2, name="y")])
    assert graph.infer_shapes()["y"].shape == ("n", 3)
    return [tolva.Model(graph.extract(["x"], ["y"]).to_onnx())(random(2, 4))]


def with_edits(tmp_path):
    x = ops.Data("x", shape=[2])
    doubled = ops.Add(x, x, name="doubled")
    branch = tolva.Graph("branch", outputs=[doubled - x], captures=[doubled])
    graph = tolva.Graph("net", [x], {"y": ops.If(np.array(True), then_branch=branch, else_branch=branch)})
    graph.replace("doubled", ops.Softmax(x, name="soft"))
    graph.nodes["soft"].set_attr_axis(0).add_control_input(-x)
    return [tolva.Model(graph, optimize=False)(random(2))]


def with_a_state(tmp_path):
    feed = {"x": random(1, 4), "past": random(0, 4)}
    text = "present = Concat<axis=0>(past, x)  y = ReduceSum(present)"
    state = tolva.Model(parse_model(text, feed, ["y", "present"], shapes={"past": ["n", 4]})).stateful()
    state.run({"x": feed["x"]})
    return [*state.copy().run({"x": feed["x"]}), state["past"]]


def with_a_generator(tmp_path):
    """A search and a draw share a prefix and their runs, under hooks and a profiler."""
    generator, profiler = tiny_decoder.generator(tolva.Model(tiny_decoder.graph())), _core.Profiler()
    request = {"max_tokens": 2, "logprobs": 1, "on_logits": lambda *_: None, "should_stop": lambda _: False}
    replies = [
        generator.start([1, 2], beams=2, **request),
        generator.start([1, 3], temperature=2, top_k=5, seed=0, **request),
    ]
    generator.advance(replies, 0, None, None, -1, profiler)
    assert profiler.readings()
    return [np.float32([reply.tokens(), [own for own, _ in reply.logprobs()]]) for reply in replies]


def with_narrow_weights(tmp_path):
    """A float16 file with a tied table and merged projections, whose weights are then asked for again."""
    feed = {"ids": np.array([1, 2])}
    constants = {name: random(136, 128, dtype=np.float16, seed=seed) / 12 for seed, name in enumerate("ab")}
    text = """e = Gather(a, ids)  t = Transpose(a)  u = Transpose(b)  p = MatMul(e, t)  q = MatMul(e, u)
        v = Reshape(p, flat)  w = Reshape(q, flat)  y = Mul(v, w)"""
    source = parse_model(text, feed, constants=constants | {"flat": [-1]})
    return list(tolva.Model(source, tolva.Context(threads=1), weights="int8").run(feed, ["p", "y"]))


def in_int8(tmp_path):
    """A factor goes into the scales, and then the weights are asked for without it."""
    feed, constants = {"x": random(2, 160)}, {"w": random(160, 128), "g": random(128)}
    source = parse_model("p = MatMul(x, w)  y = Mul(p, g)", feed, constants=constants)
    return list(tolva.Model(source, tolva.Context(threads=1), precision="int8").run(feed, ["p", "y"]))


def with_int8_layers(tmp_path):
    """A chain that says which of its layers is not int8, and an LSTM in a file's own codes."""
    text = """a = Conv(x, u)  b = Conv<group=64>(a, v)  c = Reshape(b, steps)
        y = com.microsoft.DynamicQuantizeLSTM<hidden_size=64>(c, w, w, "", "", "", "", "", s, z, s, z)"""
    constants = {"u": random(64, 64, 1, 1), "v": random(64, 1, 2, 2), "w": np.int8(20 * random(1, 64, 256))}
    constants |= {"steps": [4, 1, 64], "s": np.float32([1e-3]), "z": np.int8([0])}
    feed = {"x": random(1, 64, 3, 3)}
    source = parse_model(text, feed, constants=constants)
    return list(tolva.Model(source, tolva.Context(threads=1), precision="int8").run(feed, ["b", "y"]))


def with_quantised_attention(tmp_path):
    """Merged projections with a bias, bytes that are moved, attention, a table and a norm."""
    text = """d = DQ[mid](x)  k = DQ[unit](w)  u = DQ[fine](w)
        p = MatMul(d, k)  e = QDQ[coarse](p)  f = Add(e, b)  g = Reshape(f, heads)  q = QDQ[coarse](g)
        o = MatMul(d, u)  h = QDQ[coarse](o)  i = Add(h, b)  r = Reshape(i, heads)  v = QDQ[coarse](r)
        t = Transpose<perm=[0, 2, 1]>(v)  s = MatMul(q, t)  m = Softmax(s)  n = QDQ[unit](m)  a = MatMul(n, v)
        c = QDQ[mid](a)  j = Concat<axis=1>(c, v)  l = QDQ[fine](j)  y = LayerNormalization(l, b)"""
    feed = {"x": random_bytes(3, 8)}
    constants = {"w": random_bytes(8, 64), "b": random(64), "heads": [1, 3, 64]}
    return list(tolva.Model(quantized_model(text, feed, constants), tolva.Context(threads=1)).run(feed))


def with_an_einsum(tmp_path):
    """A chain of two products, whose weights are transposed and reshaped in their encodings."""
    feed = {"x": random(2, 64), "v": random(2, 3)}
    text = 'y = Einsum<equation="bd,hdk,bh->bk">(x, w, v)'
    source = parse_model(text, feed, constants={"w": random(3, 64, 22)})
    models = [tolva.Model(source, tolva.Context(threads=1), weights=name) for name in ("int4", "float16")]
    return [model.run(feed)[0] for model in models]


def with_a_loop(tmp_path):
    return [tolva.Model(long_loop())(np.array(3), np.float32([1]))]


def with_sequences_and_strings(tmp_path):
    feed = {"words": np.array(["a b", "c"], object)}
    text = """
        parts, counts = StringSplit(words)  s = SplitToSequence(parts)  joined = ConcatFromSequence<axis=0>(s)
        twice = StringConcat(joined, joined)  y = RegexFullMatch<pattern="a+|c.">(twice)"""
    return list(tolva.Model(parse_model(text, feed)).run(feed))


@pytest.mark.parametrize(
    "task",
    [
        with_options,
        with_narrow_weights,
        in_int8,
        with_int8_layers,
        with_quantised_attention,
        with_an_einsum,
        through_files,
        through_narrow_files,
        with_the_builder,
        with_edits,
        with_a_state,
        with_a_generator,
        with_a_loop,
        with_sequences_and_strings,
    ],
)
def test_in_the_rest_of_the_interface(task, tmp_path, live_blocks):
    fail_each_allocation(lambda: task(tmp_path), live_blocks)


@pytest.mark.parametrize("count", range(0, 60, 3))
def test_a_model_works_after_a_run_that_ran_out(count):
    model = tolva.Model(perceptron())
    _core.fail_allocation(count)
    try:
        with contextlib.suppress(tolva.LimitError):
            model(random(5, 8))
    finally:
        _core.fail_allocation(-1)
    np.testing.assert_array_equal(model(random(5, 8))[0], tolva.Model(perceptron())(random(5, 8))[0])
