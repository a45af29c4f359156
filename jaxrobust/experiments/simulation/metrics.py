"""A metric that a run names, and the score by which a run is judged: what each takes, and whether more is better.

scikit-learn's scorers know both for its own functions. Any other function says what it takes by the names of its
parameters.
"""

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxrobust.experiments.data.examples import Dataset
from jaxrobust.experiments.failures import Impossible, refusals
from jaxrobust.experiments.settings import catalogue
from jaxrobust.experiments.settings.catalogue import accepts, look_up
from jaxrobust.experiments.settings.imports import cached
from jaxrobust.experiments.settings.parameters import signature
from jaxrobust.experiments.settings.syntax import parse_stage
from jaxrobust.experiments.store.score import Score
from jaxrobust.experiments.tasks import TASKS, Regression, Task

_RANKINGS = ("roc_auc_score", "average_precision_score")
_HIGHER_IS_BETTER = {task.metric: task.higher_is_better for task in TASKS.values()} | {"loss": False}
_MOST_LOGITS = 2**24
_SURE = 10  # The logit of a made-up answer, beside 0 for the other classes.


@dataclass(frozen=True, eq=False)
class Metric:
    """A function of a whole set of examples.

    Attributes:
        name: The name of its columns.
        function: The function, with the arguments from the run's text bound.
        inputs: What each of its other parameters receives, as `catalogue.OF_A_METRIC` calls it.
        higher_is_better: None if neither the run's text nor scikit-learn says.
    """

    name: str
    function: functools.partial[Any]
    inputs: dict[str, str]
    higher_is_better: bool | None

    @property
    def wants_outputs(self) -> bool:
        return not {"targets", "predictions"}.issuperset(self.inputs.values())

    def check(self, dataset: Dataset) -> None:
        """Refuse a metric for two classes on data with more, and a positive class that is given by its label."""
        typed, names = self.function.keywords, dataset.encoding.names or ()
        average = signature(self.function).parameters.get("average")
        if (
            _is_scikit_learns(self.function.func)
            and average
            and average.default == "binary"
            and dataset.classes > 2
        ):
            raise ValueError(
                f"{self.name} is for two classes, and these data have {dataset.classes}; add :average=macro, "
                ":average=micro or :average=weighted to --metric"
            )
        if (label := typed.get("pos_label")) not in (None, 0, 1) and label in names:
            raise ValueError(
                f"a metric sees class numbers; for {label!r}, write pos_label={names.index(label)}"
            )

    def __call__(self, targets: np.ndarray, predictions: np.ndarray, outputs: np.ndarray | None) -> float:
        arrays = {"targets": targets, "predictions": predictions, "outputs": outputs}
        options: dict[str, Any] = {}
        if outputs is not None and not set(self.inputs.values()) <= arrays.keys():
            scores, options = self._scores(targets, outputs.astype(float))
            arrays |= scores
        given = {parameter: arrays[what] for parameter, what in self.inputs.items()}
        value = self.function(**given | options | self.function.keywords)
        if np.ndim(value):
            raise ValueError(f"the metric {self.name} gives {np.shape(value)} values; return one number")
        return float(value)

    def _scores(self, targets: np.ndarray, logits: np.ndarray) -> tuple[dict[str, Any], dict[str, Any]]:
        """Probabilities and margins in scikit-learn's form, and the arguments that say whose they are."""
        from scipy.special import softmax  # slow to import

        classes, present, typed = logits.shape[1], np.unique(targets), self.function.keywords
        probabilities, margins = softmax(logits, axis=1), logits
        is_theirs = _is_scikit_learns(self.function.func)
        # The examples may lack a class, and then do not show which column is whose.
        options = {"labels": np.arange(classes)} if is_theirs and accepts(self.function, "labels") else {}
        is_ranking = is_theirs and self.name in _RANKINGS
        if is_ranking and len(present) < 2:
            raise ValueError(
                f"{self.name} needs two classes, and the validation or test examples have one; raise "
                "--validation-fraction or --test-fraction, or use another metric"
            )
        if classes == 2:
            positive = int(typed.get("pos_label", 1))
            margins = logits[:, positive] - logits[:, 1 - positive]
            # A confident model's probabilities round to 1, and would tie where its margins do not.
            probabilities = margins if is_ranking else probabilities[:, positive]
        elif is_ranking and typed.get("multi_class") != "ovo":
            # Each class against the rest. One without examples has no curve to add to the average.
            return {"targets": targets[:, None] == present, "probabilities": probabilities[:, present]}, {}
        return {"probabilities": probabilities, "margins": margins}, options


