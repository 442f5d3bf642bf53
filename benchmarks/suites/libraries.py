"""Published libraries, unchanged, on ONNX Runtime and then on tolva by `tolva.ort.install()`.

Each runs in a process of its own, in the environment that has PyTorch, because silero-vad imports that.
Times are those of the library's whole call, with its own Python around the model.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import report
from benchmarks.models import cache, samples, sources

# With those of their dependencies that the export environment lacks.
PACKAGES = [
    *("magika==1.0.3", "rapidocr==3.10.0", "silero-vad==6.3", "piper-tts==1.8.0"),
    *(
        "click",
        "colorlog",
        "omegaconf",
        "opencv-python-headless",
        "pathvalidate",
        "pyclipper",
        "shapely",
        "six",
    ),
    *("antlr4-python3-runtime==4.9.3", "requests", "urllib3", "idna", "certifi", "charset-normalizer"),
]


def magika():
    from magika import Magika

    detector = Magika()
    contents = [
        (cache.REPOSITORY / name).read_bytes() for name in ("Makefile", "setup.py", "csrc/plan/arena.c")
    ]

    def identify():
        found = [detector.identify_bytes(content) for content in contents]
        return [str(result.output.label) for result in found], [result.score for result in found]

    return identify


def rapidocr():
    import rapidocr

    # Naming the models that it ships keeps it from looking for others online.
    models = Path(rapidocr.__file__).with_name("models")
    paths = {
        f"{stage}.model_path": str(next(models.glob(f"*_{stage.lower()}_*")))
        for stage in ("Det", "Cls", "Rec")
    }
    reader = rapidocr.RapidOCR(params=paths | {"Global.log_level": "error"})
    image = np.uint8(127.5 * (samples.poster(480, 800)[0].transpose(1, 2, 0) + 1))

    def read():
        result = reader(image)
        return list(result.txts), result.scores

    return read


def silero_vad():
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model = load_silero_vad(onnx=True)
    sentence = np.pad(samples.speech(), samples.SPEECH_RATE // 2)
    audio = torch.from_numpy(np.tile(sentence, 3))
    return lambda: (
        get_speech_timestamps(audio, model),
        model.audio_forward(audio, samples.SPEECH_RATE).numpy(),
    )


def piper():
    from piper import PiperVoice, SynthesisConfig

    repository, name = samples.VOICE
    voice = PiperVoice.load(sources.hub_file(repository, name), sources.hub_file(repository, name + ".json"))
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)

    def speak():
        chunks = [chunk.audio_float_array for chunk in voice.synthesize(samples.prose(0, 2), without_noise)]
        return [len(chunk) for chunk in chunks], np.concatenate(chunks)

    return speak


# Each makes a call that gives what must be equal, and numbers that must be close.
LIBRARIES = {"magika": magika, "rapidocr": rapidocr, "silero-vad": silero_vad, "piper": piper}


def work(library: str, engine: str, calls: int, target: str) -> None:
    if engine == "tolva":
        import tolva.ort

        tolva.ort.install()
    call = LIBRARIES[library]()
    outcome = call()
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    assert sys.modules["onnxruntime"].__name__.startswith(engine)
    Path(target).write_bytes(pickle.dumps((*outcome, float(np.median(times)))))


def prepare() -> Path:
    """Installs the libraries and makes their inputs, once. Returns the folder to import them from."""
    install = [
        sources.export_python(),
        "-m",
        "pip",
        "install",
        "--no-compile",
        "--no-deps",
        *PACKAGES,
        "--target",
    ]
    folder = cache.folder("libraries")
    if not (folder / "magika").exists():
        sources.run([*install, folder], "install the libraries")
    samples.speech()
    return folder


def measure(library: str, engine: str, calls: int, folder: Path) -> tuple:
    import tolva

    with tempfile.TemporaryDirectory() as temporary:
        target = Path(temporary, "outcome.pickle")
        paths = [str(folder), str(Path(tolva.__file__).parent.parent)]
        code = f"import sys; sys.path += {paths!r}; from benchmarks.suites.libraries import work; "
        code += f"work({library!r}, {engine!r}, {calls}, {str(target)!r})"
        subprocess.run([sources.export_python(), "-c", code], cwd=cache.REPOSITORY, check=True)
        return pickle.loads(target.read_bytes())


def compare(library: str, calls: int, folder: Path) -> tuple[bool, float, float, float]:
    """Whether the results are the same, the largest difference of the numbers, and both engines' seconds."""
    expected, their_numbers, their_seconds = measure(library, "onnxruntime", calls, folder)
    actual, numbers, seconds = measure(library, "tolva", calls, folder)
    same = actual == expected and len(expected) > 0
    difference = float(np.abs(np.subtract(numbers, their_numbers)).max()) if same else np.nan
    return same, difference, their_seconds, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=LIBRARIES)
    parser.add_argument("--calls", type=int, default=9)
    arguments = parser.parse_args()
    folder = prepare()
    lines = []
    for library in [arguments.only] if arguments.only else LIBRARIES:
        same, difference, theirs, ours = compare(library, arguments.calls, folder)
        times = [report.figure(theirs, 1e3), report.figure(ours, 1e3), f"{theirs / ours:.2f}"]
        lines.append([library, "same" if same else "DIFFERENT", f"{difference:.1e}", *times])
    print(
        report.table(
            ["library", "results", "largest difference", "ONNX Runtime, ms", "tolva, ms", "ratio"], lines
        )
    )


if __name__ == "__main__":
    main()
