"""What a user waits for: commands and Python calls, from the start of the process to its end.

Each is timed with an empty compilation cache, and again with the cache that it left. Its --out is new both times.
Run it alone as `python -m benchmarks.commands [--beside CHECKOUT] [--only NAME ...]`.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import peers, rounds
from benchmarks.timing import heading, milliseconds, row

HERE = Path(__file__).parents[1]
LONG = 1000

GRID = """
byzantine = 4
momentum = 0.9

[grid]
rule = ["mean", "median", "nnm,trimmed_mean"]
attack = ["none", "alie:z=1.5", "ipm:epsilon=10"]
seed = [0, 1, 2]
"""
TRIALS = """
from jaxrobust import experiments
for rates in ([0.01 * i for i in range(1, 26)], [0.3 + 0.01 * i for i in range(25)]):
    grid = {"lr": rates, "seed": range(4)}
    experiments.sweep(grid, model="logistic", rule="median", attack="ipm", byzantine=3, rounds=150, eval_every=150)
"""
# The setting of `rounds.py`, on images of MNIST's number and size.
MLP = (
    f"run --dataset images.npz --model mlp --clients {rounds.HONEST + rounds.F} --byzantine {rounds.F} "
    f"--attack sign_flip --rule clip:radius=2,nnm,trimmed_mean --batch-size {rounds.BATCH} --momentum 0.9 "
    "--out out --rounds"
)
CASES = {
    "help": "-m jaxrobust --help",
    "short run": "-m jaxrobust run --rule median --attack ipm --byzantine 4 --out out",
    "long run": f"-m jaxrobust {MLP} {LONG}",
    "sweep": "-m jaxrobust sweep grid.toml --out out",
    "report": "-m jaxrobust report grid --out out",
    "leaderboard": "-m jaxrobust leaderboard --only --rule median --rule multi_krum --rule nnm,trimmed_mean --out out",
    "python run": """-c 'import jaxrobust; jaxrobust.experiments.run(rule="median", attack="ipm", byzantine=4)'""",
    "python sweeps": "trials.py",
}


class Checkout:
    """A copy of the package, with a working folder of its own. `evaluations` has the times of the last command's."""

    def __init__(self, source: Path, folder: Path, images: dict) -> None:
        self._folder, self.evaluations = folder, []
        self._environment = os.environ | {
            "PYTHONPATH": str(source.resolve()),
            "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
        }
        folder.mkdir()
        (folder / "grid.toml").write_text(GRID)
        (folder / "trials.py").write_text(TRIALS)
        np.savez(folder / "images.npz", **images)

    def seconds(self, arguments: str, *, cold: bool = False) -> float:
        for name in ("out", "compiled") if cold else ("out",):
            shutil.rmtree(self._folder / name, ignore_errors=True)
        command, began = [sys.executable, *shlex.split(arguments)], time.perf_counter()
        with subprocess.Popen(
            command, cwd=self._folder, env=self._environment, stdout=subprocess.PIPE, text=True
        ) as process:
            self.evaluations = [time.perf_counter() for line in process.stdout if line.startswith("round ")]
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        return time.perf_counter() - began

    def cold_and_warm(self, case: str) -> tuple[float, float] | None:
        """None if the checkout lacks the Python API."""
        if case.startswith("python") and not any(
            Path(self._environment["PYTHONPATH"]).glob("jaxrobust/experiments/api*")
        ):
            return None
        if case == "report":
            self.seconds("-m jaxrobust sweep grid.toml --out grid")
        return self.seconds(CASES[case], cold=True), self.seconds(CASES[case])


def _images() -> dict:
    rng = np.random.default_rng(0)
    x, y = rng.integers(256, size=(70_000, 28, 28), dtype=np.uint8), rng.integers(10, size=70_000)
    return {"x_train": x[:60_000], "y_train": y[:60_000], "x_test": x[60_000:], "y_test": y[60_000:]}


def _round_of_mlp(evaluations: list[float], cold: float, warm: float) -> None:
    """Without start-up, the time is that from the first evaluation's line to the last one's, with all files written."""
    going, theirs = (evaluations[-1] - evaluations[0]) * len(evaluations) / (len(evaluations) - 1), None
    if peers.installed("torch") and peers.installed("byzfl"):
        shape, rng = (rounds.HONEST + rounds.F, rounds.BATCH), np.random.default_rng(0)
        batches = rng.standard_normal((*shape, 28, 28, 1), np.float32), rng.integers(10, size=shape)
        theirs = rounds._their_round("mlp", False, *batches).seconds
    heading(f"A round of mlp from the command line, over {LONG:,} rounds", "", "ms", "ByzFL ms", "Speed-up")
    waits = {"Without start-up": going, "With start-up, warm": warm, "With start-up, cold": cold}
    for name, seconds in waits.items():
        beside = [milliseconds(theirs), f"{theirs * LONG / seconds:.1f}x"] if theirs else ["", ""]
        row(name, milliseconds(seconds / LONG), *beside)


def run(beside: Path | None = None, only=None) -> None:
    """`beside` is the folder of another checkout, whose times are given too."""
    with tempfile.TemporaryDirectory() as folder:
        images = _images()
        ours = Checkout(HERE, Path(folder, "ours"), images)
        theirs = beside and Checkout(beside, Path(folder, "theirs"), images)
        compared = ["Other, cold s", "Other, warm s", "Speed-up, cold", "Speed-up, warm"] if theirs else []
        heading("Commands and Python calls", "Work", "Cold s", "Warm s", *compared)
        times, evaluations = {}, {}
        for case in only or CASES:
            times[case] = mine = ours.cold_and_warm(case)
            evaluations[case] = ours.evaluations
            other = theirs and theirs.cold_and_warm(case)
            cells = [f"{seconds:.1f}" for seconds in (*mine, *(other or ()))]
            cells += (
                [f"{old / new:.1f}x" for old, new in zip(other, mine, strict=True)]
                if other
                else [""] * len(compared)
            )
            row(case, *cells)
        if "long run" in times:
            _round_of_mlp(evaluations["long run"], *times["long run"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.commands", description=__doc__)
    parser.add_argument(
        "--beside", type=Path, metavar="CHECKOUT", help="another checkout's folder, to compare with"
    )
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="NAME", help=f"rows: {', '.join(CASES)}")
    run(**vars(parser.parse_args()))