@cached
def build_metric(text: str, task: Task) -> Metric:
    choice = look_up(catalogue.METRIC, parse_stage(text))
    arguments, name = dict(choice.arguments), choice.name.rpartition(".")[2]
    if name == "loss":
        raise ValueError("a metric named loss would replace the columns val_loss and test_loss; rename it")
    better = arguments.pop("better")
    inputs = {key: what for key, what in catalogue.OF_A_METRIC.items() if accepts(choice.factory, key)}
    higher_is_better = None
    if scorer := _scorer(choice.factory):
        higher_is_better = scorer._sign > 0
        targets, answers, *_ = signature(choice.factory).parameters
        takes_classes = scorer._response_method == "predict"
        inputs = {targets: "targets", answers: "predictions" if takes_classes else "probabilities"}
    if isinstance(task, Regression) and {"probabilities", "margins"} & set(inputs.values()):
        raise ValueError(
            f"{name} judges the scores of classes, and a regression has none; use another metric"
        )
    typed = {key: value for key, value in arguments.items() if value != choice.parameters[key].default}
    function = functools.partial(choice.factory, **typed)
    return Metric(name, function, inputs, better == "higher" if better else higher_is_better)


def _is_scikit_learns(function: Callable[..., Any]) -> bool:
    return str(getattr(function, "__module__", "")).startswith("sklearn.")


def _scorer(function: Callable[..., Any]) -> Any:
    """A scorer of scikit-learn's that wraps the function, if there is one."""
    if not _is_scikit_learns(function):
        return None
    from sklearn.metrics import get_scorer, get_scorer_names  # slow to import

    return next((one for one in map(get_scorer, get_scorer_names()) if one._score_func is function), None)


@functools.lru_cache(maxsize=8)  # Every run of a sweep asks.
def score_of(task: Task, metric: Metric | None, dataset: Dataset) -> Score:
    """The run's score. Unless its direction is declared or known, the metric shows it on made-up answers."""
    name = metric.name if metric else task.metric
    is_higher = metric.higher_is_better if metric else _declared(task)
    with refusals():
        if metric:
            metric.check(dataset)
        if is_higher is None:
            is_higher = _shown(task, metric, dataset)
    if is_higher is None:
        remedy = (
            "add :better=higher or :better=lower to --metric"
            if metric
            else "set higher_is_better in the task"
        )
        raise Impossible(
            f"cannot tell whether a higher {name} is better, since right answers get neither its highest value nor "
            f"its lowest; {remedy}"
        )
    return Score(name, is_higher)


def value_of(name: str, metrics: dict[str, float]) -> float:
    if name not in metrics:
        raise ValueError(
            f"the task's metric is {name!r}, but its metrics() gives {', '.join(metrics)}; add it there"
        )
    return float(metrics[name])


def _declared(task: Task) -> bool | None:
    """A task's direction, unless it was inherited from a class that has another metric."""
    for owner in (task, *type(task).__mro__):
        if "higher_is_better" in vars(owner):
            return task.higher_is_better
        if "metric" in vars(owner):
            break
    return _HIGHER_IS_BETTER.get(task.metric)


def _shown(task: Task, metric: Metric | None, dataset: Dataset) -> bool | None:
    """The direction in which the true test targets beat answers that are all wrong, and lose to no other answers."""
    y = dataset.test.y
    y = y[: max(2, _MOST_LOGITS // (y[0].size * dataset.classes))]
    if dataset.task == "regression":
        wrong = np.take_along_axis(np.sort(y, 0)[::-1], y.argsort(0).argsort(0), 0)
    else:
        wrong = (y + 1) % dataset.classes
    others = np.random.default_rng(0).permutation(y), np.full_like(y, y.min()), np.full_like(y, y.max())

    def tried(answers: np.ndarray) -> float:
        try:
            return _value(task, metric, dataset, y, answers)
        except (ArithmeticError, ValueError):  # A metric need not be defined for such odd answers.
            return math.nan

    with warnings.catch_warnings(action="ignore"):  # Such as those about a class that is never predicted.
        right, opposite, *rest = _value(task, metric, dataset, y, y), *map(tried, (wrong, *others))
    if math.isnan(right - opposite) or math.isclose(right, opposite, rel_tol=1e-4, abs_tol=1e-9):
        return None
    is_higher = right > opposite
    return None if any(value > right if is_higher else value < right for value in rest) else is_higher


def _value(task: Task, metric: Metric | None, dataset: Dataset, y: np.ndarray, answers: np.ndarray) -> float:
    """The score of a model that gives these answers."""
    if dataset.task == "regression":
        outputs: Any = answers
        targets, predictions = dataset.encoding.labels(y), dataset.encoding.labels(answers)
    else:
        outputs = np.float32(_SURE) * (answers[..., None] == np.arange(dataset.classes))
        targets, predictions = y, np.maximum(answers, 0)
    if metric is None:
        measured = {
            name: np.asarray(values) for name, values in task.measure(*jax.device_put((outputs, y))).items()
        }
        return value_of(task.metric, task.metrics(targets, predictions, measured))
    counted = y >= 0 if dataset.task == "next-token" else slice(None)
    outputs = predictions if dataset.task == "regression" else outputs
    return metric(targets[counted], predictions[counted], outputs[counted])
