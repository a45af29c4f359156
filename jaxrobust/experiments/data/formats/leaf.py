"""LEAF's JSON files (Caldas and others 2018), in which each user is a client."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrobust.experiments.data import files, holdout, spellings, targets
from jaxrobust.experiments.data.encoding import PADDING, UNKNOWN, Text, tokenised, vocabulary_of
from jaxrobust.experiments.data.examples import (
    CLASSIFICATION,
    NEXT_TOKEN,
    REGRESSION,
    Dataset,
    Inputs,
    Options,
    Targets,
    joined,
)
from jaxrobust.experiments.data.formats import arrays
from jaxrobust.experiments.data.scaling import Scale, pixel_scale
from jaxrobust.experiments.errors import UserError

ALPHABET = "\n !\"&'(),-.0123456789:;>?ABCDEFGHIJKLMNOPQRSTUVWXYZ[]abcdefghijklmnopqrstuvwxyz}"
_SIDE = 28
_IMAGES, _ROWS, _CHARACTERS, _SENTENCES = "images", "rows of numbers", "windows of characters", "sentences"
_TASKS = {_CHARACTERS: (NEXT_TOKEN,)}
_FORM = "it needs 'users', and under 'user_data' the lists 'x' and 'y' of each of them"


class _Share(NamedTuple):
    """One user's examples. Characters are stored as their code points."""

    kind: str
    x: np.ndarray
    y: np.ndarray


class _Part(NamedTuple):
    kind: str
    x: np.ndarray
    y: np.ndarray
    owners: np.ndarray
    numbers: dict[str, int]  # Each user's number among the owners.


def json_files(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in files.entries(folder) if entry.name.lower().endswith(".json")]


def load(path: Path, options: Options) -> Dataset:
    """Load a folder with train/ and test/, or one folder or file from which a test part is held out."""
    training, testing, notes = files.parts(path, options, json_files)
    train = _read(training)
    has_folder = testing is not None and options.test_data is None
    allowed = [] if has_folder else ["test_data", "test_fraction"]
    allowed += ["tokens", "sequence_length", "vocabulary_size"] if train.kind == _SENTENCES else []
    what = f"LEAF's {train.kind}" + " with a test folder" * has_folder
    options.allow(what, _TASKS.get(train.kind, (CLASSIFICATION, REGRESSION)), *allowed)
    name = str(path)
    train, test = (
        (train, _read(testing, train.numbers)) if testing else _divided(name, train, options.test_fraction)
    )
    if _form(train) != _form(test):
        raise UserError(f"{name} trains on {_form(train)} but tests on {_form(test)}; store both alike")
    whole = (
        _characters(train, test, options)
        if train.kind == _CHARACTERS
        else _labelled(name, train, test, options)
    )
    return replace(whole, corrections=notes + whole.corrections)


def _labelled(name: str, train: _Part, test: _Part, options: Options) -> Dataset:
    if train.kind == _SENTENCES:
        x = _sentences(train.x, test.x, options)
    else:
        scaled = _images if train.kind == _IMAGES else arrays.scaled
        x = scaled(name, train.x, test.x, by_test=options.is_private)
    return joined(x, _targets(name, x.train, train, test, options), train.owners, test.owners)


def _read(part: files.Part, numbers: dict[str, int] | None = None) -> _Part:
    users: list[str] = []
    answers: list[np.ndarray] = []
    first, x = None, np.empty(0)
    for source in part.sources:
        for user, share in _read_file(source).items():
            if first is None:
                first, x = share, share.x[:0].copy()
            if _form(share) != _form(first):
                raise UserError(
                    f"{source}: the user {user} has {_form(share)}, but {users[0]} has {_form(first)}; "
                    "keep one data set in a folder"
                )
            # It grows in place, since joining the users at the end would double the peak.
            x.resize((len(x) + len(share.x), *x.shape[1:]), refcheck=False)
            x[-len(share.x) :] = share.x
            users.append(user)
            answers.append(share.y)
    if first is None:
        raise UserError(f"{part.path} holds no example in LEAF's .json files; check the path")
    numbers = numbers or dict(zip(users, spellings.numbered(np.array(users)).tolist(), strict=True))
    owners = np.repeat(np.array([numbers.get(user, -1) for user in users], np.int32), list(map(len, answers)))
    return _Part(first.kind, x, np.concatenate(answers), owners, numbers)


