"""The scores of the worst honest client and of the worst class, which a mean over all test examples hides."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrobust.experiments.data.examples import CLASSIFICATION, Examples
from jaxrobust.experiments.failures import Impossible, refusals
from jaxrobust.experiments.features.base import Evaluation, Feature, Part
from jaxrobust.experiments.presentation.panels import Measure, Panel
from jaxrobust.experiments.settings.graphs import parse_nodes
from jaxrobust.experiments.settings.syntax import NONE
from jaxrobust.experiments.simulation.assembly import Simulation
from jaxrobust.experiments.simulation.evaluation import Answers, in_units, scored_answers
from jaxrobust.experiments.simulation.metrics import score_of
from jaxrobust.experiments.store import storage
from jaxrobust.experiments.store.score import Score
from jaxrobust.experiments.tasks import TASKS

WORST_CLIENT, WORST_CLASS = "worst_client_", "worst_class_accuracy"

_FEW_EXAMPLES = 10


class PerClient(Feature):
    def join(self, run: Simulation) -> Part | None:
        return _Scorer(run) if run.config.per_client else None

    def final(self, row: Mapping[str, Any]) -> dict[str, str]:
        return {
            column.replace("_", " "): format(value, ".1%" if column.endswith("_accuracy") else ".4g")
            for column, value in row.items()
            if column.startswith(WORST_CLIENT) or column == WORST_CLASS
        }

    def measures(self, panel: Panel) -> list[Measure]:
        of_clients = (
            Measure.of(score)._replace(column=WORST_CLIENT + score.name, name=f"Worst client's {score.label}")
            for score in dict.fromkeys(
                (panel.score, *(Score(task.metric, task.higher_is_better) for task in TASKS.values()))
            )
        )
        measures = (*of_clients, Measure(WORST_CLASS, "Worst class's accuracy"))
        return [measure for measure in measures if panel.attacks(measure.column)]


class _HeldOut(NamedTuple):
    """A part of the data, and the places in it of each honest client's examples."""

    name: str
    examples: Examples
    places: list[np.ndarray]


