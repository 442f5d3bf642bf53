"""What test_driver.py runs in processes of their own, behind the faulty loader. Each returns a JSON value."""

import ctypes
import json
import os
import sys
import warnings

import tolva
from tests.devices.test_conformance import check
from tests.support import assert_close, parse_model, random

FEED = {"x": random(2, 8)}
SOURCE = parse_model(
    "p = MatMul(x, w)  y = Softmax(p)", FEED, constants={"w": random(8, 20)}, shapes={"x": ["n", 8]}
)
LOADER = ctypes.CDLL(os.environ["TOLVA_OPENCL_LIBRARY"])


def variable(name):
    return ctypes.c_long.in_dll(LOADER, name)


def count(function):
    return variable(f"count_{function}").value


def build_and_run(**options):
    model = tolva.Model(SOURCE, tolva.Context([tolva.OpenCL(**options)]))
    for rows in (2, 70):
        assert_close(model(random(rows, 8)), tolva.Model(SOURCE)(random(rows, 8)))
    return model


def builds():
    build_and_run()
    return count("CreateProgramWithSource")


def tunes():
    build_and_run(tune=True)
    return count("GetEventProfilingInfo")


def traffic():
    names = [
        "EnqueueWriteBuffer",
        "EnqueueReadBuffer",
        "CreateBuffer",
        "CreateProgramWithSource",
        "WaitForEvents",
    ]
    model = build_and_run()
    before = [count(name) for name in names]
    model(random(70, 8))
    return [count(name) - earlier for name, earlier in zip(names, before, strict=True)]


def fail_each_call():
    """Fails the first call, then the second, and so on, until a whole round has none left to fail."""
    failed = set()
    for position in range(10_000):
        variable("calls_until_fault").value = position
        try:
            with warnings.catch_warnings(action="ignore", category=tolva.FallbackWarning):
                build_and_run().profile(FEED, runs=1)
        except tolva.DeviceError as error:
            assert "CL_OUT_OF_RESOURCES" in str(error)
        if variable("calls_until_fault").value >= 0:
            return failed
        failed.add(ctypes.c_char_p.in_dll(LOADER, "failed_function").value.decode())
    raise AssertionError("the calls never end")


def faults():
    """Programs and buffers are kept, so the first sweep's rounds grow shorter and it misses some calls."""
    failed = fail_each_call() | fail_each_call()
    return {"failed": sorted(failed), "buffers": variable("live_buffers").value}


def conforms():
    context = tolva.Context(["opencl"], strict=True)
    return [check(name, context, 1e-5)[-1].kernel for name in ("matmul", "softmax", "attention")]


def asks_for_half_arithmetic():
    feed = {"x": random(4, dtype="float16")}
    try:
        tolva.Model(
            parse_model("a = Mul(x, x)  y = Max(a, x)", feed),
            tolva.Context(["opencl"]),
            precision={"type:Mul": "float16", "type:Max": "float16"},
            optimize=False,
        )
    except tolva.DeviceError:
        return False  # The device behind the disguise has none.
    return True


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
