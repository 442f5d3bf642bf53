"""Model checks for pytest, which loads this plugin in every project where tolva is installed.

So it stands outside the package, and imports neither tolva nor NumPy until a test asks for a fixture.

Start with the fixtures in this file. `_checks` and `_golden` do their work.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from tolva import Context
    from tolva.testing import Report

_AS_IN_THE_FILE = "file"
_PRECISIONS = (_AS_IN_THE_FILE, "float32", "float16", "bfloat16", "int8")
_USUAL_SETTING = ("cpu", _AS_IN_THE_FILE)
_NEEDS_ONES = pytest.StashKey[bool]()  # Whether the golden files of the test that is running do.


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("tolva", "model checks with tolva").addoption
    several = "; repeat the option or use commas for several"
    add("--tolva-device", action="append", metavar="NAME", help=f"cpu (default), opencl, gpu or npu{several}")
    add(
        "--tolva-precision",
        action="append",
        metavar="TYPE",
        help=f"file (default: the model's own types), float32, float16, bfloat16 or int8{several}",
    )
    add("--tolva-seed", type=int, default=0, metavar="N", help="the seed of made-up inputs (default: 0)")
    add("--tolva-update", action="store_true", help="write the golden outputs again")


def _chosen(config: pytest.Config, option: str, default: str) -> list[str]:
    words = ",".join(config.getoption(option) or [default]).split(",")
    return list(dict.fromkeys(word.strip() for word in words))


def pytest_configure(config: pytest.Config) -> None:
    for precision in _chosen(config, "tolva_precision", _AS_IN_THE_FILE):
        if precision not in _PRECISIONS:
            raise pytest.UsageError(
                f"--tolva-precision is one of {', '.join(_PRECISIONS)}, not {precision!r}"
            )
    if config.getoption("tolva_seed") < 0:
        raise pytest.UsageError("--tolva-seed is a whole number from 0 up")


def _label(setting: tuple[str, str]) -> str:
    return "-".join(word for word in setting if word != _AS_IN_THE_FILE)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "_tolva_setting" in metafunc.fixturenames:
        settings = [
            (device, precision)
            for device in _chosen(metafunc.config, "tolva_device", "cpu")
            for precision in _chosen(metafunc.config, "tolva_precision", _AS_IN_THE_FILE)
        ]
        metafunc.parametrize("_tolva_setting", settings, ids=_label, indirect=True, scope="session")


@pytest.fixture(scope="session")
def _tolva_setting(request: pytest.FixtureRequest) -> Any:
    return getattr(request, "param", _USUAL_SETTING)


@pytest.fixture(scope="session")
def tolva_precision(_tolva_setting: tuple[str, str]) -> str | None:
    """The precision that this run of the test has, or None for the model's own types."""
    return None if _tolva_setting[1] == _AS_IN_THE_FILE else _tolva_setting[1]


@pytest.fixture(scope="session")
def tolva_context(_tolva_setting: tuple[str, str], tolva_precision: str | None) -> Context:
    """A context for each device and precision chosen. Models built with it take that precision by default."""
    import tolva

    device = _tolva_setting[0]
    try:
        tolva.Context(device, threads=1, strict=True)  # A test must not pass on the CPU in a device's name.
    except tolva.Error as error:
        raise pytest.fail.Exception(f"--tolva-device: {error}", pytrace=False) from None
    context = tolva.Context(device)
    context._default_precision = tolva_precision
    return context


@pytest.fixture(scope="session")
def tolva_inputs(pytestconfig: pytest.Config) -> Callable[..., dict[str, Any]]:
    """`tolva_inputs(model, batch=4)` is a seeded feed that fits the model, with its free sizes by name."""
    from pytest_tolva._checks import made_up

    def inputs(model: object, /, **options: int) -> dict[str, Any]:
        options.setdefault("seed", pytestconfig.getoption("tolva_seed"))
        return made_up(model, _ones=pytestconfig.stash.get(_NEEDS_ONES, False), **options)

    return inputs


@pytest.fixture
def tolva_check(tolva_context: Context, pytestconfig: pytest.Config) -> Callable[..., Report]:
    """`tolva_check(source, feed=None, ...)` is `tolva.testing.assert_matches` on `tolva_context`."""
    from pytest_tolva._checks import check

    return partial(check, context=tolva_context, seed=pytestconfig.getoption("tolva_seed"))


def _golden_place(item: pytest.Item) -> tuple[Path, str]:
    """The folder, and the test's name. All devices and precisions share a file, so their part is left out."""
    test, _, parameters = item.nodeid.partition("::")[2].removesuffix("]").partition("[")
    setting = item.callspec.params.get("_tolva_setting") if hasattr(item, "callspec") else None
    parameters = f"-{parameters}-".replace(f"-{_label(setting or _USUAL_SETTING)}-", "-", 1)[1:-1]
    name = test.replace("::", ".") + (f"[{parameters}]" if parameters else "")
    return item.path.parent / "golden" / item.path.stem, name


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """A test or its fixtures may compute a feed from made-up inputs, so those must be what its files had."""
    item.config.stash[_NEEDS_ONES] = False
    if "tolva_golden" in getattr(item, "fixturenames", ()) and not item.config.getoption("tolva_update"):
        from pytest_tolva._golden import lacks_inputs

        item.config.stash[_NEEDS_ONES] = lacks_inputs(*_golden_place(item))


@pytest.fixture
def tolva_golden(request: pytest.FixtureRequest, tolva_context: Context) -> Callable[..., Report]:
    """`tolva_golden(source, feed=None, ...)` checks against the outputs that --tolva-update stored."""
    from pytest_tolva._golden import Golden

    return Golden(*_golden_place(request.node), tolva_context, request.config.getoption("tolva_update"))
