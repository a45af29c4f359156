"""Runs, sweeps, comparisons, leaderboards, audits and reports from Python. The command line is a shell over these."""

import importlib
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from jaxrobust.experiments.api import (
        ComparisonResult,
        RunResult,
        SweepFailed,
        SweepResult,
        UserError,
        audit,
        compare,
        leaderboard,
        load_run,
        load_sweep,
        make_report,
        run,
        split_data,
        sweep,
    )
else:

    def __getattr__(name: str) -> Any:
        # These need flax, orbax and pandas, which `jaxrobust --help` does not wait for.
        if name in __all__:
            from jaxrobust.experiments.console import sparing_logging

            with sparing_logging():
                return getattr(importlib.import_module("jaxrobust.experiments.api"), name)
        raise AttributeError(f"module 'jaxrobust.experiments' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
