"""Small data files in the published formats, written without the readers under test."""

import gzip
import pickle
import struct

import numpy as np

IDX_NAMES = [f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]


def idx_bytes(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes()


def small_images(train=40, test=10):
    """x_train, y_train, x_test and y_test."""
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (train + test, 6, 5), dtype=np.uint8)
    return images[:train], np.arange(train) % 10, images[train:], np.arange(test) % 10


def write_npz(folder, **changes):
    arrays = dict(zip(["x_train", "y_train", "x_test", "y_test"], small_images(), strict=True)) | changes
    np.savez(folder / "mine.npz", **{key: value for key, value in arrays.items() if value is not None})
    return folder / "mine.npz"


def write_idx_folder(folder, arrays, *, gzipped=False):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in zip(IDX_NAMES, arrays, strict=True):
        if gzipped:
            (folder / f"{name}.gz").write_bytes(gzip.compress(idx_bytes(array)))
        else:
            (folder / name).write_bytes(idx_bytes(array))


def write_cifar_folder(folder, *, protocol=2):
    """Six batches of four images. Returns the images of the test batch, NHWC."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        images = rng.integers(0, 256, (4, 32, 32, 3), dtype=np.uint8)
        planes = np.concatenate([images[..., colour].reshape(4, -1) for colour in range(3)], axis=1)
        (folder / name).write_bytes(pickle.dumps({b"data": planes, b"labels": [0, 3, 9, 1]}, protocol))
    return images


class TouchesWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def assert_same_data(one, other):
    for part in ("train", "validation", "test"):
        for mine, theirs in zip(getattr(one, part), getattr(other, part), strict=True):
            np.testing.assert_array_equal(mine, theirs, strict=True)
    assert (one.classes, one.task) == (other.classes, other.task)


def reloaded(dataset):
    """The encoding as a saved model has it."""
    return type(dataset.encoding).from_json(dataset.encoding.to_json())
