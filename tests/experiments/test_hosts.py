import socket
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.experiments.command_line import SMALL, cli_fixture, column, start  # noqa: F401
from tests.experiments.test_resume import RUN, stop

SWEEP = f"sweep grid.toml {SMALL} --rounds 4"


def start_host(index, port, out, before):
    """A process with two devices. It joins the other for a run, and then does a sweep with it."""
    cluster = f"--distributed --coordinator 127.0.0.1:{port} --processes 2 --process-id {index}"
    run = f"{RUN} {cluster} --out {out}/run".split()
    first = f"try: main({run})\nexcept SystemExit as end: assert not end.code"
    before = f"import jax\nfrom jaxrobust.cli import main\n{before}\n{first}"
    return start(f"{SWEEP} --out {out}/sweep", before=before, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")


def run_two_hosts(before=""):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes = [start_host(0, port, "together", before), start_host(1, port, "unused", before)]
    try:
        return processes, [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_cpu_hosts_are_refused_on_a_jax_that_can_deadlock(cli):
    processes, outputs = run_two_hosts(before="jax.__version_info__ = (0, 12, 1)")
    assert all(process.returncode for process in processes)
    assert all("install jax 0.12.2 or later" in output for output in outputs)
    assert not Path("together").exists()


@pytest.mark.skipif((0, 12) <= jax.__version_info__ < (0, 12, 2), reason="CPU hosts are refused on this jax")
@pytest.mark.slow
def test_two_hosts_with_one_writer_resume_a_run_and_share_a_sweep(cli):
    Path("grid.toml").write_text("[grid]\nseed = [0, 1, 2]")
    cli(f"{RUN} --out alone/run")
    cli(f"{SWEEP} --out alone/sweep")
    stop(cli, "together/run", 4)
    processes, outputs = run_two_hosts()
    assert [process.returncode for process in processes] == [0, 0], "\n".join(outputs)
    assert "after round 2" in outputs[0]
    assert "Results" not in outputs[1]
    assert not Path("unused").exists()
    for file in ("run/metrics.csv", "sweep/results.csv"):
        for name in ("train_loss", "test_accuracy", "byzantine_weight"):
            np.testing.assert_allclose(column(f"together/{file}", name), column(f"alone/{file}", name), 1e-3)


@pytest.mark.parametrize("flags", ["--processes 2", "--process-id 0"])
def test_cluster_flags_need_distributed(cli, flags):
    assert "--distributed" in cli(f"run {flags}", status=1).err
