"""Which tolva this is."""

from typing import Any

from tolva import _core

__version__ = _core.version()


def build_info() -> dict[str, Any]:
    """The `version`, the kernel table in use (`isa`), those that this processor runs (`isas`), and the
    processor's `features` that are in use.

    Two environment variables are read when tolva is imported. TOLVA_ISA forces a table, and
    TOLVA_CPU_DISABLE lists features to do without.
    """
    return {
        "version": __version__,
        "isa": _core.isa(),
        "isas": _core.isas(),
        "features": _core.cpu_features(),
    }
