"""The metric by which a run is judged, as its config.json names it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple


class Score(NamedTuple):
    name: str = "accuracy"
    higher_is_better: bool = True

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Score":
        """The score in a config.json, or accuracy if it names none. A malformed one raises ValueError."""
        if "score" not in config:
            return cls()
        match config["score"]:
            case {"name": str(name), "higher_is_better": bool(higher_is_better)} if name:
                return cls(name, higher_is_better)
        raise ValueError(f"its score should hold a name and higher_is_better, not {config['score']!r}")

    @property
    def validation(self) -> str:
        return f"val_{self.name}"

    @property
    def test(self) -> str:
        return f"test_{self.name}"

    @property
    def label(self) -> str:
        return "RMSE" if self.name == "rmse" else self.name

    @property
    def is_accuracy(self) -> bool:
        """Only accuracy is known to lie between 0 and 1, so only it is shown in percent."""
        return self == Score()

    @property
    def worst(self) -> float:
        return -math.inf if self.higher_is_better else math.inf

    @property
    def least(self) -> float:
        """The lowest value that it can have, as far as that is known."""
        return {"accuracy": 0.0, "rmse": 0.0, "perplexity": 1.0}.get(self.name, -math.inf)

    def is_better(self, a: float, b: float) -> bool:
        """Whether `a` beats `b`. A NaN is never better, and any number is better than a NaN."""
        return self.rank(a) > self.rank(b)

    def rank(self, value: float) -> tuple[bool, float]:
        """A key that sorts from the worst value to the best."""
        if math.isnan(value):
            return False, 0.0
        return True, value if self.higher_is_better else -value

    def stored(self) -> dict[str, Any]:
        return self._asdict()
