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

_Feed = dict[str, NDArray[Any]]

_DATA = Path(__file__).parent / "data"
_SHADES = " .:+#"
_FREE_SIZE = 64  # A fair length for text, and a side that image networks can halve five times.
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


def _guess_size(dimension: int | str, axis: int) -> int:
    if isinstance(dimension, int) and dimension >= 0:
        return dimension
    if axis == 0 or "batch" in str(dimension).lower():
        return 1
    # With nothing in a KV cache, a mask over the past and the new tokens is as long as the new tokens.
    is_cache = str(dimension).startswith("past") and "+" not in str(dimension)
    return 0 if is_cache else _FREE_SIZE


def _random_feed(model: tolva.Model) -> _Feed:
    random = np.random.default_rng(0)
    feed: _Feed = {}
    for info in model.inputs:
        shape = [_guess_size(dimension, axis) for axis, dimension in enumerate(info.shape or ())]
        dtype = np.dtype(info.dtype)
        # Integers are mostly indices and masks, for which one is always valid.
        values = np.ones(shape) if dtype.kind in "iub" else random.random(shape)
        feed[info.name] = values.astype(dtype)
    return feed


def _print_values(heading: str, values: dict[str, Any]) -> None:
    for name, value in list(values.items())[:_SHOWN]:
        is_array = isinstance(value, np.ndarray)
        summary = f"{value.dtype} {value.shape} {value.ravel()[:4]}" if is_array else type(value).__name__
        print(f"{heading} {name!r}: {summary}")
    if len(values) > _SHOWN:
        print(f"... and {len(values) - _SHOWN} more")


def _run_on_random_input(path: Path) -> None:
    model = tolva.Model(path)
    feed = _random_feed(model)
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
