"""The packages of the extra `generate`. Each is imported only where it is used, since that takes time."""

from collections.abc import Iterator
from contextlib import contextmanager

from tolva._base.errors import UnsupportedError

_PACKAGES = ("huggingface_hub", "jinja2", "safetensors", "tokenizers")


@contextmanager
def needs_extra() -> Iterator[None]:
    """Says what to install if the block, or the function that this decorates, misses one of them."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _PACKAGES:
            raise
        raise UnsupportedError(
            f"this needs the package {package}, which is in tolva's extra 'generate': "
            f"pip install {' '.join(_PACKAGES)}"
        ) from error
