"""``python -m tolva.demo`` classifies a few digits; with a model's path, it runs that on random input."""

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tolva
from tolva._tools.samples import random_feed

_Feed = dict[str, NDArray[Any]]

_DATA = Path(__file__).parent / "data"
_SHADES = " .:+#"
_SHOWN = 6  # Inputs or outputs listed; a language model has dozens.
_TIMING_SECONDS = 0.3


def _print_time_and_plan(model: tolva.Model, feed: _Feed) -> None:
    times: list[float] = []
    end = time.perf_counter() + _TIMING_SECONDS
    while (start := time.perf_counter()) < end or not times:
        model.run(feed)
        times.append(time.perf_counter() - start)
    print(f"\n{model.plan}\n")
    isa = tolva.build_info()["isa"]
    print(f"A run takes {statistics.median(times) * 1e3:.3f} ms (median of {len(times)}, {isa} kernels).")


def _classify_digits() -> None:
    samples = np.load(_DATA / "digits.npz")
    images, labels = samples["images"], samples["labels"]
    model = tolva.Model(_DATA / "digits.onnx")
    probabilities = model.run({"image": images})[0]

    shades = np.array(list(_SHADES))[np.rint(images[:, 0] * (len(_SHADES) - 1)).astype(int)]
    for line in shades.transpose(1, 0, 2):
        print("".join("".join(pixels) for pixels in line).rstrip())
    print("\n" + "".join(f"{row.argmax()} {row.max():.0%}".center(8) for row in probabilities).rstrip())
    right = int((probabilities.argmax(axis=1) == labels).sum())
    print(f"\n{right} of {len(labels)} handwritten digits, none seen in training, were read correctly.")
    _print_time_and_plan(model, {"image": images})


def _print_values(heading: str, values: dict[str, Any]) -> None:
    for name, value in list(values.items())[:_SHOWN]:
        is_array = isinstance(value, np.ndarray)
        summary = f"{value.dtype} {value.shape} {value.ravel()[:4]}" if is_array else type(value).__name__
        print(f"{heading} {name!r}: {summary}")
    if len(values) > _SHOWN:
        print(f"... and {len(values) - _SHOWN} more")


def _run_on_random_input(path: Path) -> None:
    model = tolva.Model(path)
    feed = random_feed(model)
    _print_values("input", feed)
    _print_values("output", dict(model.run(feed).items()))
    _print_time_and_plan(model, feed)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tolva.demo", description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="an ONNX file to run instead")
    path = parser.parse_args(arguments).model
    try:
        if path is None:
            _classify_digits()
        else:
            _run_on_random_input(path)
    except (tolva.Error, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
