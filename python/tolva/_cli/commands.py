"""Each command returns what it found twice: as data for --json, and as text. Its docstring is its help."""

import contextlib
import dataclasses
import os
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tolva
from tolva import _core
from tolva._base.errors import ConfigError, InputError
from tolva._base.info import TensorInfo
from tolva._base.text import Table, byte_size, listing, printable
from tolva._cli.files import read_values, save_values
from tolva._runtime.feed import check_names
from tolva._tools.samples import random_feed

_BENCH_SECONDS = 2.0
_FEWEST_LOOPS = 5
_MOST_PROFILED_RUNS = 100
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


class Outcome(NamedTuple):
    data: Any
    text: str | None  # None if the command has printed it already.
    ok: bool = True


def write(text: str) -> None:
    """Prints at once, with an escape for each character that the output's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def _by_name(arguments: Iterable[str]) -> dict[str | None, str]:
    """For arguments of the form [NAME=]VALUE."""
    return {name or None: value for name, _, value in (argument.rpartition("=") for argument in arguments)}


def given(options: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names if getattr(options, name, None) is not None}


def context_from(options: Namespace) -> tolva.Context:
    return tolva.Context(options.device, threads=options.threads)


def _shapes(options: Namespace) -> dict[str, Any]:
    shapes: dict[Any, Any] = dict(options.shape)
    if None in shapes:
        names = tolva.load(options.model).inputs.keys()
        if len(names) != 1:
            raise InputError(f"--shape needs a name, as NAME=SIZES, since the inputs are {listing(names)}")
        shapes[names[0]] = shapes.pop(None)
    return shapes


def _model_options(options: Namespace) -> dict[str, Any]:
    fixed = {
        "context": context_from(options),
        "shapes": _shapes(options),
        "optimize": not options.no_optimize,
    }
    return fixed | given(options, "precision", "config", "weights")


def _read_feed(options: Namespace, model: tolva.Model, files: list[str]) -> dict[str, Any]:
    dtypes = _by_name(options.input_dtype)
    check_names(dtypes.keys() - {None}, model.inputs.keys())
    feed = read_values(files, dict(model.inputs.items()), "input", dtypes)
    check_names(feed, model.inputs.keys(), model._defaults)
    if options.random or not files:
        feed = random_feed(model, options.seed, given=feed)
    return feed


def _summary(name: str, value: Any, shown: int) -> dict[str, Any]:
    if not isinstance(value, np.ndarray):
        kind = "empty optional" if value is None else "map" if isinstance(value, dict) else "sequence"
        items = list(value.items() if isinstance(value, dict) else value or ())
        first = [
            _summary(name, item, shown)["values"] if isinstance(item, np.ndarray) else item
            for item in items[:shown]
        ]
        return {"name": name, "shape": (len(items),), "dtype": kind, "bytes": None, "values": first}
    dtype = "string" if value.dtype.hasobject else str(value.dtype)
    return {
        "name": name,
        "shape": value.shape,
        "dtype": dtype,
        "bytes": value.nbytes,
        "values": value.flat[:shown].tolist(),
    }


def _summary_cells(summary: dict[str, Any]) -> tuple[str, ...]:
    values = [f"{value:.6g}" if isinstance(value, float) else repr(value) for value in summary["values"]]
    more = ["..."] if len(values) < np.prod(summary["shape"]) else []
    size = "" if summary["bytes"] is None else str(summary["bytes"])
    return summary["name"], str(summary["shape"]), summary["dtype"], size, " ".join(values + more)


def run(options: Namespace) -> Outcome:
    """Run a model once, and print or save its outputs."""
    model = tolva.Model(options.model, **_model_options(options))
    results = dict(model.run(_read_feed(options, model, options.input), options.outputs).items())
    saved = save_values(Path(options.save), results) if options.save else []
    summaries = [_summary(name, value, options.show) for name, value in results.items()]
    notes = [] if options.input or not model.inputs else ["the inputs were random"]
    notes += [f"saved {listing(saved)}"] if saved else []
    rows = [_summary_cells(summary) for summary in summaries]
    table = Table(("output", "shape", "dtype", "bytes", "first values"), "<<<><", rows, "; ".join(notes))
    return Outcome({"outputs": summaries, "saved": saved}, table.text())


def convert(options: Namespace) -> Outcome:
    """Write a model as a .tolva file, which starts sooner."""
    target = options.output or options.target or Path(options.model).with_suffix(".tolva")
    if Path(target).suffix != ".tolva" and Path(target).exists() and Path(target).samefile(options.model):
        raise ConfigError(f"the output would replace the model {options.model}; give it another name")
    formats: Any = {name: word.upper() for name, word in _by_name(options.input_format).items()}
    if None in formats and len(formats) > 1:
        raise ConfigError("give --input-format either once for all inputs, or by name for each")
    done = tolva.convert(
        options.model,
        target,
        shapes=_shapes(options),
        input_format=formats.get(None, formats),
        outputs=options.outputs,
        **given(options, "precision", "config", "weights", "packed"),
    )
    return Outcome(dataclasses.asdict(done), repr(done))


def _info_data(info: TensorInfo) -> dict[str, Any]:
    return {"name": info.name, "dtype": info._type(), "shape": info.shape, "format": info.format}


def _step_data(step: tolva.Step) -> dict[str, Any]:
    return {field.name: getattr(step, field.name) for field in dataclasses.fields(step)}


def _plan_likely_shapes(model: tolva.Model) -> dict[str, Any]:
    """FLOPs and memory need sizes. Returns the shapes that were assumed for that, if any."""
    guesses = {info.name: _core.guess_shape(info.shape) for info in model.inputs if info.shape is not None}
    assumed = {name: shape for name, shape in guesses.items() if shape != model.inputs[name].shape}
    with contextlib.suppress(tolva.ShapeError, tolva.RunError, tolva.LimitError):
        if assumed:
            model.resize(assumed)
        return assumed
    return {}


def inspect(options: Namespace) -> Outcome:
    """Show a model's inputs, outputs, operators, size and plan."""
    model = tolva.Model(options.model, **_model_options(options))
    nodes, parameters, parameter_bytes = _core.census(model._native)
    operators = Counter(f"{domain}::{kind}" if domain else kind for _, domain, kind, _ in nodes)
    interface = {
        "inputs": list(map(_info_data, model.inputs)),
        "outputs": list(map(_info_data, model.outputs)),
    }
    sections = [repr(model)]
    assumed = _plan_likely_shapes(model)
    plan = model.plan
    graph = tolva.load(model._native)
    tensors = graph.infer_shapes(model._native.shapes)
    shapes = {name: info.shape for name, info in tensors.items()}
    flops = sum(step.flops for step in plan)
    data = interface | {
        "metadata": model.metadata,
        "nodes": len(nodes),
        "operators": dict(operators.most_common()),
        "parameters": parameters,
        "parameter_bytes": parameter_bytes,
        "assumed_shapes": assumed,
        "flops": flops,
        "shapes": shapes,
        "plan": {
            "steps": list(map(_step_data, plan)),
            "arena_bytes": plan.arena_bytes,
            "weight_bytes": plan.weight_bytes,
        },
    }
    totals = (
        f"{len(nodes)} nodes, {parameters:,} parameters ({byte_size(parameter_bytes)}), {flops:,.0f} FLOPs"
    )
    if assumed:
        totals += " for " + ", ".join(f"{name}={shape}" for name, shape in list(assumed.items())[:4])
    counts = Table(
        ("operator", "nodes"), "<>", [(kind, str(count)) for kind, count in operators.most_common()], totals
    )
    rows = [
        (node.name, node.type, " ".join(str(shapes[out.name]) for out in node.outputs if out.name in shapes))
        for node in graph.nodes
    ]
    sections += [counts.text(), Table(("node", "type", "output shapes"), "<<<", rows).text(), repr(plan)]
    return Outcome(data, "\n\n".join(sections))


