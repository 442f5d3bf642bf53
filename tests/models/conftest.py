import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import tolva
from benchmarks.models.sources import UnavailableError


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A model that cannot be fetched skips its test, except in CI."""
    try:
        return (yield)
    except UnavailableError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(params=tolva.build_info()["isas"])
def run_tolva(request, tmp_path):
    """For each kernel table: a function that runs a list of feeds through one instance of a model."""

    def run(model, feeds):
        exchange = tmp_path / "exchange.pickle"
        exchange.write_bytes(pickle.dumps(feeds))
        command = [
            sys.executable,
            "-X",
            "faulthandler",
            Path(__file__).with_name("run_feeds.py"),
            model,
            exchange,
        ]
        environment = os.environ | {"TOLVA_ISA": request.param}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            pytest.fail(f"exit status {done.returncode}\n{done.stderr}", pytrace=False)
        isa, results = pickle.loads(exchange.read_bytes())
        exchange.unlink()
        assert isa == request.param
        return results

    return run
