"""The number of devices is fixed when JAX starts, so these cases get a process of their own."""

import pytest

from tests.processes import finish, start


@pytest.mark.parametrize("package", ["kernels", pytest.param("packing", marks=pytest.mark.slow)])
def test_on_1_2_3_and_8_devices(package):
    cases = f"tests/{package}/sharded_cases.py"
    process = start("-m", "pytest", "-q", "-p", "no:cacheprovider", cases, devices=8)
    out, _ = finish(process, status=0)
    assert " passed" in out
    assert "skipped" not in out
