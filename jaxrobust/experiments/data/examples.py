"""What every format is loaded into."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxrobust.experiments.data.encoding import Encoding

CLASSIFICATION, REGRESSION, NEXT_TOKEN = TASKS = ("classification", "regression", "next-token")
IGNORED = -1  # The target of a position that does not count, such as padding.


class Examples(NamedTuple):
    """Normalised float32 inputs (images are NHWC) or int32 token ids, and their targets.

    Targets are int32 classes, standardised float32 values, or the int32 ids of the next tokens, where -1
    marks a position that does not count.
    """

    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True, eq=False)
class Dataset:
    """Three disjoint sets of examples.

    `classes` is the number of a model's outputs: classes, regression targets or tokens.
    `client_ids` numbers the owner of each training example from 0, where the data has owners.
    `brightest` is the normalised value of a white pixel, which backdoor triggers are drawn in, and `darkest`
    that of a black one, which augmentation pads with.
    `corrections` says, a sentence each, where the arrays were not taken as they are stored.
    `encoding` prepares further examples as these were, and turns predictions back into labels.
    `token_count` is the size of the inputs' vocabulary, where they are token ids.
    """

    train: Examples
    validation: Examples
    test: Examples
    classes: int
    client_ids: np.ndarray | None = None
    brightest: float = 1.0
    corrections: tuple[str, ...] = ()
    task: str = CLASSIFICATION
    encoding: Encoding = field(default=Encoding())
    token_count: int | None = None
    darkest: float | np.ndarray = 0.0


def none_of(examples: Examples) -> Examples:
    return Examples(examples.x[:0], examples.y[:0])
