"""Telling the user how far the work has come."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TypeVar

from tolva._base.log import logger
from tolva._base.progress import Progress

Item = TypeVar("Item")

_BAR_WIDTH = 20


class Stages:
    """Each stage is logged, and shown on the line."""

    def __init__(self, work: str, line: Progress) -> None:
        self._work = work
        self._line = line

    def begin(self, stage: str) -> None:
        self._line.stage = stage
        logger.info("%s: %s", self._work, stage)

    def count(self, stage: str, items: Sequence[Item]) -> Iterator[Item]:
        self.begin(stage)
        for index, item in enumerate(items):
            bar = "#" * (index * _BAR_WIDTH // len(items))
            self._line.stage = f"[{bar:<{_BAR_WIDTH}}] {stage}, {index + 1} of {len(items)}"
            yield item


@contextmanager
def stages_of(work: str, is_shown: bool) -> Iterator[Stages]:
    line = Progress("")
    with line if is_shown else nullcontext():
        yield Stages(work, line)
