import pytest

import tolva
from tests.custom.conftest import compile_plugin, forget_registrations  # noqa: F401
from tests.devices.requirements import require_opencl


@pytest.fixture(scope="session")
def opencl():
    """A context that puts all tensor arithmetic on the first OpenCL device."""
    require_opencl()
    return tolva.Context([tolva.OpenCL()], strict=True)
