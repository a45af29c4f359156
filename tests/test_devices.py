"""The number of devices is fixed when jax starts, so the checks in `devices/` get a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parent / "devices").glob("check_*.py")), ids=lambda p: p.stem
)
@pytest.mark.slow
@pytest.mark.both_kernels
def test_on_eight_cpu_devices(path):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "pytest", "-q", path]
    # Devices that wait for each other would wait for ever.
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stdout + run.stderr
