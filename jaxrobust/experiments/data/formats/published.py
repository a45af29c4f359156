"""Finds the files of each data set and reads them as they are stored, without normalising."""

import hashlib
import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np

from jaxrobust.experiments.data import arrays, downloads
from jaxrobust.experiments.data.arrays import Stored
from jaxrobust.experiments.data.downloads import CIFAR_ARCHIVE, IDX_FILES, REMOTES, how_to_supply
from jaxrobust.experiments.data.examples import CLASSIFICATION, Dataset
from jaxrobust.experiments.data.formats import readers
from jaxrobust.experiments.data.options import Options
from jaxrobust.experiments.data.scaling import Scale
from jaxrobust.experiments.errors import UserError

_TORCHVISION_FOLDERS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
_CIFAR_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")


SCALES = {
    "digits": Scale(0.3053 * 16, 0.3760 * 16, 16),
    "mnist": Scale(0.1307 * 255, 0.3081 * 255, 255),
    "fashion-mnist": Scale(0.2860 * 255, 0.3530 * 255, 255),
    "cifar10": Scale(0.4734 * 255, 0.2516 * 255, 255),
}


def load(name: str, options: Options) -> Dataset:
    options.allow(name, [CLASSIFICATION])
    folder = None if options.data_dir is None else Path(options.data_dir).expanduser()
    if folder is not None and not folder.is_dir():
        remedy = "Leave it out for digits." if name == "digits" else how_to_supply(name)
        raise UserError(f"--data-dir {folder} is not a folder. {remedy}")
    stored = digits() if name == "digits" else LOADERS[name](name, folder or downloads.download(name))
    return arrays.interpreted(name, stored, scale=SCALES[name])


def digits() -> Stored:
    """scikit-learn's 8x8 digits, a fixed fifth of them for testing."""
    from sklearn.datasets import load_digits  # slow to import, and only this data set needs it

    bunch = load_digits()
    order = np.random.RandomState(0).permutation(len(bunch.target))
    test, train = np.split(order, [len(order) // 5])
    return Stored(bunch.images[train], bunch.target[train], bunch.images[test], bunch.target[test])


def idx_folder(dataset: str, folder: Path) -> Stored:
    """MNIST or Fashion-MNIST, or any four idx files under their names."""
    places = [folder / _TORCHVISION_FOLDERS[dataset] / "raw", folder / dataset, folder, folder / "raw"]
    found = max((_idx_files_in(place) for place in places), key=len)
    if missing := [name for name in IDX_FILES if name not in found]:
        raise UserError(f"{folder} lacks {', '.join(missing)} (gzipped or not). {how_to_supply(dataset)}")
    x_train, y_train, x_test, y_test = (
        readers.read_idx(found[name], ndim=3 if "images" in name else 1) for name in IDX_FILES
    )
    _refuse_namesake(dataset, folder, y_test)
    return Stored(x_train, y_train, x_test, y_test)


def _idx_files_in(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for name in IDX_FILES:
        # Some archivers unpack "train-images-idx3-ubyte.gz" to "train-images.idx3-ubyte".
        for spelling in (name, f"{name}.gz", name.replace("-idx", ".idx")):
            if (folder / spelling).is_file():
                found.setdefault(name, folder / spelling)
    return found


def _refuse_namesake(dataset: str, folder: Path, test_labels: np.ndarray) -> None:
    """The two data sets share their file names, so a wrong folder would mislabel a whole experiment."""
    stored = struct.pack(">II", 0x801, len(test_labels)) + test_labels.tobytes()
    checksum = f"md5:{hashlib.md5(stored, usedforsecurity=False).hexdigest()}"
    for other in _TORCHVISION_FOLDERS.keys() - {dataset}:
        if checksum == REMOTES[other][-1].checksum:
            raise UserError(f"{folder} holds {other}, not {dataset}; change --dataset or --data-dir")


def cifar_folder(name: str, folder: Path) -> Stored:
    """CIFAR-10's Python version, unpacked or as its archive."""
    places = [folder / "cifar-10-batches-py", folder]
    sources = [place for place in places if (place / _CIFAR_BATCHES[0]).is_file()]
    sources += [path for path in [folder / CIFAR_ARCHIVE] if path.is_file()]
    if not sources:
        raise UserError(
            f"{folder} holds neither {CIFAR_ARCHIVE} nor cifar-10-batches-py. {how_to_supply('cifar10')}"
        )
    *train, test = readers.read_cifar(sources[0], _CIFAR_BATCHES)
    images, labels = zip(*train, strict=True)
    return Stored(np.concatenate(images), np.concatenate(labels), *test, y_kind=np.array("classes"))


LOADERS: dict[str, Callable[[str, Path], Stored]] = {
    "digits": lambda name, folder: digits(),
    "mnist": idx_folder,
    "fashion-mnist": idx_folder,
    "cifar10": cifar_folder,
}
