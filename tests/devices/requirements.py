"""What the tests of devices need. On a user's machine its lack is a skip, and in CI a failure."""

import os

import pytest

import tolva


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing")


def require_opencl():
    require(any(device.type == "opencl" for device in tolva.devices()), "an OpenCL device")
