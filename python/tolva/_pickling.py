"""The form in which graphs and models are pickled."""

import tempfile
from pathlib import Path

from tolva import _core


def frozen(source: object) -> bytes:
    """The source's graph as the bytes of a `.tolva` file.

    Reading ONNX would pass the nodes through the users' adapters a second time, and would stop at 2 GB.
    """
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.tolva")
        _core.load_graph(source).save(path, True)
        return path.read_bytes()
