import os
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tolva
from tests.support import assert_close, parse_model, random
from tolva import ops

FEED = {"x": random(1, 16, 48, 48)}
WEIGHTS = {"w": random(96, 16, 3, 3) / 12, "v": random(96, 96, 3, 3) / 30, "axis": np.int64(1)}
# No OpenCL kernel computes CumSum.
SPLIT = "a = Conv(x, w)  r = Relu(a)  c = CumSum(r, axis)  b = Conv(c, v)  y = Relu(b)"


def build(text, context, feed=FEED, constants=WEIGHTS, shapes=None, **options):
    source = parse_model(text, feed, constants=constants, shapes=shapes)
    model = tolva.Model(source, context, **options)
    assert_close(model(**feed), tolva.Model(source)(**feed), 1e-2 if "precision" in options else 1e-5)
    return model


@pytest.fixture
def lenient(opencl):
    return tolva.Context(["opencl"])


def test_a_node_that_the_device_lacks_falls_to_the_cpu_with_a_reason(lenient):
    steps = build(SPLIT, lenient).plan.steps
    assert [(step.device, step.reason) for step in steps] == [
        ("opencl", ""),
        ("cpu", "no opencl kernel takes this CumSum on float32"),
        ("opencl", ""),
    ]


def test_a_strict_context_refuses_that(opencl):
    with pytest.raises(tolva.DeviceError, match=r"CumSum_2.*no opencl kernel.*strict"):
        build(SPLIT, opencl)


def test_devices_after_the_cpu_get_nothing(opencl):
    assert {step.device for step in build(SPLIT, tolva.Context(["cpu", "opencl"])).plan.steps} == {"cpu"}


def test_a_small_island_stays_on_the_cpu(lenient):
    steps = build("a = CumSum(x, axis)  r = Relu(a)  y = CumSum(r, axis)", lenient).plan.steps
    assert {step.device for step in steps} == {"cpu"}
    assert "too little work" in steps[1].reason


def test_shape_arithmetic_stays_on_the_host_even_if_strict(opencl):
    text = "r = Relu(x)  s = Shape<end=2>(r)  t = Concat<axis=0>(s, rest)  f = Reshape(r, t)  y = Relu(f)"
    model = build(text, opencl, constants={"rest": [-1]}, optimize=False)
    assert [step.device for step in model.plan.steps] == ["opencl", "cpu", "cpu", "opencl", "opencl"]


def test_new_sizes_and_sizes_that_data_decides(lenient):
    text = """a = Conv(x, w)  p = Greater(a, zero)  n = NonZero(p)
              f = Cast<to=1>(n)  t = Transpose(f)  y = MatMul(t, m)"""
    constants = WEIGHTS | {"zero": np.float32(4), "m": random(4, 600)}
    source = parse_model(text, FEED, constants=constants, shapes={"x": ["n", 16, "h", "w"]})
    model, on_cpu = tolva.Model(source, lenient), tolva.Model(source)
    for x in (FEED["x"], random(2, 16, 20, 31), np.zeros((1, 16, 3, 3), np.float32)):
        assert_close(model(x), on_cpu(x))


def test_hooks_and_inner_outputs_see_host_arrays(lenient):
    def watch(context):
        seen = []
        model = build(SPLIT, context, optimize=False)
        model.run(FEED, after=lambda inputs, outputs, step: seen.extend([*inputs, *outputs]))
        return [*seen, *model.run(FEED, outputs=["a", "c"])]

    for actual, expected in zip(watch(lenient), watch(None), strict=True):
        assert_close(actual, expected)


def test_results_are_written_into_the_callers_arrays(lenient):
    model = build(SPLIT, lenient)
    target = np.zeros((1, 96, 44, 44), np.float32)
    model.run(FEED, out={"y": target})
    np.testing.assert_array_equal(target, model(**FEED))


def test_a_profile_has_the_devices_own_times(lenient):
    profile = build(SPLIT, lenient).profile(FEED, runs=1)
    assert [(step.device, step.seconds > 0) for step in profile] == [
        ("opencl", True),
        ("cpu", True),
        ("opencl", True),
    ]


def test_a_devices_fp16_narrows_only_its_own_nodes(opencl):
    source = parse_model(SPLIT, FEED, constants=WEIGHTS)
    model = tolva.Model(source, tolva.Context([tolva.OpenCL(fp16=True)]), precision={"Conv_3": "float32"})
    assert_close(model(**FEED), tolva.Model(source)(**FEED), 1e-2)
    dtypes = {step.nodes[0]: step.dtype for step in model.plan.steps if step.type != "Cast"}
    assert [dtypes[name] for name in ("Conv_0", "CumSum_2", "Conv_3")] == [np.float16, np.float32, np.float32]


def test_the_cpu_says_why_it_ignores_fp16():
    (step,) = build("y = Relu(x)", tolva.Context([tolva.CPU(fp16=True)])).plan.steps
    assert (step.dtype, "fp16=True" in step.reason) == (np.float32, True)


def test_an_index_out_of_range_is_an_error(opencl):
    model = build("y = Gather(x, i)", opencl, {"x": random(4, 3), "i": np.int64([1])}, {})
    with pytest.raises(tolva.RunError, match="index 4 is out of range"):
        model(random(4, 3), [4])