def _time_runs(model: tolva.Model, feed: dict[str, Any], loops: int | None) -> list[float]:
    seconds: list[float] = []
    end = time.perf_counter() + _BENCH_SECONDS
    while len(seconds) < (loops or _FEWEST_LOOPS) or (loops is None and time.perf_counter() < end):
        start = time.perf_counter()
        model.run(feed)
        seconds.append(time.perf_counter() - start)
    return seconds


def bench(options: Namespace) -> Outcome:
    """Time a model, and each of its steps."""
    settings = _model_options(options)
    start = time.perf_counter()
    model = tolva.Model(options.model, **settings)
    load_ms = 1e3 * (time.perf_counter() - start)
    feed = _read_feed(options, model, options.input)
    for _ in range(options.warmup):
        model.run(feed)
    times = 1e3 * np.array(_time_runs(model, feed, options.loops))
    latency = {"mean": float(times.mean())} | {
        name: float(np.percentile(times, at)) for name, at in _PERCENTILES.items()
    }
    data: dict[str, Any] = {
        "isa": tolva.build_info()["isa"],
        "devices": sorted({step.device for step in model.plan}),
        "threads": model.context.threads,
        "input_shapes": {name: getattr(value, "shape", None) for name, value in feed.items()},
        "load_ms": load_ms,
        "warmup": options.warmup,
        "loops": len(times),
        "latency_ms": latency,
    }
    footer = (
        f"{len(times)} runs after {options.warmup} to warm up; threads {data['threads']}, {data['isa']}, "
        f"on {' and '.join(data['devices']) or 'cpu'}; loaded in {load_ms:.1f} ms"
    )
    row = ("ms", *(f"{value:.4g}" for value in latency.values()))
    text = Table(("", *latency), "<" + ">" * len(latency), [row], footer).text()
    if options.profile or options.trace:
        profile = model.profile(feed, min(len(times), _MOST_PROFILED_RUNS))
        data["profile"] = [_step_data(step) for step in profile]
        text = f"{profile}\n\n{profile.by_type()}\n\n{text}"
        if options.trace:
            profile.save(options.trace)
    return Outcome(data, text)


