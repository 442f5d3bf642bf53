"""A line that says what long work is doing, on a terminal and nowhere else."""

import sys
import threading
import time
from typing import Self

_QUIET_SECONDS = 0.5  # Work that ends sooner shows nothing.
_REFRESH_SECONDS = 0.2
_CLEAR_LINE = "\r\x1b[K"


class Progress:
    """A context manager. Set `stage` as the work goes on; the engine lets a thread show it meanwhile."""

    def __init__(self, stage: str) -> None:
        self.stage = stage
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def _show(self) -> None:
        start = time.monotonic()
        if self._done.wait(_QUIET_SECONDS):
            return
        while not self._done.is_set():
            print(
                f"{_CLEAR_LINE}{self.stage}... {time.monotonic() - start:.0f} s",
                end="",
                file=sys.stderr,
                flush=True,
            )
            self._done.wait(_REFRESH_SECONDS)
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        if sys.stderr is not None and sys.stderr.isatty():
            self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()
