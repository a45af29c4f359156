"""Prints the table of docs/choosing.md from a finished leaderboard: python -m docs.tools.choosing runs/leaderboard"""

import sys
from pathlib import Path

import pandas as pd

_TUNED = {"lr": "Rate", "momentum": "Momentum", "weight_decay": "Decay", "radius": "Radius"}


def table(folder: Path) -> str:
    ranking, by_attack = (pd.read_csv(folder / name) for name in ("leaderboard.csv", "by_attack.csv"))
    ranking["radius"] = ranking.reindex(columns=["rule.radius", "rule.threshold"]).max(axis=1)
    rows = [_row(line, by_attack[by_attack["name"] == line["name"]]) for _, line in ranking.iterrows()]
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _row(line: pd.Series, attacks: pd.DataFrame) -> dict[str, str]:
    is_backdoor = line["score"] == "backdoor_accuracy"
    means = attacks.set_index("attack")[f"{line['score']}_mean"].drop("none")
    is_planned = means.index.str.startswith("lookahead")
    fixed = means[~is_planned].sort_values(ascending=not is_backdoor)
    verdicts = attacks[attacks["attack"].isin(fixed.index)]
    return {
        "Rank": _text(line["rank"], ".0f"),
        "Rule": f"`{line['rule']}`",
        "Worst case": f"{_percent(line['worst_case'])} ({_percent(line['low'])} to {_percent(line['high'])})",
        **({"Worst accuracy": _percent(line["worst_score"])} if is_backdoor else {}),
        "No attack": _percent(line["no_attack_mean"]),
        "Worst fixed attack": _percent(fixed.iloc[0]),
        "Under": f"`{fixed.index[0]}`",
        "Lookahead": _percent(means[is_planned].mean()),
        "Recall": _percent(verdicts["detection_recall_mean"].mean(), ".0f"),
        "FPR": _percent(verdicts["detection_fpr_mean"].mean(), ".0f"),
        **{heading: _text(line.get(key), ".2g") for key, heading in _TUNED.items()},
    }


def _percent(share: float, form: str = ".1f") -> str:
    return _text(100 * share, form)


def _text(value: float | None, form: str) -> str:
    return "" if pd.isna(value) else format(value, form)


if __name__ == "__main__":
    print(table(Path(sys.argv[1])))
