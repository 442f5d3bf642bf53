"""Converts models for the peers that do not read ONNX. Results are cached, and so are failures."""

import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.harness.engines import ENGINES
from benchmarks.models import cache, sources
from benchmarks.models.cases import Case

CONVERSION_SECONDS = 300
PNNX_TYPES = {"float32": "f32", "int32": "i32", "int64": "i64"}


class ConversionError(Exception):
    """A peer's converter rejects a model."""


def ncnn_command(case: Case) -> list:
    # The converter is taken from its wheel, because installing that would bring PyTorch along.
    version = importlib.metadata.version("ncnn").rpartition(".")[2]
    pnnx = cache.folder("tools") / f"pnnx-{version}"
    cache.ensure(pnnx, sources.from_wheel("pnnx", version, "pnnx/pnnx")).chmod(0o755)
    shapes = ",".join(f"{list(value.shape)}{PNNX_TYPES[value.dtype.name]}" for value in case.feed().values())
    files = ["ncnnparam=model.param", "ncnnbin=model.bin"]
    return [pnnx, "source.onnx", f"inputshape={shapes.replace(' ', '')}", "fp16=0", *files]


def mnn_command(_case: Case) -> list:
    # MNN's own command wraps this call in code that installs a package and contacts a server.
    arguments = ["", "-f", "ONNX", "--modelFile", "source.onnx", "--MNNModel", "model.mnn", "--bizCode", "x"]
    return [sys.executable, "-c", f"import _tools; _tools.mnnconvert({arguments})"]


CONVERTERS = {"ncnn": (ncnn_command, ["model.param", "model.bin"]), "mnn": (mnn_command, ["model.mnn"])}


def convert(engine: str, case: Case, folder: Path) -> str:
    """Fills `folder`, and returns why that failed, or nothing."""
    make_command, products = CONVERTERS[engine]
    scratch = folder / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    (scratch / "source.onnx").symlink_to(case.model())
    command = make_command(case)
    try:
        with (folder / "log.txt").open("w") as log:
            subprocess.run(
                command, cwd=scratch, stdout=log, stderr=log, timeout=CONVERSION_SECONDS, check=True
            )
        for product in products:
            (scratch / product).replace(folder / product)
    except (subprocess.SubprocessError, FileNotFoundError):
        return f"not converted (see {folder / 'log.txt'})"
    finally:
        shutil.rmtree(scratch)
    return ""


def model_for(engine: str, case: Case) -> Path:
    """Returns what the engine's loader takes: the ONNX file, or the folder of its conversion."""
    if engine not in CONVERTERS:
        return case.model()
    version = importlib.metadata.version(ENGINES[engine].package)
    folder = cache.folder(f"converted/{engine}-{version}/{case.key}")
    verdict = cache.ensure(
        folder / "failure.txt", lambda file: file.write_text(convert(engine, case, folder))
    )
    if failure := verdict.read_text():
        raise ConversionError(failure)
    return folder
