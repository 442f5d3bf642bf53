"""The benchmark's models, converted by ONNX Runtime's own tool, are as right as on its CPU provider."""

import os
import sys
import sysconfig
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import tolva
from benchmarks.models import cache
from benchmarks.models.cases import CASES

SMALL = ["magika", "silero_vad", "ocr_rec"]
LARGE = [name for name, case in CASES.items() if name not in SMALL and not case.float_twin]


def in_float16(name, keep_io_types):
    def convert(target):
        from onnxruntime.transformers.float16 import convert_float_to_float16
        from onnxruntime.transformers.onnx_model import OnnxModel

        model = OnnxModel(
            convert_float_to_float16(onnx.load(CASES[name].model()), keep_io_types=keep_io_types)
        )
        model.topological_sort()
        onnx.save(model.model, target)

    return cache.ensure(cache.folder("float16") / f"{name}{'_io32' * keep_io_types}.onnx", convert)


def typed(feed, model):
    return {name: array.astype(model.inputs[name].dtype) for name, array in feed.items()}


def run_onnxruntime(path, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return [session.run(None, feed) for feed in feeds]


def worst_error(outputs, exact):
    pairs = zip(outputs, exact, strict=True)
    return max(np.linalg.norm(a.astype(float) - b) / np.linalg.norm(b.astype(float)) for a, b in pairs)


@pytest.mark.parametrize(
    ("name", "keep_io_types"),
    [(name, keep) for name in SMALL for keep in (False, True)]
    + [pytest.param(name, False, marks=pytest.mark.all_models) for name in LARGE],
)
def test_the_error_is_no_worse_than_onnxruntimes(name, keep_io_types, record_property):
    path, feed = in_float16(name, keep_io_types), CASES[name].feed()
    (exact,) = run_onnxruntime(CASES[name].model(), [feed])
    model = tolva.Model(path)
    feed = typed(feed, model)
    ours, theirs = (
        worst_error(outputs, exact) for outputs in (model.run(feed), *run_onnxruntime(path, [feed]))
    )
    record_property("errors", (ours, theirs))
    assert ours <= 1.5 * theirs
    if any("winograd" in step.kernel for step in model.plan):  # Its transformed weights are float32.
        model = tolva.Model(path, winograd=False)
        model.run(feed)
    assert model.plan.weight_bytes < 1.25 * path.stat().st_size


@pytest.mark.parametrize("keep_io_types", [False, True])
def test_magika_gives_each_file_its_label(keep_io_types):
    files = [
        os.__file__,
        os.path.realpath(sys.executable),
        Path(sysconfig.get_path("include"), "object.h"),
        *(
            cache.REPOSITORY / name
            for name in ("README.md", "Makefile", "pyproject.toml", "docs/benchmarks.png")
        ),
    ]
    contents = [Path(file).read_bytes() for file in files]
    feed = {"bytes": np.array([list(content[:1024] + content[-1024:]) for content in contents], np.int32)}
    ((exact,),) = run_onnxruntime(CASES["magika"].model(), [feed])
    labels = tolva.Model(in_float16("magika", keep_io_types))(**feed).argmax(1)
    assert labels.tolist() == exact.argmax(1).tolist()
    assert len(set(labels)) == len(files)
