"""The error of long sums, beside ONNX Runtime's.

Run it as `python -m benchmarks.suites.long_sums [--opencl] [NAME ...]`.

The data has a positive mean, so that totals grow with the depth. An error is the norm of the difference from
a result in extended precision, relative to that result's norm.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

import tolva

Array = np.ndarray[Any, Any]


class Case(NamedTuple):
    text: str  # In ONNX's syntax. The operands are a, b and c, and the result is y.
    shapes: list[tuple[int, ...]]
    exact: Callable[..., Array]
    stored: str = ""  # The operands that are constants.
    dtype: str = "float32"
    mean: float = 1
    weights: str | None = None


def softmax(x: Array, axis: int = -1) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def standardize(x: Array, axes: Any = -1, epsilon: float = 1e-5) -> Array:
    centered = x - x.mean(axes, keepdims=True)
    return np.asarray(centered / np.sqrt((centered**2).mean(axes, keepdims=True) + epsilon))


def attend(q: Array, k: Array, v: Array) -> Array:
    return np.asarray(softmax(q @ k.swapaxes(-1, -2) / 8) @ v)


def convolve(x: Array, w: Array, groups: int = 1) -> Array:
    windows = np.lib.stride_tricks.sliding_window_view(x[0], w.shape[2:], tuple(range(1, x.ndim - 1)))
    windows = windows.reshape(groups, w.shape[1], -1, w[0, 0].size)
    return np.asarray(np.einsum("gcpt,goct->gop", windows, w.reshape(groups, -1, w.shape[1], w[0, 0].size)))


def integers(name: str, *values: int) -> str:
    return f"{name} = Constant<value_ints = {list(values)}>() "


def products(n: int) -> dict[str, Case]:
    text = "y = MatMul(a, b)"
    return {
        "matmul": Case(text, [(13, n), (n, 17)], np.matmul),
        "matmul-stored": Case(text, [(13, n), (n, 17)], np.matmul, "b"),
        "matmul-row": Case(text, [(1, n), (n, 16)], np.matmul),
        "matmul-row-stored": Case(text, [(1, n // 2), (n // 2, 48)], np.matmul, "b"),
        "matmul-column": Case(text, [(16, n), (n, 1)], np.matmul),
        "matmul-folded": Case(text, [(16, n), (n, 3)], np.matmul, "b"),
        "matmul-float64": Case(text, [(4, n), (n, 4)], np.matmul, dtype="float64"),
        "matmul-bfloat16-weights": Case(text, [(4, n), (n, 16)], np.matmul, "b", weights="bfloat16"),
        "gemm": Case("y = Gemm<transB=1>(a, b, c)", [(5, n), (9, n), (9,)], lambda a, b, c: a @ b.T + c),
        "einsum": Case('y = Einsum<equation="ik,jk->ij">(a, b)', [(5, n), (9, n)], lambda a, b: a @ b.T),
        "einsum-float64": Case(
            'y = Einsum<equation="ik,jk->ij">(a, b)', [(4, n), (4, n)], lambda a, b: a @ b.T, dtype="float64"
        ),
    }


def windows(n: int) -> dict[str, Case]:
    side = int(n**0.5)
    conv = "y = Conv(a, b)"
    return {
        "conv-channels": Case(conv, [(1, n, 2, 3), (8, n, 1, 1)], convolve, "b"),
        "conv-3x3": Case(conv, [(1, n // 16, 8, 8), (16, n // 16, 3, 3)], convolve, "b"),
        "conv-window": Case(conv, [(1, 1, n + 7), (2, 1, n)], convolve, "b"),
        "conv-depthwise": Case(
            "r = Conv(a, c)  y = Conv<group=8>(r, b)",
            [(1, 1, side + 1, side), (8, 1, side, side), (8, 1, 1, 1)],
            lambda a, b, c: convolve(a * c.reshape(1, 8, 1, 1), b, 8),
            "bc",
        ),
        "conv-float64": Case(conv, [(1, n, 2), (2, n, 1)], convolve, dtype="float64"),
        "conv-mean": Case(
            "r = Conv(a, b)  s = Relu(r)  t = Conv(s, c)  m = GlobalAveragePool(t)  u = Mul(t, m)"
            "  y = GlobalAveragePool(u)",
            [(1, 4, 2, n // 2), (8, 4, 1, 1), (8, 8, 1, 1)],
            lambda a, b, c: (c[..., 0, 0] @ b[..., 0, 0] @ a.reshape(4, -1).mean(1)) ** 2,
            "bc",
        ),
        "global-pool": Case("y = GlobalAveragePool(a)", [(1, 8, side, side)], lambda a: a.mean((2, 3))),
        "pool": Case(f"y = AveragePool<kernel_shape=[{n}]>(a)", [(1, 8, n)], lambda a: a.mean(2)),
        "pool-2d": Case(
            f"y = AveragePool<kernel_shape=[{side},{side}]>(a)",
            [(1, 8, side, side)],
            lambda a: a.mean((2, 3)),
        ),
        "lp-pool": Case(f"y = LpPool<kernel_shape=[{n}]>(a)", [(1, 4, n)], lambda a: np.sqrt((a * a).sum(2))),
    }


def attentions(n: int) -> dict[str, Case]:
    text = "y = Attention<scale=0.125>(a, b, c)"
    return {
        "attention-row": Case(text, [(1, 1, 1, 4), (1, 1, n, 4), (1, 1, n, 8)], attend),
        "attention-prompt": Case(text, [(1, 1, 8, 4), (1, 1, n, 4), (1, 1, n, 8)], attend),
        "attention-float64": Case(text, [(1, 1, 2, 4), (1, 1, n, 4), (1, 1, n, 4)], attend, dtype="float64"),
    }


def along_axes(n: int) -> dict[str, Case]:
    reductions: dict[str, Callable[..., Array]] = {
        "Sum": np.sum,
        "Mean": np.mean,
        "L1": lambda a, axes: abs(a).sum(axes),
        "L2": lambda a, axes: np.sqrt((a * a).sum(axes)),
        "SumSquare": lambda a, axes: (a * a).sum(axes),
        "LogSum": lambda a, axes: np.log(a.sum(axes)),
        "LogSumExp": lambda a, axes: np.log(np.exp(a).sum(axes)),
    }
    layouts = {"rows": ((4, n), (1,)), "columns": ((n, 4), (0,)), "apart": ((n // 64, 4, 64), (0, 2))}
    cases = {}
    for layout, (shape, axes) in layouts.items():
        for name, function in reductions.items():
            text = integers("axes", *axes) + f"y = Reduce{name}(a, axes)"
            cases[f"reduce-{name.lower()}-{layout}"] = Case(
                text, [shape], lambda a, f=function, x=axes: f(a, x)
            )
        cases[f"reduce-sum-{layout}-float64"] = cases[f"reduce-sum-{layout}"]._replace(dtype="float64")
        cases[f"mean-variance-{layout}"] = Case(
            f"y = MeanVarianceNormalization<axes={list(axes)}>(a)",
            [shape],
            lambda a, x=axes: standardize(a, x, 0),
        )
    for layout, shape, axis in (("rows", (4, n), 1), ("columns", (n, 4), 0)):
        cases |= {
            f"softmax-{layout}": Case(
                f"y = Softmax<axis={axis}>(a)", [shape], lambda a, x=axis: softmax(a, x)
            ),
            f"log-softmax-{layout}": Case(
                f"y = LogSoftmax<axis={axis}>(a)", [shape], lambda a, x=axis: np.log(softmax(a, x))
            ),
            f"lp-norm-{layout}": Case(
                f"y = LpNormalization<axis={axis}>(a)",
                [shape],
                lambda a, x=axis: a / np.sqrt((a * a).sum(x, keepdims=True)),
            ),
            f"cumsum-{layout}": Case(
                f"axis = Constant<value_int={axis}>()  y = CumSum(a, axis)",
                [shape],
                lambda a, x=axis: a.cumsum(x),
            ),
        }
    cases["softmax-float64"] = cases["softmax-rows"]._replace(dtype="float64")
    return cases


def norms(n: int) -> dict[str, Case]:
    cases = {
        "layer-norm": Case(
            "y = LayerNormalization(a, b)", [(4, n), (n,)], lambda a, b: standardize(a) * b, "b"
        ),
        "rms-norm": Case(
            "y = RMSNormalization(a, b)",
            [(4, n), (n,)],
            lambda a, b: a / np.sqrt((a * a).mean(-1, keepdims=True) + 1e-5) * b,
            "b",
        ),
        "instance-norm": Case(
            "y = InstanceNormalization(a, b, c)",
            [(1, 4, n), (4,), (4,)],
            lambda a, b, c: standardize(a) * b[:, None] + c[:, None],
            "bc",
        ),
        "group-norm": Case(
            "y = GroupNormalization<num_groups=2>(a, b, c)",
            [(1, 4, n), (4,), (4,)],
            lambda a, b, c: standardize(a.reshape(2, -1)).reshape(4, -1) * b[:, None] + c[:, None],
            "bc",
        ),
    }
    cases |= {
        f"{name}-large-mean": cases[name]._replace(mean=1e4) for name in ("layer-norm", "instance-norm")
    }
    labels = "z = ReduceMax<keepdims=0>(a, last)  s = Sub(z, z)  labels = Cast<to=7>(s) "
    loss = integers("last", 1) + labels + "y = SoftmaxCrossEntropyLoss(a, labels)"
    for name, shape in (("loss-samples", (n, 4)), ("loss-classes", (4, n))):
        cases[name] = Case(loss, [shape], lambda a: -np.log(softmax(a))[:, 0].mean())
    return cases


def cases_of(depth: int) -> dict[str, Case]:
    return products(depth) | windows(depth) | attentions(depth) | along_axes(depth) | norms(depth)


def prepare(case: Case) -> tuple[onnx.ModelProto, dict[str, Array], Array]:
    """The model, its feed, and the right result."""
    generator = np.random.default_rng(0)
    operands = {
        name: generator.random(shape, case.dtype) * 2 + (case.mean - 1 if name == "a" else 0)  # type: ignore[call-overload]
        for name, shape in zip("abc", case.shapes, strict=False)
    }
    if case.weights:
        operands["b"] = np.round(operands["b"] * 64) / 64  # Narrowing changes none of these.
    feed = {name: array for name, array in operands.items() if name not in case.stored}
    graph = helper.make_graph(
        onnx.parser.parse_graph(f"sums () => () {{ {case.text} }}").node,
        "sums",
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for k, a in feed.items()
        ],
        [onnx.ValueInfoProto(name="y")],
        [numpy_helper.from_array(operands[name], name) for name in case.stored],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    # NumPy adds pairwise only along a dense axis, so float64 needs the longer type even as a reference.
    wide = np.longdouble if case.dtype == "float64" else np.float64
    return model, feed, np.asarray(case.exact(*(array.astype(wide) for array in operands.values())))


def error(result: Array, exact: Array) -> float:
    return float(np.sqrt(((result.ravel() - exact.ravel()) ** 2).sum() / (exact**2).sum()))


def run_tolva(case: Case, model: onnx.ModelProto, feed: dict[str, Array], context: tolva.Context) -> Array:
    options: dict[str, Any] = {"weights": case.weights} if case.weights else {}
    return np.asarray(tolva.Model(model, context, **options).run(feed)[0])


def main() -> None:
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as failures

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="beginnings of the cases' names")
    parser.add_argument("--depth", type=int, default=1 << 21)
    parser.add_argument("--opencl", action="store_true")
    arguments = parser.parse_args()
    contexts = {"CPU": tolva.Context()} | (
        {"OpenCL": tolva.Context([tolva.OpenCL()])} if arguments.opencl else {}
    )
    print("| Case | ONNX Runtime |", " | ".join(contexts), "|\n|---|--:|" + "--:|" * len(contexts))
    for name, case in cases_of(arguments.depth).items():
        if not name.startswith(tuple(arguments.names) or ""):
            continue
        model, feed, exact = prepare(case)
        try:
            peer = error(onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)[0], exact)
        except (failures.NotImplemented, failures.Fail):
            peer = float("nan")
        errors = [error(run_tolva(case, model, feed, context), exact) for context in contexts.values()]
        print(
            f"| {name} | {peer:.1e} |",
            " | ".join(f"{e:.1e} ({e / peer:.2f}x)" for e in errors),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    main()
