"""The verdict of a comparison whose final runs have chosen numbers."""

from jaxrobust.experiments.judging.design import read_design
from jaxrobust.experiments.judging.tuning import Tuning
from jaxrobust.experiments.judging.verdict import Entrant, Verdict
from jaxrobust.experiments.presentation.naming import Naming
from jaxrobust.experiments.store.results import read_run
from tests.experiments.stored_runs import write_run


def verdict_of(folder, scores, undefended=(), of_runs=(), **table):
    """`scores[rule][attack]` has each seed's accuracy, or that and its backdoor's, or None if it did not run."""

    def stored(score, **settings):
        settings |= dict(of_runs)
        accuracy, backdoor = score if isinstance(score, tuple) else (score, None)
        return None if score is None else read_run(write_run(folder, accuracy, backdoor=backdoor, **settings))

    first = next(iter(scores.values()))
    table |= {"defence": list(scores), "attacks": list(first), "seeds": len(next(iter(first.values())))}
    design = read_design({"clients": 9, "byzantine": 2} | table, {})
    entrants = [
        Entrant(
            Tuning(defence, list(first)),
            {
                attack: [stored(score, rule=rule, attack=attack, seed=seed) for seed, score in enumerate(row)]
                for attack, row in rows.items()
            },
        )
        for defence, (rule, rows) in zip(design.defences, scores.items(), strict=True)
    ]
    return Verdict(design, entrants, list(map(stored, undefended)), Naming.of(folder), [])
