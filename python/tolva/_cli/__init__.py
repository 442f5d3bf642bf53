"""The command line.

Start with `commands`, which does the work. `generation` has the one command that streams. `arguments` says
what each takes, and `files` stores arrays.
"""

import json
import math
import os
import runpy
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import tolva
from tolva._base.text import printable
from tolva._cli.arguments import parse
from tolva._cli.commands import write

_FAILED = 1
_INTERRUPTED = 130


def _load_plugin(path: str) -> None:
    if not path.endswith(".py"):
        tolva.load_plugin(os.path.abspath(path))
        return
    try:
        runpy.run_path(path, run_name="tolva_plugin")
    except (tolva.Error, OSError):
        raise
    except Exception as error:
        raise tolva.ConfigError(f"the plugin {path!r} raised {type(error).__name__}: {error}") from error


def _strict_json(value: Any) -> Any:
    """JSON has no NaN, infinity or complex numbers, so these become strings."""
    if isinstance(value, dict):
        return {str(key): _strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict_json(item) for item in value]
    is_plain = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)


def _complain(error: BaseException) -> None:
    is_file = isinstance(error, OSError) and error.filename is not None
    message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and is_file else str(error)
    print("tolva: error:", *map(printable, (message or type(error).__name__).split("\n")), file=sys.stderr)


def _warn(message: Warning | str, *origin: Any, **more: Any) -> None:
    """Python would add a line of our own source, which tells the user nothing."""
    print("tolva: warning:", printable(str(message)), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 for success, 1 for an error or a mismatch, and 2 for wrong usage."""
    options = parse(sys.argv[1:] if arguments is None else arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _warn
            for plugin in options.plugin:
                _load_plugin(plugin)
            outcome = options.command(options)
        text = json.dumps(_strict_json(outcome.data), indent=2) if options.json else outcome.text
        if text is not None:
            write(text + "\n")
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader has seen enough. Without this, Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED
    except (tolva.Error, OSError, MemoryError) as error:
        _complain(error)
        return _FAILED
    return 0 if outcome.ok else _FAILED