class _Scorer(Part):
    """Scores each honest client on its own held-out examples or, failing those, on its mix of classes.

    Byzantine clients are left out even without an attack, so that all attacks are judged on the same clients.
    """

    def __init__(self, run: Simulation) -> None:
        self._run, clients = run, run.cell.clients
        order, starts, sizes = map(np.asarray, (clients.order, clients.starts, clients.sizes))
        honest = run.cell.program.topology.honest(run.cell, len(sizes))
        self._shares = [order[starts[client] : starts[client] + sizes[client]] for client in honest]
        self._has_classes = run.dataset.task == CLASSIFICATION
        self._own = self._own_examples()
        if self._own is None and not self._has_classes:
            raise Impossible(
                f"a {run.dataset.task} task has no classes, so --per-client needs each client's own held-out "
                "examples; use data that name their clients, with --split natural, or drop --per-client"
            )
        if self._own is None and not self._mixes.any():
            raise Impossible("no test example has a class that an honest client holds; drop --per-client")

    def _own_examples(self) -> _HeldOut | None:
        dataset = self._run.dataset
        if self._run.config.split not in ("natural", "by_client") or dataset.client_ids is None:
            return None
        names = dataset.client_ids[[share[0] for share in self._shares]]
        for name, examples, owners in (
            ("test", dataset.test, dataset.test_client_ids),
            ("validation", dataset.validation, dataset.validation_client_ids),
        ):
            if owners is not None and np.isin(names, owners).any():
                order = np.argsort(owners, kind="stable")
                starts, stops = (np.searchsorted(owners[order], names, side) for side in ("left", "right"))
                return _HeldOut(name, examples, [order[a:b] for a, b in zip(starts, stops, strict=True)])
        return None

    def _counts(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels[labels >= 0], minlength=self._run.dataset.classes)

    @functools.cached_property
    def _tested(self) -> np.ndarray:
        """The number of test examples of each class."""
        return self._counts(self._run.dataset.test.y)

    @functools.cached_property
    def _mixes(self) -> np.ndarray:
        """Each client's number of training examples of each class that has test examples."""
        counts = [self._counts(self._run.dataset.train.y[share]) for share in self._shares]
        return np.where(self._tested > 0, counts, 0)

    @property
    def _sizes(self) -> np.ndarray:
        """On how many examples of its own each client's score rests."""
        return self._mixes.sum(axis=1) if self._own is None else np.array(list(map(len, self._own.places)))

    def cautions(self) -> Iterator[str]:
        if self._own is None:
            yield "Each honest client is scored on the test examples, weighted by its own mix of classes."
        else:
            why = ", as no test example is known to be an honest client's" * (self._own.name != "test")
            yield f"Each honest client is scored on its own {self._own.name} examples{why}."
        if (
            self._has_classes
            and (untested := np.setdiff1d(self._run.dataset.train.y, np.flatnonzero(self._tested))).size
        ):
            yield f"Warning: --per-client leaves out the classes without a test example, {len(untested)} in all."
        if self._run.config.privacy != NONE:
            return  # What follows would count the clients' examples without noise.
        sizes = self._sizes
        if unscored := np.sum(sizes == 0):
            yield f"Warning: {unscored} of {len(sizes)} honest clients have nothing to be scored on, and are left out."
        if self._own is not None and (fewest := sizes[sizes > 0].min()) < _FEW_EXAMPLES:
            yield (
                f"Warning: a client's score rests on as few as {fewest} of its examples, so the worst one is partly "
                f"chance; raise --{self._own.name}-fraction."
            )

    def columns(self, evaluation: Evaluation, read: Any) -> dict[str, Any]:
        run, count = self._run, len(self._shares)
        with refusals(), np.errstate(over="ignore", invalid="ignore"):
            # On a graph each client has a model of its own. Any other stack of models counts by its mean.
            has_own_model = len(evaluation.models) == count
            of_models = [
                self._scores(model, [place] if has_own_model else range(count))
                for place, model in enumerate(evaluation.models)
            ]
        of_classes, of_clients = zip(*of_models, strict=True)
        combined: Any = np.concatenate if has_own_model else functools.partial(np.mean, axis=0)
        scores = {score: combined([one[score] for one in of_clients]) for score in of_clients[0]}
        if (
            run.config.privacy == NONE
        ):  # A client's score and size would give away much of its mix of classes.
            storage.write_csv(
                evaluation.folder / storage.CLIENTS_FILE, self._records(scores, evaluation.done)
            )
        columns = {
            WORST_CLIENT + score.name: float((np.nanmin if score.higher_is_better else np.nanmax)(values))
            for score, values in scores.items()
        }
        if self._has_classes:
            columns[WORST_CLASS] = float(np.mean(of_classes, axis=0)[self._tested > 0].min())
        return columns

    def _scores(self, model: Any, clients: Any) -> tuple[Any, dict[Score, np.ndarray]]:
        """One model's accuracy on each class, and its scores for these clients, which are NaN for one that has none."""
        run, own, model = self._run, self._own, jax.device_put(model)
        found = functools.cache(lambda part: scored_answers(run, model, getattr(run.dataset, part)))
        of_classes = None
        if self._has_classes:
            y = run.dataset.test.y
            of_classes = self._counts(y[found("test").predictions == y]) / np.maximum(self._tested, 1)
        if own is None:
            mixes = self._mixes[clients]
            return of_classes, {Score(): mixes @ of_classes / mixes.sum(axis=1)}
        metrics = [self._metrics(found(own.name), own.examples.y, own.places[client]) for client in clients]
        wanted = dict.fromkeys([score_of(run.network.task, None, run.dataset), Score()])
        names = self._metrics(found(own.name), own.examples.y, slice(None)).keys()
        return of_classes, {
            score: np.array([_value(one, score) for one in metrics])
            for score in wanted
            if score.name in names
        }

    def _metrics(self, found: Answers, y: np.ndarray, places: Any) -> dict[str, float]:
        if not len(y[places]):
            return {}
        targets, predictions = (in_units(self._run, values[places]) for values in (y, found.predictions))
        measured = {name: values[places] for name, values in found.measured.items()}
        return self._run.network.task.metrics(targets, predictions, measured)

    def _records(self, scores: Mapping[Score, np.ndarray], done: int) -> Iterator[dict[str, Any]]:
        """The rows of clients.csv."""
        attackers = parse_nodes(self._run.config.byzantine_nodes)
        numbers = (number for number in itertools.count() if number not in attackers)
        for place, (size, number) in enumerate(zip(self._sizes.tolist(), numbers, strict=False)):
            yield {
                "client": number,
                "round": done,
                "scored_on": "class_mix" if self._own is None else self._own.name,
                "examples": size,
                **{score.name: float(values[place]) for score, values in scores.items()},
                "format_version": storage.FORMAT_VERSION,
            }


def _value(metrics: Mapping[str, float], score: Score) -> float:
    """NaN marks a client without examples, so a diverged model's score is the worst infinity."""
    if not metrics:
        return math.nan
    return float(metrics[score.name]) if math.isfinite(metrics[score.name]) else score.worst
