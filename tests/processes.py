"""Real processes for the tests that need their own devices, or a signal."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def start(*arguments, devices=1):
    """Starts Python on so many virtual CPU devices, outside any cluster that the tests run in."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM_", "TPU_"))}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "XLA_FLAGS": ""}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def start_repcap(*arguments, devices=1):
    return start("-m", "repcap_jax", *arguments, devices=devices)


def finish(process, status=0):
    """Waits for the process, checks its exit status, and returns stdout and stderr."""
    try:
        out, err = process.communicate(timeout=280)
    finally:
        process.kill()
    assert process.returncode == status, out + err
    assert "Traceback" not in err
    return out, err


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            raise AssertionError(f"The process never got there: {process.communicate()}")
        time.sleep(0.01)
