"""The functions of `jaxrobust.experiments`, which the command line calls too."""

from jaxrobust.experiments.api.frames import ComparisonResult, RunResult, SweepResult
from jaxrobust.experiments.api.runs import load_run, load_sweep, make_report, run, split_data, sweep
from jaxrobust.experiments.api.verdicts import audit, compare, leaderboard
from jaxrobust.experiments.errors import SweepFailed, UserError

__all__ = [
    "ComparisonResult",
    "RunResult",
    "SweepFailed",
    "SweepResult",
    "UserError",
    "audit",
    "compare",
    "leaderboard",
    "load_run",
    "load_sweep",
    "make_report",
    "run",
    "split_data",
    "sweep",
]
