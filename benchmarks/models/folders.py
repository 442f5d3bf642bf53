"""Folders of generative models, as Hugging Face, Optimum and onnxruntime-genai write them.

`python -m benchmarks.models.folders [NAME ...]` makes those of `FOLDERS` and prints their paths.
"""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.models import cache
from benchmarks.models.sources import UnavailableError, export_python, run

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
T5 = "google-t5/t5-small"
WHISPER = "openai/whisper-tiny"

OPTIMUM_REQUIREMENTS = ["optimum-onnx==0.1.0", "accelerate"]
GENAI_REQUIREMENTS = ["onnxruntime-genai==0.18.0"]


def _tool_python(name: str, requirements: list[str]) -> Path:
    """The interpreter of an environment that lays a tool over the export environment, whose PyTorch it
    shares. Optimum needs an older transformers than the other exports do."""
    environment = cache.folder(f"{name}-venv")
    python = environment / "bin" / "python"
    installed = environment / "requirements.txt"
    wanted = "\n".join(requirements)
    if not installed.exists() or installed.read_text() != wanted:
        shared = next(export_python().parents[1].glob("lib/*/site-packages"))
        run([sys.executable, "-m", "venv", environment], f"make the environment of {name}")
        (next(environment.glob("lib/*/site-packages")) / "export-venv.pth").write_text(f"{shared}\n")
        run([python, "-m", "pip", "install", "--no-compile", *requirements], f"install {name}")
        installed.write_text(wanted)
    return python


def _ensure(name: str, make: Callable[[Path], object]) -> Path:
    return cache.ensure(cache.folder("folders") / name, make)


def hub_folder(repository: str) -> Path:
    """A repository's settings, tokenizer and safetensors."""
    from huggingface_hub import snapshot_download

    try:
        wanted = ["*.json", "*.txt", "*.jinja", "*.model", "model*.safetensors"]
        return Path(snapshot_download(repository, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except Exception as error:  # The client's errors have no base in common with its transport's.
        raise UnavailableError(f"cannot download {repository}: {error}") from error


def optimum_export(name: str, repository: str, task: str, *options: str) -> Path:
    """What `optimum-cli export onnx` writes for a repository, cached under `name`."""

    def export(target: Path) -> None:
        python = _tool_python("optimum", OPTIMUM_REQUIREMENTS)
        arguments = ["--model", hub_folder(repository), "--task", task, *options, target]
        run([python, "-m", "optimum.commands.optimum_cli", "export", "onnx", *arguments], f"export {name}")

    return _ensure(name, export)


def genai_export(name: str, source: Path, precision: str, *extra_options: str) -> Path:
    """What onnxruntime-genai's model builder writes for a Hugging Face folder, cached under `name`.

    `precision` is "fp32" or "int4", and `extra_options` are the builder's, such as "int4_block_size=32".
    """

    def export(target: Path) -> None:
        python = _tool_python("genai", GENAI_REQUIREMENTS)
        arguments = ["-i", source, "-o", target, "-p", precision, "-e", "cpu", "-c", target / "scratch"]
        extras = ["--extra_options", "hf_token=false", "hf_remote=false", *extra_options]
        run([python, "-m", "onnxruntime_genai.models.builder", *arguments, *extras], f"export {name}")
        shutil.rmtree(target / "scratch", ignore_errors=True)

    return _ensure(name, export)


def _optimum(name: str, repository: str, task: str, *options: str) -> dict[str, Callable[[], Path]]:
    return {name: partial(optimum_export, name, repository, task, *options)}


_UNMERGED = "--no-post-process"

FOLDERS: dict[str, Callable[[], Path]] = {
    "smollm2": partial(hub_folder, SMOLLM2),
    **_optimum("smollm2_optimum", SMOLLM2, "text-generation-with-past"),
    **_optimum("t5_merged", T5, "text2text-generation-with-past"),
    **_optimum("whisper_merged", WHISPER, "automatic-speech-recognition-with-past"),
    **_optimum("gpt2_optimum", GPT2, "text-generation-with-past"),
    **_optimum("t5_unmerged", T5, "text2text-generation-with-past", _UNMERGED),
    **_optimum("whisper_unmerged", WHISPER, "automatic-speech-recognition-with-past", _UNMERGED),
    "smollm2_genai": lambda: genai_export("smollm2_genai", hub_folder(SMOLLM2), "fp32"),
    "whisper_genai": lambda: genai_export("whisper_genai", hub_folder(WHISPER), "fp32"),
    "smollm2_genai_int4": lambda: genai_export("smollm2_genai_int4", hub_folder(SMOLLM2), "int4"),
}

if __name__ == "__main__":
    for chosen in sys.argv[1:] or FOLDERS:
        print(chosen, FOLDERS[chosen](), flush=True)
