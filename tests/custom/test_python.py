"""Operators, inference and kernels written in Python."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tolva
from tests.support import assert_close, parse_model, random
from tolva import infershape, ops

X = random(2, 3)


def model_of(build, shape=("n", 3), dtype="float32", context=None, **options):
    x = ops.Data("x", shape, dtype)
    return tolva.Model(tolva.Graph("g", [x], [build(x)]), context, **options)


@pytest.fixture
def add():
    made = tolva.register_op(
        "AddCustom",
        inputs=["x1", "x2", tolva.optional("mask"), tolva.dynamic("extra")],
        attrs={"bias": tolva.attr(0, min=0, max=9), "mode": tolva.required(str, choices=["a", "b"])},
        dtypes={"mask": ["bool"]},
    )

    @tolva.kernel(made, dtype="float32")
    def compute(x1, x2, mask, extra, *, bias, mode):
        total = x1 + x2 + sum(extra) + (bias if mode == "a" else -bias)
        return total if mask is None else total * mask

    return made


def test_a_kernel_gets_optional_and_dynamic_inputs_and_attributes(add):
    assert_close(model_of(lambda x: add(x, x, mode="a"))(X), X + X)
    assert_close(model_of(lambda x: add(x, x, None, x, x, bias=2, mode="b"))(X), X + X + (X + X) - 2)
    assert_close(model_of(lambda x: add(x, x, x > 0, mode="a").set_attr_bias(1))(X), (X + X + 1) * (X > 0))


@pytest.mark.parametrize("name", ["m.onnx", "m.tolva"])
@pytest.mark.parametrize("domain", ["", "com.acme"])
def test_a_custom_node_is_saved_and_read(tmp_path, domain, name):
    scale = tolva.register_op("Scaled", domain, attrs={"by": 2.0})
    tolva.kernel(f"{domain}::Scaled")(lambda x, by: x * by)
    x = ops.Data("x", [2, 3])
    tolva.Graph("g", [x], [scale(ops.Neg(x), by=3, name="s")]).save(tmp_path / name)
    node = tolva.load(tmp_path / name).nodes["s"]
    assert (type(node), node.domain, node.attrs) == (scale, domain, {"by": 3.0})
    assert_close(tolva.Model(tmp_path / name)(X), X * -3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "required attribute 'mode'"),
        ({"mode": "c"}, "'c', but must be one of: a, b"),
        ({"mode": "a", "bias": 10}, "10, but must be at most 9"),
        ({"mode": "a", "bias": 0.5}, "must be an integer"),
        ({"mode": "a", "mask": X}, "takes bool"),
    ],
)
def test_the_prototype_is_enforced(add, options, message):
    with pytest.raises(tolva.ModelError, match=message):
        model_of(lambda x: add(x, x, **options))


def test_limits_hold_for_files_too(add):
    with pytest.raises(tolva.ModelError, match=r"'AddCustom_0'.*at least 0"):
        tolva.Model(parse_model('y = AddCustom<bias=-1, mode="a">(x, x)', {"x": X}))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tolva.register_op("Relu"), "built in"),
        (lambda: tolva.register_op("A", "tolva"), "engine's own"),
        (lambda: tolva.register_op(""), "needs a name"),
        (lambda: tolva.register_op("A", outputs=[]), "at least one output"),
        (lambda: tolva.register_op("A", inputs=["x", "x"]), "two inputs"),
        (lambda: tolva.register_op("A", inputs=[tolva.dynamic("x"), "z"]), "only the last"),
        (lambda: tolva.register_op("A", dtypes={"X": "bool"}), "did you mean 'x'"),
        (lambda: tolva.register_op("A", attrs={"a": {}}), "not dict"),
        (lambda: tolva.register_op("A", attrs={"a": tolva.attr(3, max=2)}), "default of attribute 'a'"),
        (lambda: tolva.kernel("Rellu"), "did you mean 'Relu'"),
        (lambda: tolva.kernel("Relu")(object), "method execute"),
    ],
)
def test_a_wrong_registration_is_refused(call, message):
    with pytest.raises(tolva.ConfigError, match=message):
        call()


def test_attributes_arrive_with_their_types():
    attrs = {
        "on": True,
        "big": 2**62 + 1,
        "names": ["a"],
        "table": np.float64([0.1]),
        "gap": tolva.attr(type=int),
    }
    seen = {}
    probe = tolva.register_op("Probe", attrs=attrs | {"steps": [0.5]})
    tolva.kernel(probe)(lambda x, **given: seen.update(given) or x)
    model_of(lambda x: probe(x, steps=(1, 2)))(X)
    assert repr(seen) == repr(attrs | {"gap": None, "steps": [1.0, 2.0]})


def test_inference_keeps_symbols_and_runs_again_with_real_shapes():
    double = tolva.register_op("Double")

    @tolva.inference(double)
    def infer(inputs, attrs):
        rows, columns = inputs[0].shape
        return [(inputs[0].dtype, (rows, columns * 2 if isinstance(columns, int) else -1))]

    @tolva.kernel(double)
    class Kernel:
        def execute(self, inputs, outputs):
            outputs[0][...] = np.tile(inputs[0], 2)

    x = ops.Data("x", ["n", "m"])
    assert double(ops.Concat(x, x, axis=0)).shape == ("2*n", -1)
    assert_close(model_of(lambda x: -double(x), ["n", "m"])(X), -np.tile(X, 2))


def test_a_kernel_sets_a_size_that_data_decides():
    positive = tolva.register_op(
        "Positive", outputs=["y", "text"], infer=lambda i, a: [("float32", [-1]), (str, [])]
    )
    tolva.kernel(positive)(lambda x: (x[x > 0], np.array(f"{(x > 0).sum()} left")))
    model = model_of(positive)
    for array in (X, -abs(X), random(9, 3)):
        values, text = model(array)
        assert (values.tolist(), text.item()) == (array[array > 0].tolist(), f"{(array > 0).sum()} left")


def test_an_assumed_rank_is_checked_when_running():
    total = tolva.register_op(
        "Total", infer=lambda i, a: [(i[0].dtype, infershape.reduce(i[0].shape, 1, assume_rank=2))]
    )
    tolva.kernel(total)(lambda x: x.sum(1))
    model = model_of(lambda x: total(x, name="t"), None)
    assert_close(model(X), X.sum(1))
    with pytest.raises(tolva.ShapeError, match=r"'t'.*was assumed"):
        model(random(2, 3, 4))
    with pytest.raises(tolva.ShapeError, match=r"'t'.*cannot reduce"):
        model(random(2))


@pytest.mark.parametrize("infer", [lambda i, a: 1 / 0, lambda i, a: None, lambda i, a: [(None, [2])]])
def test_failed_inference_names_the_node(infer):
    with pytest.raises(tolva.ModelError, match=r"node 'odd' \(Odd\): its inference"):
        tolva.register_op("Odd", infer=infer)(ops.Data("x", [2]), name="odd")


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x: {}["key"], "raised KeyError"),
        (lambda x: x[:1], r"shape \(1, 3\), but inference gave \(2, 3\)"),
        (lambda x: x.astype(np.float64), "dtype float64, but it must be float32"),
        (lambda x: None, "NoneType"),
        (lambda x: (x, x), "2 values"),
    ],
)
def test_a_failing_kernel_names_the_node(kernel, message):
    odd = tolva.register_op("Odd")
    tolva.kernel(odd)(kernel)
    with pytest.raises(tolva.RunError, match=rf"node 'odd' \(Odd\): its kernel .*{message}"):
        model_of(lambda x: odd(x, name="odd"))(X)


def test_an_operator_without_a_kernel_is_reported():
    lonely = tolva.register_op("Lonely")
    tolva.kernel(lonely, dtype="int32")(lambda x: x)
    with pytest.raises(tolva.UnsupportedError, match=r"Lonely.*float32"):
        model_of(lonely)


@pytest.mark.parametrize("size", [3, 10_000])
def test_casts_surround_a_kernel_of_another_float_type(size):
    add = tolva.register_op("Add16", inputs=["a", "b", "index"])
    seen = []
    tolva.kernel(add, dtype="float16")(
        lambda a, b, index: seen.extend([a.dtype, b.dtype, index.dtype]) or a + b
    )
    array, constant = random(2, size), random(size)
    result = model_of(lambda x: add(x, constant, np.array(1)), ["n", size])(array)
    assert seen == [np.float16, np.float16, np.int64]
    assert_close(result, (array.astype(np.float16) + constant.astype(np.float16)).astype(np.float32), 0)


def test_the_exact_dtype_wins_and_then_the_wider_one():
    which = tolva.register_op("Which")
    for dtype in ("float64", "float16"):
        tolva.kernel(which, dtype=dtype)(lambda x: np.full_like(x, x.itemsize))
    assert [model_of(which, dtype=dtype)(X)[0, 0] for dtype in ("float16", "float32", "float64")] == [2, 8, 8]


@pytest.mark.parametrize("optimize", [True, False])
def test_no_pass_swallows_a_replaced_kernel(optimize):
    tolva.kernel("Relu", dtype="float32")(lambda x: x + 100)
    weights = random(3, 3)
    model = model_of(lambda x: ops.Relu(x @ weights + 1) * ops.Relu(np.float32([-1])), optimize=optimize)
    assert_close(model(X), (X @ weights + 101) * 99)
    assert [step.kernel for step in model.plan.steps if step.type == "Relu"] == ["python"] * 2
    assert_close(model_of(ops.Relu, dtype="float64")(X), np.maximum(X, 0).astype(np.float64))


@pytest.mark.parametrize("constant", [True, False])
def test_a_replaced_kernel_serves_inside_a_branch(constant):
    tolva.kernel("Neg")(lambda x: x * 5)

    def build(x):
        branch = tolva.Graph("b", outputs=[-x + 1])
        return ops.If(True if constant else x[0, 0] > 0, then_branch=branch, else_branch=branch)

    assert_close(model_of(build)(X), X * 5 + 1)


def test_a_model_keeps_the_kernels_that_it_was_built_with():
    def build(x):
        return ops.Abs(ops.Neg(x, name="inner"))

    plain = model_of(build)
    tolva.kernel("Neg")(lambda x: x * 2)
    doubling = model_of(build)
    tolva.kernel("Neg")(lambda x: x * 3)
    tripling = model_of(build)
    assert (tolva.unregister("Neg"), tolva.unregister("Neg")) == (True, False)
    for model, factor in ((plain, -1), (doubling, 2), (tripling, 3), (model_of(build), -1)):
        assert_close(model.run([X], ["inner"])[0], X * factor)


def test_unregistering_removes_the_operator(add):
    source = parse_model('y = AddCustom<mode="a">(x, x)', {"x": X})
    model = tolva.Model(source)
    tolva.unregister(add)
    assert_close(model(X), X + X)
    with pytest.raises(tolva.UnsupportedError, match="AddCustom"):
        tolva.Model(source)


def test_a_class_goes_through_its_stages():
    log = []
    staged = tolva.register_op("Staged", attrs={"bias": 1})

    @tolva.kernel(staged)
    class Kernel:
        def __init__(self, **attrs):
            log.append(attrs)

        def prepare(self, inputs, outputs):
            log.append(("prepare", inputs[0].shape))

        def resize(self, inputs, outputs):
            log.append(("resize", outputs[0].shape))

        def execute(self, inputs, outputs):
            np.negative(inputs[0], out=outputs[0])

        def close(self):
            log.append("close")

    with model_of(staged) as model:
        for array in (X, X, random(5, 3)):
            assert_close(model(array), -array)
    gc.collect()
    assert log == [{"bias": 1}, ("prepare", ("n", 3)), ("resize", (2, 3)), ("resize", (5, 3)), "close"]


def test_concurrent_runs_get_instances_of_their_own():
    both_inside = threading.Barrier(2, timeout=30)
    keeper = tolva.register_op("Keeper")

    @tolva.kernel(keeper)
    class Kernel:
        def execute(self, inputs, outputs):
            self.kept = inputs[0]
            both_inside.wait()
            return self.kept

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(model_of(keeper), [X, -X])
    assert (first.tolist(), second.tolist()) == (X.tolist(), (-X).tolist())


def test_python_kernels_on_parallel_branches_run_alone_on_the_callers_thread():
    shift, threads = tolva.register_op("Shift", attrs={"by": 0}), set()

    @tolva.kernel(shift)
    def add(x, by):
        threads.add(threading.get_ident())
        time.sleep(0.002)  # Long enough for a worker to take another branch.
        return x + by

    context = tolva.Context(threads=3, parallel=True)
    x, large = ops.Data("x", [1 << 18]), np.ones(1 << 18, np.float32)
    model = tolva.Model(tolva.Graph("g", [x], [ops.Sum(*[shift(x, by=by) for by in range(6)])]), context)
    assert_close(model(large), large * 6 + 15)
    assert threads == {threading.get_ident()}


def test_converting_does_not_fold_a_replaced_kernel(tmp_path):
    tolva.kernel("Neg")(lambda x: x * 5)
    x = ops.Data("x", [2, 3])
    tolva.convert(tolva.Graph("g", [x], [x + ops.Neg(np.float32([1]))]), tmp_path / "m.tolva")
    assert_close(tolva.Model(tmp_path / "m.tolva")(X), X + 5)


def test_precision_chooses_among_kernels():
    which = tolva.register_op("Which")
    for dtype in ("float32", "float16"):
        tolva.kernel(which, dtype=dtype)(lambda x: np.full_like(x, x.itemsize))
    tolva.kernel("Neg", dtype="float16")(lambda x: x * 10)
    model = model_of(
        lambda x: ops.Neg(which(x, name="w"), name="n"), precision={"w": "float16", "n": "float16"}
    )
    assert_close(model(X), np.full_like(X, 20))


def test_a_providers_kernel_serves_only_a_device_that_names_it():
    tolva.kernel("Neg", provider="acme")(lambda x: x * 2)
    tolva.kernel("Abs", provider="other")(lambda x: x * 2)
    for provider, factor in ((None, -1), ("other", -1), ("acme", 2)):
        assert_close(
            model_of(ops.Neg, context=tolva.Context(devices=[tolva.CPU(provider=provider)]))(X), X * factor
        )
    tolva.kernel("Neg")(lambda x: x * 3)
    assert_close(model_of(ops.Neg, context=tolva.Context(devices=[tolva.CPU(provider="acme")]))(X), X * 2)
    assert_close(model_of(ops.Neg)(X), X * 3)


def test_a_provider_without_kernels_is_an_error():
    misspelt, right = (tolva.Context([tolva.CPU(provider=name)]) for name in ("acmee", "acme"))
    tolva.kernel("Neg", provider="acme")(lambda x: x * 2)
    assert_close(model_of(ops.Neg, context=right)(X), X * 2)
    with pytest.raises(tolva.ConfigError, match="provider 'acmee'; did you mean 'acme'"):
        model_of(ops.Neg, context=misspelt)
    tolva.unregister("Neg")
    with pytest.raises(tolva.ConfigError, match="no kernel is registered for the provider 'acme'"):
        model_of(ops.Neg, context=right)


def test_the_plan_shows_the_type_that_a_kernel_really_gets():
    narrow = tolva.register_op("Narrow")
    tolva.kernel(narrow, dtype="float16")(lambda x: x)
    step = model_of(lambda x: narrow(x, name="n")).plan["n"]
    assert step.dtype == "float16"
    assert "no kernel is registered" in step.reason


def test_a_dynamic_output_may_be_returned_as_one_list():
    spread = tolva.register_op("Spread", outputs=["first", tolva.dynamic("rest")])
    tolva.kernel(spread)(lambda x: (x, [x + 1, x + 2]))
    x = ops.Data("x", X.shape)
    graph = tolva.Graph("g", [x], [spread(x).create_dynamic_output_rest(2)])
    assert_close(np.stack(tolva.Model(graph)(X)), np.stack([X, X + 1, X + 2]))


def test_inference_that_computes_with_a_symbol_is_told_the_fix():
    shorten = tolva.register_op("Shorten", infer=lambda inputs, _: [("float32", (inputs[0].shape[0] - 1,))])
    assert shorten(ops.Data("x", [3])).shape == (2,)
    with pytest.raises(tolva.ModelError, match=r"'cut'.*'x' has the shape \('n',\) so far, so return -1"):
        shorten(ops.Data("x", ["n"]), name="cut")