def _read_file(path: Path) -> dict[str, _Share]:
    with files.open_text(path) as file:
        try:
            stored = json.load(file, object_hook=_as_share)
        except json.JSONDecodeError as error:
            raise UserError(f"{path} is not valid JSON ({error}); replace it with an intact copy") from None
    try:
        shares = {str(user): stored["user_data"][str(user)] for user in stored["users"]}
    except (KeyError, TypeError) as error:
        lack = f" and lacks {error}" if isinstance(error, KeyError) else ""
        raise UserError(f"{path} is not in LEAF's format{lack}; {_FORM}") from None
    for user, share in shares.items():
        if share is not None and not isinstance(share, _Share):
            raise UserError(f"{path}: the user {user} {share if isinstance(share, str) else 'lacks x or y'}")
    return {user: share for user, share in shares.items() if share is not None}


def _as_share(entry: dict[str, Any]) -> Any:
    """Pack each user's examples while the file is parsed, because Python's numbers take eight times the memory.

    This hook does not know the user's name. It therefore returns an error as a sentence for the caller to complete,
    and None for a user without examples.
    """
    x, y = entry.get("x"), entry.get("y")
    if not isinstance(x, list) or not isinstance(y, list):
        return entry
    if len(x) != len(y):
        return f"has {len(x)} entries in x and {len(y)} in y; give one target for each example"
    try:
        return _packed(x, y) if x else None
    except (ValueError, TypeError, LookupError, OverflowError):
        return (
            "has examples that cannot be read; x must hold equally long rows of numbers, equally long strings "
            "with the next character as y, or sentences, and y one number or word for each"
        )


def _packed(x: list[Any], y: list[Any]) -> _Share:
    words = all(isinstance(label, str) for label in y)
    answers = np.array(y, str if words else np.float64).reshape(len(y))
    if not words and not np.isfinite(answers).all():
        raise ValueError
    if isinstance(x[0], str) and words and set(map(len, y)) == {1} and len(set(map(len, x))) == 1:
        return _Share(
            _CHARACTERS, np.array(x, str).view(np.int32).reshape(len(x), -1), answers.view(np.int32)
        )
    if isinstance(x[0], str) or isinstance(x[0][-1], str):
        texts = [row if isinstance(row, str) else _sentence(row, len(x[0])) for row in x]
        if not all(isinstance(text, str) for text in texts) or texts[0].endswith((".jpg", ".png")):
            raise ValueError
        return _Share(_SENTENCES, np.array(texts, object), answers)
    rows = np.array(x, np.float64)
    if rows.shape[1:] in {(_SIDE**2,), (_SIDE, _SIDE)}:
        return _Share(_IMAGES, rows.astype(np.float32).reshape(-1, _SIDE, _SIDE, 1), answers)
    if rows.ndim != 2:
        raise ValueError
    return _Share(_ROWS, rows, answers)


def _sentence(fields: list[Any], count: int) -> Any:
    """The last of a row's fields. Sent140's are the id, date, query, user and tweet, and the file that it came from."""
    if len(fields) != count:  # A list of words, which must not pass for its last one.
        raise ValueError
    return fields[4] if count == 6 and fields[5] in ("training", "test") else fields[-1]


def _form(part: _Share | _Part) -> str:
    shape = f" of {part.x.shape[1]}" if part.kind in (_ROWS, _CHARACTERS) else ""
    return part.kind + shape + " labelled with words" * (part.y.dtype.kind == "U")