def check(options: Namespace) -> Outcome:
    """Compare a model with expected outputs or another engine, and name the first node that differs."""
    settings = _model_options(options)
    with tolva.Model(options.model, **settings) as model:
        feed = _read_feed(options, model, options.input)
        reference = options.reference
        if options.expected:
            if model.inputs and not (options.input or options.random):
                raise InputError(
                    "--expected needs the inputs that gave those values: give --input, or --random"
                )
            results = model.run(feed).items()
            infos = {
                name: TensorInfo(name, value.dtype, value.shape)
                for name, value in results
                if isinstance(value, np.ndarray)
            }
            reference = read_values(options.expected, infos, "output", {})
    report = tolva.testing.compare(
        options.model, feed, reference=reference, rtol=options.rtol, atol=options.atol, **settings
    )
    return Outcome(dataclasses.asdict(report), repr(report), report.ok)


def _tune_model(options: Namespace, samples: list[Any], settings: dict[str, Any]) -> Outcome:
    is_onnx = Path(options.output).suffix.lower() == ".onnx"
    tuned = tolva.tune(options.model, samples, onnx=is_onnx, **settings, **given(options, "goal"))
    tuned.save(options.output)
    facts = "improved", "error", "speedup", "seconds", "source_seconds", "bytes", "source_bytes", "precision"
    data = {"model": options.output, **{name: getattr(tuned, name) for name in facts}}
    data["layers"] = list(map(dataclasses.asdict, tuned.layers))
    return Outcome(data, f"{tuned}\nwrote {printable(options.output)}")


def _tune_config(options: Namespace, samples: list[Any], settings: dict[str, Any]) -> Outcome:
    result = tolva.tune_precision(options.model, samples, **settings, **given(options, "dtype"))
    result.save(options.output)
    data = {"config": options.output, "error": result.error, "precision": dict(result.precision)}
    return Outcome(data, f"{result}\nwrote {printable(options.output)}")


def tune(options: Namespace) -> Outcome:
    """Make a model faster or smaller within an error."""
    target = Path(options.output)
    os.stat(target.parent)  # A missing folder should not come to light after all the work.
    if target.exists() and target.samefile(options.model):
        raise ConfigError(f"the output would replace the model {options.model}; give it another name")
    writes_model = target.suffix.lower() in (".tolva", ".onnx")
    if writes_model and options.dtype:
        raise ConfigError("--dtype is for a config, such as -o precision.ini; a model may get any precision")
    if options.goal and not writes_model:
        raise ConfigError("--goal is for a model, so the output must end in .tolva or .onnx")
    context = context_from(options)
    with tolva.Model(options.model, context) as model:
        samples = [_read_feed(options, model, [path]) for path in options.samples]
        if options.input or (options.random and not samples):
            samples.append(_read_feed(options, model, options.input))
    if not samples:
        raise InputError("tuning needs real inputs: give --samples or --input, or else --random")
    settings = {"max_error": options.max_error, "context": context}
    return (_tune_model if writes_model else _tune_config)(options, samples, settings)


def devices(options: Namespace) -> Outcome:
    """List the devices that are present."""
    found: list[dict[str, Any]] = [vars(info) | {"device": repr(info.device)} for info in tolva.devices()]
    build = tolva.build_info()
    rows = [
        (
            info["type"],
            info["name"],
            info["kind"],
            byte_size(info["memory"]) if info["memory"] else "",
            info["driver"],
        )
        for info in found
    ]
    footer = (
        f"tolva {build['version']} uses its {build['isa']} kernels; this CPU runs {', '.join(build['isas'])}"
    )
    table = Table(("device", "name", "kind", "memory", "driver"), "<<<><", rows, footer)
    return Outcome({"devices": found, **build}, table.text())
