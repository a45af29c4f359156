"""Attackers who act now and then: the share of the aggregate that their forged rows have."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrobust.experiments.features.base import Evaluation, Feature, Part
from jaxrobust.experiments.settings import cohorts
from jaxrobust.experiments.settings.syntax import NONE, period_of
from jaxrobust.experiments.simulation.assembly import Simulation

FORGED_WEIGHT = "forged_weight"


class Intermittent(Feature):
    def join(self, run: Simulation) -> Part | None:
        config = run.config
        is_periodic = config.attack != NONE and period_of(config.attack_rounds)
        return _Forgeries() if is_periodic or cohorts.tosses_coins(config.model_dump()) else None

    def final(self, row: Mapping[str, Any]) -> dict[str, str]:
        return {"forged rows' weight": f"{row[FORGED_WEIGHT]:.1%}"} if row.get(FORGED_WEIGHT, -1) >= 0 else {}


class _Forgeries(Part):
    def columns(self, evaluation: Evaluation, read: Any) -> dict[str, Any]:
        if (log := evaluation.log).weights is None:
            return {}
        shares = np.sum(log.weights, axis=1, where=log.attackers, dtype=float)
        shares = shares if log.skipped is None else shares[~log.skipped]
        return {FORGED_WEIGHT: round(float(shares.mean()), 6) if len(shares) else math.nan}