def _divided(name: str, whole: _Part, fraction: float) -> tuple[_Part, _Part]:
    kind, x, y, owners, numbers = whole
    gap = holdout.overlap(x) if kind == _CHARACTERS else 0
    train, test = holdout.train_and_test(name, len(y), fraction, owners, gap)
    tested = _Part(kind, x[test], y[test], owners[test], numbers)
    return _Part(kind, holdout.compacted(x, train), y[train], owners[train], numbers), tested


def _images(name: str, train: np.ndarray, test: np.ndarray, *, by_test: bool) -> Inputs:
    """Scale the images, inverting a white background, on which a white trigger would vanish and padding show."""
    scale = pixel_scale(test if by_test else train)
    if not scale.mean > (scale.white + scale.black) / 2:
        return arrays.scaled(name, train, test, scale, by_test=by_test, in_place=True)
    inverted = Scale(scale.mean, -scale.std, white=scale.black, black=scale.white)
    correction = "the images are inverted, so that the ink is bright on a dark ground, as in MNIST"
    return arrays.scaled(name, train, test, inverted, by_test=by_test, in_place=True)._replace(
        corrections=(correction,)
    )


def _characters(train: _Part, test: _Part, options: Options) -> Dataset:
    """Encode with LEAF's 80 symbols, the last of which covers all others. Another script gets its own vocabulary."""
    points, counts = np.unique((test if options.is_private else train).y, return_counts=True)
    met = Counter(dict(zip(map(chr, points.tolist()), counts.tolist(), strict=True)))
    length = train.x.shape[1]
    corrections: tuple[str, ...] = ()
    if text := options.given_text("characters"):
        text = replace(text, length=length, pads_first=True)
    elif sum(met[character] for character in ALPHABET) >= 0.95 * met.total():
        text = Text("characters", tuple(ALPHABET), length, len(ALPHABET) - 1, ALPHABET.index(" "), True)
    else:
        text = Text(
            "characters",
            vocabulary_of(met, len(met) + 1, (UNKNOWN,)),
            length,
            pads_first=True,
        )
        corrections = (
            f"the text is not in LEAF's 80 symbols, so it has a vocabulary of its own, of {text.count}",
        )
    unknown = text.unknown_among(map(chr, np.union1d(train.y, test.y).tolist()))
    numbers = text.numbered(map(chr, range(max(int(part.max()) for part in (*train[1:3], *test[1:3])) + 1)))
    for x in (train.x, test.x):
        for block in np.array_split(x, 1 + len(x) // 10_000):
            block[:] = numbers[block]
    inputs = Inputs(train.x, test.x, text, float(text.count - 1), corrections=corrections)
    whole = joined(
        inputs, targets.next_tokens(numbers[train.y], numbers[test.y], text), train.owners, test.owners
    )
    return replace(whole, unknown_tokens=unknown)


def _sentences(train: np.ndarray, test: np.ndarray, options: Options) -> Inputs:
    if text := options.given_text("words"):
        text = replace(text, length=options.sequence_length, pads_first=True)
    else:
        counted = test if options.is_private else train
        counts = Counter(word for sentence in counted for word in tokenised(sentence, "words"))
        vocabulary = vocabulary_of(counts, options.vocabulary_size, (PADDING, UNKNOWN))
        text = Text("words", vocabulary, options.sequence_length, unknown=1, pads_first=True, composes=True)
    return Inputs(text(train), text(test), text, float(text.count - 1))


def _targets(name: str, x: np.ndarray, train: _Part, test: _Part, options: Options) -> Targets:
    """FEMNIST's labels keep their numbers, even in a sample that lacks some of them."""
    y = np.concatenate([train.y, test.y])
    is_numbered = y.dtype.kind == "f" and np.all((y >= 0) & (y < targets.MAX_CLASSES) & (y == np.floor(y)))
    if train.kind == _IMAGES and is_numbered and options.task != REGRESSION:
        targets.check_labels(name, train.y, test.y)
        return Targets(train.y.astype(np.int32), test.y.astype(np.int32), int(y.max()) + 1)
    return targets.of_column(name, x.reshape(len(x), -1), train.y, test.y, options)
