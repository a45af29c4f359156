"""The strategy under Flower's own runtime. It needs the `simulation` extra."""

import importlib.util
import json
import os
import shutil
import site
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# Ray listens on every interface, so it gets a network of its own: loopback.
# Its daemons end with the process namespace, whatever becomes of the job.
ISOLATED = ["unshare", "-rn", "--pid", "--mount-proc", "--kill-child"]
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]


@pytest.mark.slow
def test_a_job_outlives_nodes_that_join_late_fail_and_leave():
    if not all(map(importlib.util.find_spec, ["flwr", "ray"])):
        pytest.skip("needs the simulation extra")
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace, to keep Ray on loopback")
    with tempfile.TemporaryDirectory() as scratch:  # Shorter than tmp_path, as Ray's sockets need.
        quiet = {
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        # Without this file in its home, Ray asks for cloud metadata even when its telemetry is off.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        folders = dict.fromkeys(["HOME", "RAY_TMPDIR", "FLWR_HOME"], scratch)
        job = subprocess.run(
            [*ISOLATED, sys.executable, Path(__file__).with_name("flower_job.py")],
            env=os.environ | quiet | folders | {"PYTHONUSERBASE": site.getuserbase()},
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert job.returncode == 0, job.stderr
    [result] = [json.loads(line) for line in job.stdout.splitlines() if line.startswith("{")]
    assert result["trained"] == [1, 2, 4, 6]
    assert result["weights"] == pytest.approx([0, 1, 2, 2, 3, 3, 4])
    assert job.stderr.count("The rule needs 7 nodes; waiting") == 2
    assert job.stderr.count("6 nodes replied, and the rule needs 7") == 2
