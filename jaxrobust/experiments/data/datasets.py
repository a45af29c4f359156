"""Data sets, checked, normalised and divided into training, validation and test examples."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxrobust.experiments.data import downloads, inputs, labels, sources
from jaxrobust.experiments.data.scaling import Scale, standardise
from jaxrobust.experiments.errors import UserError, suggest

_log = logging.getLogger(__name__)

_SCALES = {
    "digits": Scale(0.3053 * 16, 0.3760 * 16, 16),
    "mnist": Scale(0.1307 * 255, 0.3081 * 255, 255),
    "fashion-mnist": Scale(0.2860 * 255, 0.3530 * 255, 255),
    "cifar10": Scale(0.4734 * 255, 0.2516 * 255, 255),
}
DATASETS = tuple(_SCALES)


class Examples(NamedTuple):
    """Normalised float32 inputs (images are NHWC) or int32 token ids, and int32 labels."""

    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True, eq=False)
class Dataset:
    """Three disjoint sets of examples.

    `client_ids` numbers the owner of each training example from 0, where the data has owners.
    `brightest` is the normalised value of a white pixel, which backdoor triggers are drawn in.
    `corrections` says, a sentence each, where the arrays were not taken as they are stored.
    """

    train: Examples
    validation: Examples
    test: Examples
    classes: int
    client_ids: np.ndarray | None = None
    brightest: float = 1.0
    corrections: tuple[str, ...] = ()


def load_dataset(
    name: str | Path, *, data_dir: str | Path | None = None, validation_fraction: float = 0.1
) -> Dataset:
    """Load one of `DATASETS`, from `data_dir` or else the download cache, or an .npz file by its path.

    The validation examples are a part of the stored training examples that no seed changes.

    >>> digits = load_dataset("digits")
    >>> digits.train.x.shape, len(digits.validation.y), len(digits.test.y), digits.classes
    ((1294, 8, 8, 1), 144, 359, 10)
    """
    name = str(name)
    if not 0 <= validation_fraction < 1:
        raise UserError(f"validation_fraction must be at least 0 and below 1, got {validation_fraction}")
    stored = _read(name, None if data_dir is None else Path(data_dir).expanduser())
    whole = _interpreted(name, stored)
    for correction in whole.corrections:
        _log.warning("%s: %s.", name, correction)
    x, y = whole.train
    owners = None if stored.client_ids is None else _numbered(name, stored.client_ids, len(y))
    held_out = _held_out(len(y), validation_fraction, owners)
    return replace(
        whole,
        train=Examples(x[~held_out], y[~held_out]),
        validation=Examples(x[held_out], y[held_out]),
        client_ids=None if owners is None else owners[~held_out],
    )


def _read(name: str, folder: Path | None) -> sources.Stored:
    if name.lower().endswith(".npz"):
        path = Path(name).expanduser()
        return sources.npz_file(folder / path if folder and not path.exists() else path)
    if name not in DATASETS:
        raise UserError(f"{name!r} is neither a known data set nor an .npz file; {suggest(name, DATASETS)}")
    if folder is not None and not folder.is_dir():
        remedy = "Leave it out for digits." if name == "digits" else downloads.how_to_supply(name)
        raise UserError(f"--data-dir {folder} is not a folder. {remedy}")
    if name == "digits":
        return sources.digits()
    folder = folder or downloads.download(name)
    return sources.cifar_folder(folder) if name == "cifar10" else sources.idx_folder(name, folder)


def _interpreted(name: str, stored: sources.Stored) -> Dataset:
    """The data set with no example held out yet."""
    x_kind, y_kind = _word(name, "x_kind", stored.x_kind), _word(name, "y_kind", stored.y_kind)
    if y_kind not in (None, "classes"):
        raise UserError(f"{name}: y_kind is {y_kind!r}, but the only task is to classify; use 'classes'")
    y_train = _checked(name, "train", stored.x_train, stored.y_train)
    y_test = _checked(name, "test", stored.x_test, stored.y_test)
    kind = inputs.kind_of(name, stored.x_train, y_train, x_kind)
    x_train, x_test = _arranged(name, stored, kind)
    corrections = []
    if x_kind is None and kind == "channels_first":
        corrections.append(
            f"images of {stored.x_train.shape[1:]} are read as (channels, height, width); if they are not, "
            "save the file with x_kind='channels_last'"
        )
    if x_kind is None and kind == "tokens":
        corrections.append(
            "the inputs are read as token ids and stay integers, so --model must be your own, with an "
            "embedding; if they are no ids, save the file with x_kind='features'"
        )

    if kind == "tokens":
        x_train, x_test = inputs.token_ids(name, "train", x_train), inputs.token_ids(name, "test", x_test)
        brightest = float(x_train.max())
    else:
        x_train, x_test, brightest = standardise(name, x_train, x_test, _SCALES.get(name))

    is_next_token = kind == "tokens" and inputs.shares_vocabulary(x_train, y_train)
    if (
        y_kind or is_next_token or name == "cifar10"
    ):  # Other data sets borrow the idx format, but not CIFAR's.
        labels.check_as_stored(name, y_train, y_test)
    else:
        labels.check_task(name, x_train, y_train)
        labels.check_agreement(name, y_train, y_test)
        y_train, y_test, renumbering = labels.from_zero(name, y_train, y_test)
        corrections += [renumbering] if renumbering else []
    numbered = (y_train, y_test, x_train, x_test) if is_next_token else (y_train, y_test)
    return Dataset(
        train=Examples(x_train, y_train),
        validation=Examples(x_train[:0], y_train[:0]),
        test=Examples(x_test, y_test),
        classes=max(int(array.max()) for array in numbered) + 1,
        brightest=brightest,
        corrections=tuple(corrections),
    )


def _word(name: str, key: str, value: np.ndarray | None) -> str | None:
    if value is not None and (value.dtype.kind != "U" or value.size != 1):
        raise UserError(f"{name}: {key} is {value.dtype} {value.shape}; pass one string to numpy.savez")
    return None if value is None else str(value.item())


def _checked(name: str, part: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The labels as a vector, if the inputs have a form that is known."""
    if x.dtype.kind not in "buif" or not 2 <= x.ndim <= 4 or x.size == 0:
        raise UserError(
            f"{name}: x_{part} is {x.dtype} {x.shape}; it must hold numbers, at least one example, as "
            "(examples, features), (examples, height, width) or (examples, height, width, channels)"
        )
    return labels.checked(name, part, x, y)


