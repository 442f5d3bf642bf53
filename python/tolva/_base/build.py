"""Which tolva this is."""

from typing import Any

from tolva import _core

__version__ = "0.1.0"


def build_info() -> dict[str, Any]:
    """The `version`, the kernel table in use (`isa`), and those that this processor runs (`isas`).

    The environment variable TOLVA_ISA forces a table, if it is set before tolva is imported.
    """
    return {"version": __version__, "isa": _core.isa(), "isas": _core.isas()}
