"""The OpenCL backend on the first device: products beside CLBlast's SGEMM, and models beside the CPU backend.

Each figure includes sending the input and fetching the result; weights stay on the device.
"""

import argparse
import ctypes
import statistics
import subprocess
import sys
import time
from ctypes import byref, c_float, c_size_t, c_uint64, c_void_p

import numpy as np

import tolva
from benchmarks.harness import report
from benchmarks.models import cache
from benchmarks.models.cases import CASES
from tolva import ops

SIZES = (512, 1024, 2048)
MODELS = ("resnet18", "mobilenetv2", "minilm_short", "gpt2")
RUNS = 3
# From Khronos's and CLBlast's headers.
ALL_DEVICES, READ_WRITE, COPY_HOST_POINTER = 0xFFFFFFFF, 1, 32
ROW_MAJOR, NO_TRANSPOSE = 101, 111


def clblast_product(weights):
    opencl, blas = ctypes.CDLL("libOpenCL.so.1"), ctypes.CDLL("libclblast.so.1")
    for function in (opencl.clCreateContext, opencl.clCreateCommandQueue, opencl.clCreateBuffer):
        function.restype = c_void_p
    platform, device = c_void_p(), c_void_p()
    opencl.clGetPlatformIDs(1, byref(platform), None)
    opencl.clGetDeviceIDs(platform, c_uint64(ALL_DEVICES), 1, byref(device), None)
    context = c_void_p(opencl.clCreateContext(None, 1, byref(device), None, None, None))
    queue = c_void_p(opencl.clCreateCommandQueue(context, device, c_uint64(0), None))
    size, count, zero = c_size_t(len(weights)), c_size_t(weights.nbytes), c_size_t(0)
    flags = c_uint64(READ_WRITE | COPY_HOST_POINTER)
    a, b, c = (c_void_p(opencl.clCreateBuffer(context, flags, count, weights.ctypes, None)) for _ in range(3))

    def multiply(x):
        y = np.empty_like(x)
        opencl.clEnqueueWriteBuffer(queue, a, 1, zero, count, x.ctypes, 0, None, None)
        factors = (c_float(1), a, zero, size, b, zero, size, c_float(0), c, zero, size)
        blas.CLBlastSgemm(
            ROW_MAJOR, NO_TRANSPOSE, NO_TRANSPOSE, size, size, size, *factors, byref(queue), None
        )
        opencl.clEnqueueReadBuffer(queue, c, 1, zero, count, y.ctypes, 0, None, None)
        return y

    return multiply


def context_of(engine):
    return tolva.Context([engine], strict=True)


def prepare(engine, case):
    """A function that runs the case, and what it should give."""
    if case in CASES:
        path, feed = CASES[case].model(), CASES[case].feed()
        model = tolva.Model(path, context_of(engine))
        return lambda: model.run(feed)[0], tolva.Model(path).run(feed)[0]
    x, weights = np.random.default_rng(0).standard_normal((2, int(case), int(case)), np.float32)
    data = ops.Data("x", shape=x.shape)
    graph = tolva.Graph("product", [data], [data @ weights])
    multiply = clblast_product(weights) if engine == "clblast" else tolva.Model(graph, context_of(engine))
    return lambda: multiply(x), tolva.Model(graph)(x)


def time_here(engine, case):
    run, expected = prepare(engine, case)
    np.testing.assert_array_less(np.linalg.norm(run() - expected), 1e-4 * np.linalg.norm(expected))
    times = []
    for _ in range(RUNS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_apart(engine, case):
    command = [sys.executable, "-m", "benchmarks.suites.opencl", "--worker", engine, str(case)]
    return float(subprocess.run(command, cwd=cache.REPOSITORY, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suites.opencl", description=__doc__)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    worker = parser.parse_args().worker
    if worker:
        print(time_here(*worker))
        return
    device = next(found for found in tolva.devices() if found.type == "opencl")
    print(f"{device.name} ({device.kind}), {device.driver}\n")
    rows = []
    for size in SIZES:
        ours, theirs, cpu = (
            2e-9 * size**3 / time_apart(engine, size) for engine in ("opencl", "clblast", "cpu")
        )
        rows.append([str(size), f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.1f}", f"{cpu:.0f}"])
    print(report.table(["square product", "OpenCL, GFLOP/s", "CLBlast", "ratio", "CPU backend"], rows), "\n")
    rows = []
    for name in MODELS:
        ours, cpu = (time_apart(engine, name) for engine in ("opencl", "cpu"))
        rows.append([CASES[name].title, f"{ours * 1e3:.1f}", f"{cpu * 1e3:.1f}", f"{ours / cpu:.1f}"])
    print(report.table(["model", "OpenCL, ms", "CPU backend", "ratio"], rows))


if __name__ == "__main__":
    main()