def _arranged(name: str, stored: sources.Stored, kind: str) -> tuple[np.ndarray, np.ndarray]:
    train, test = inputs.arranged(stored.x_train, kind), inputs.arranged(stored.x_test, kind)
    if train.shape[1:] != test.shape[1:]:
        raise UserError(
            f"{name}: a training example has the shape {stored.x_train.shape[1:]} and a test example "
            f"{stored.x_test.shape[1:]}; store both alike"
        )
    if np.array_equal(train[: len(test)], test) or np.array_equal(train[-len(test) :], test):
        _log.warning(
            "Warning: %s: x_test repeats examples of x_train, which flatters the test accuracy.", name
        )
    return train, test


def _numbered(name: str, client_ids: np.ndarray, examples: int) -> np.ndarray:
    if client_ids.shape not in {(examples,), (examples, 1)}:
        raise UserError(
            f"{name}: client_ids has the shape {client_ids.shape}; give one id for each of the "
            f"{examples} training examples"
        )
    return np.unique(client_ids.ravel(), return_inverse=True)[1].astype(np.int32)


def _held_out(examples: int, fraction: float, owners: np.ndarray | None) -> np.ndarray:
    """The mask of the validation examples. Every client keeps an example to train on."""
    # RandomState's stream is frozen, so the same examples are held out under every NumPy.
    order = np.random.RandomState(0).permutation(examples)
    kept = [0] if owners is None else np.unique(owners[order], return_index=True)[1]
    count = max(1, round(fraction * examples)) if fraction else 0
    mask = np.zeros(examples, bool)
    mask[np.delete(order, kept)[:count]] = True
    return mask