def test_a_state_carries_a_cache_through_the_device(opencl):
    feed = {"x": random(1, 8), "past": random(2, 8)}
    source = parse_model(
        "present = Concat<axis=0>(past, x)  y = Softmax<axis=0>(present)",
        feed,
        ("y", "present"),
        shapes={"past": ["n", 8]},
    )
    states = [tolva.Model(source, context).stateful({"present": "past"}) for context in (opencl, None)]
    for seed in range(3):
        assert_close(*(state.run({"x": random(1, 8, seed=seed)})[0] for state in states))


def test_threads_share_a_model_and_it_pickles(lenient):
    model = pickle.loads(pickle.dumps(build(SPLIT, lenient)))
    inputs = [random(1, 16, 48, 48, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(model, inputs), strict=True):
            np.testing.assert_array_equal(result, model(x))
    assert model.plan.steps[0].device == "opencl"


def test_an_inherited_model_is_an_error_in_a_forked_child(lenient):
    model = build(SPLIT, lenient)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        try:
            model(**FEED)
        except tolva.DeviceError as error:
            model.close()
            os._exit(7 if "forked" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_a_missing_device_warns_and_shows_in_the_plan():
    with pytest.warns(tolva.FallbackWarning, match="opencl is not available"):
        context = tolva.Context([tolva.OpenCL(device_id=99)])
    assert context.devices == (tolva.CPU(),)
    assert "opencl is not available" in build("y = Relu(x)", context).plan.steps[0].reason
    with pytest.raises(tolva.DeviceError, match="not available"):
        tolva.Context([tolva.OpenCL(device_id=99)], strict=True)


def test_gpu_means_a_real_one(opencl):
    if any(device.kind == "gpu" for device in tolva.devices()):
        assert tolva.Context("gpu", strict=True).devices[0] == tolva.OpenCL(0)
    else:
        with pytest.raises(tolva.DeviceError, match="no GPU"):
            tolva.Context("gpu", strict=True)


@pytest.mark.parametrize("devices", [["cuda"], [3], [tolva.OpenCL]])
def test_an_unknown_device_is_refused(devices):
    with pytest.raises(tolva.ConfigError, match="a device is"):
        tolva.Context(devices)


def test_a_provider_admits_its_kernels():
    tolva.kernel("Relu", provider="acme")(lambda x: x + 1)
    x = ops.Data("x", shape=[1])
    graph = tolva.Graph("g", [x], [ops.Relu(x)])
    assert tolva.Model(graph)([-3.0]) == 0
    assert tolva.Model(graph, tolva.Context([tolva.CPU(provider="acme")]))([-3.0]) == -2


ADD = """kernel void add(global const float *a, global const float *b, global const float *mask,
                         global float *y, int count, float bias) {
  const int i = get_global_id(0);
  y[i] = a[i] + b[count - 1 - i] + bias + (mask ? mask[i] : 0);
}"""


def custom_graph(dtype="float32"):
    add = tolva.register_op("AddCustom", inputs=["a", "b", tolva.optional("mask")], attrs={"bias": 0})
    x = ops.Data("x", shape=["n", 5], dtype=dtype)
    return tolva.Graph("g", [x], [add(x[:, 1:], x[:, :4], bias=2)])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_users_opencl_kernel_computes_a_custom_operator(opencl, dtype):
    graph = custom_graph(dtype)
    tolva.opencl_kernel("AddCustom", ADD, entry="add")
    x = np.arange(15, dtype=dtype).reshape(3, 5) ** 2
    np.testing.assert_array_equal(tolva.Model(graph, opencl)(x), x[:, 1:] + x[::-1, 3::-1] + 2)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (ADD.replace("bias +", "oops +"), tolva.DeviceError, "oops"),
        (ADD.replace("void add", "void other"), tolva.DeviceError, "kernel 'add'"),
        (ADD.replace("bias", "offset"), tolva.ConfigError, "float offset"),
        ("kernel void add(global float *y) {}", tolva.ConfigError, "1 pointers"),
    ],
    ids=["syntax", "entry", "number", "pointers"],
)
def test_a_mistake_in_a_users_kernel_is_explained(opencl, source, error, message):
    graph = custom_graph()
    tolva.opencl_kernel("AddCustom", source, entry="add")
    with pytest.raises(error, match=message):
        tolva.Model(graph, opencl)


@pytest.mark.parametrize("condition", [False, True])
def test_a_branch_on_the_device_hands_its_result_to_the_host(opencl, condition):
    branches = (
        "then_branch = a () => (float[] t) { t = Tanh(x) }, else_branch = b () => (float[] u) { u = Neg(x) }"
    )
    feed = {"x": random(5), "which": np.array(condition)}
    build(f"c = If<{branches}>(which)  y = Mul(c, x)", opencl, feed, {})


def test_a_timeout_ends_the_wait_for_the_device(opencl):
    small, large = {"x": random(8, 8)}, {"x": random(768, 768) / 28}
    text = "a = MatMul(x, x)  b = MatMul(a, x)  c = MatMul(b, x)  y = MatMul(c, x)"
    model = tolva.Model(parse_model(text, small, shapes={"x": ["n", "n"]}), opencl)
    expected, untouched = model.run(large)[0], np.zeros_like(large["x"])
    with pytest.raises(tolva.Stopped):
        model.run(large, out={"y": untouched}, timeout=0.005)
    assert not untouched.any()
    np.testing.assert_array_equal(model.run(large)[0], expected)


def test_a_context_takes_an_entry_of_the_list_of_devices():
    assert tolva.Context(tolva.devices()[0]).devices == (tolva.CPU(),)
