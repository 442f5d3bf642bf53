"""Model checks for pytest, which loads this plugin in every project where tolva is installed.

So it stands outside the package, and imports neither tolva nor NumPy until a test asks for a fixture.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from tolva import Context
    from tolva.testing import Report

_AS_IN_THE_FILE = "file"
_PRECISIONS = (_AS_IN_THE_FILE, "float32", "float16", "bfloat16")


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("tolva", "model checks with tolva").addoption
    several = "; repeat the option or use commas for several"
    add("--tolva-device", action="append", metavar="NAME", help=f"cpu (default), opencl, gpu or npu{several}")
    add(
        "--tolva-precision",
        action="append",
        metavar="TYPE",
        help=f"file (default: the model's own types), float32, float16 or bfloat16{several}",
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
    return getattr(request, "param", ("cpu", _AS_IN_THE_FILE))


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

    return partial(made_up, seed=pytestconfig.getoption("tolva_seed"))


@pytest.fixture
def tolva_check(tolva_context: Context, pytestconfig: pytest.Config) -> Callable[..., Report]:
    """`tolva_check(source, feed=None, ...)` is `tolva.testing.assert_matches` on `tolva_context`."""
    from pytest_tolva._checks import check

    return partial(check, context=tolva_context, seed=pytestconfig.getoption("tolva_seed"))


@pytest.fixture
def tolva_golden(
    request: pytest.FixtureRequest, tolva_context: Context, _tolva_setting: tuple[str, str]
) -> Callable[..., Report]:
    """`tolva_golden(source, feed=None, ...)` checks against the outputs that --tolva-update stored."""
    from pytest_tolva._golden import Golden

    # All devices and precisions share one file, so their part of the test's name is left out.
    test, _, parameters = request.node.nodeid.partition("::")[2].removesuffix("]").partition("[")
    parameters = f"-{parameters}-".replace(f"-{_label(_tolva_setting)}-", "-", 1)[1:-1]
    name = test.replace("::", ".") + (f"[{parameters}]" if parameters else "")
    folder = request.path.parent / "golden" / request.path.stem
    return Golden(folder, name, tolva_context, request.config.getoption("tolva_update"))
