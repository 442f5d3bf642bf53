"""Where the engine's messages go."""

import logging

from tolva._base.text import printable

logger = logging.getLogger("tolva")
logger.addHandler(logging.NullHandler())


def emit(level: int, message: str) -> None:
    logger.log(level, "%s", printable(message))
