import contextlib
import gzip
import hashlib
import io
import pickle
import shutil
import struct
import zipfile

import numpy as np
import pytest

from jaxrobust.experiments.data import downloads
from jaxrobust.experiments.data.datasets import built_in_checksum
from jaxrobust.experiments.datasets import load_dataset
from jaxrobust.experiments.errors import UserError
from tests.experiments.data_files import (
    IDX_NAMES,
    TouchesWhenUnpickled,
    idx_bytes,
    small_images,
    write_cifar_folder,
    write_idx_folder,
    write_npz,
)


def test_digits_are_those_of_scikit_learn():
    from sklearn.datasets import load_digits

    theirs, ours = load_digits(), load_dataset("digits", validation_fraction=0)
    order = np.random.RandomState(0).permutation(1797)[: 1797 // 5]
    np.testing.assert_array_equal(ours.test.y, theirs.target[order])
    np.testing.assert_allclose(ours.test.x[..., 0], (theirs.images[order] / 16 - 0.3053) / 0.3760, atol=1e-5)


def test_digits_are_standardised_and_in_disjoint_parts():
    digits = load_dataset("digits")
    images = np.concatenate([digits.train.x, digits.validation.x, digits.test.x])
    assert len(np.unique(images, axis=0)) == len(images) == 1797
    assert (images.dtype, digits.train.y.dtype) == (np.float32, np.int32)
    np.testing.assert_allclose(
        [images.mean(), images.std(), images.max()], [0, 1, digits.brightest], atol=1e-3
    )


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("layout", ["", "MNIST/raw", "raw", "mnist"])
def test_idx_layouts_load_with_the_published_normalisation(tmp_path, layout, gzipped):
    x_train, y_train, x_test, _ = arrays = small_images()
    write_idx_folder(tmp_path / layout, arrays, gzipped=gzipped)
    data = load_dataset("mnist", data_dir=tmp_path, validation_fraction=0)
    np.testing.assert_allclose(data.train.x[..., 0], (x_train / 255 - 0.1307) / 0.3081, atol=1e-5)
    np.testing.assert_allclose(data.test.x[..., 0], (x_test / 255 - 0.1307) / 0.3081, atol=1e-5)
    np.testing.assert_array_equal(data.train.y, y_train)
    assert data.brightest == pytest.approx((1 - 0.1307) / 0.3081)
    assert len(data.validation.y) == 0


def test_a_torchvision_root_gives_each_data_set_its_own_files(tmp_path):
    write_idx_folder(tmp_path / "MNIST/raw", small_images(test=10))
    write_idx_folder(tmp_path / "FashionMNIST/raw", small_images(test=12))
    assert len(load_dataset("mnist", data_dir=tmp_path).test.y) == 10
    assert len(load_dataset("fashion-mnist", data_dir=tmp_path).test.y) == 12


def test_a_folder_of_mnist_does_not_pass_for_fashion_mnist(tmp_path, monkeypatch):
    write_idx_folder(tmp_path, small_images())
    checksum = "md5:" + hashlib.md5((tmp_path / IDX_NAMES[3]).read_bytes()).hexdigest()
    monkeypatch.setitem(downloads.REMOTES, "mnist", [downloads.Remote(IDX_NAMES[3], "", checksum)])
    with pytest.raises(UserError, match="holds mnist, not fashion-mnist"):
        load_dataset("fashion-mnist", data_dir=tmp_path)


def test_a_local_copy_counts_by_its_examples_unless_they_are_the_published_ones(tmp_path, monkeypatch):
    x, *rest = small_images()
    for name, images, gzipped in (("plain", x, False), ("packed", x, True), ("other", x[::-1], False)):
        write_idx_folder(tmp_path / name, [images, *rest], gzipped=gzipped)
    plain, packed, other = (
        built_in_checksum("mnist", tmp_path / name) for name in ("plain", "packed", "other")
    )
    assert None is not plain == packed != other
    md5s = [hashlib.md5((tmp_path / "plain" / name).read_bytes()).hexdigest() for name in IDX_NAMES]
    monkeypatch.setitem(downloads.REMOTES, "mnist", downloads._idx_remotes("", *md5s))
    write_idx_folder(tmp_path / "other", [x, *rest])
    assert built_in_checksum("mnist", tmp_path / "other") is None


def test_cifar_counts_alike_packed_or_not_and_its_published_batches_are_known(tmp_path, monkeypatch):
    write_cifar_folder(folder := tmp_path / "cifar-10-batches-py")
    shutil.make_archive(tmp_path / "packed/cifar-10-python", "gztar", tmp_path, folder.name)
    assert (
        built_in_checksum("cifar10", tmp_path)
        == built_in_checksum("cifar10", tmp_path / "packed")
        is not None
    )
    md5s = tuple(hashlib.md5(path.read_bytes()).hexdigest() for path in sorted(folder.iterdir()))
    monkeypatch.setitem(downloads._UNPACKED, "cifar10", md5s)
    assert built_in_checksum("cifar10", folder) is None


IMAGES = idx_bytes(small_images()[0])
ABSURD = struct.pack(">4I", 0x803, 2**32 - 1, 2**32 - 1, 28) + bytes(100)
DAMAGED_IDX = {
    "empty": (b"", "header"),
    "web page": (b"<html>Not found, sorry</html>", "header"),
    "labels": (idx_bytes(np.arange(40)), "header"),
    "truncated": (IMAGES[:-1], "truncated"),
    "longer": (IMAGES + b"x", "longer"),
    "absurd": (ABSURD, "4294967295"),
    "absurd gzip": (gzip.compress(ABSURD), "4294967295"),
    "truncated gzip": (gzip.compress(IMAGES)[:-20], "ended before"),
    "wrong crc": (gzip.compress(IMAGES)[:-8] + bytes(8), "CRC"),
}


@pytest.mark.parametrize("damage", DAMAGED_IDX)
def test_a_damaged_idx_file_is_named(tmp_path, damage):
    content, reason = DAMAGED_IDX[damage]
    write_idx_folder(tmp_path, small_images())
    (tmp_path / IDX_NAMES[0]).write_bytes(content)
    with pytest.raises(UserError, match=f"{IDX_NAMES[0]}.*{reason}"):
        load_dataset("mnist", data_dir=tmp_path)


def test_wrong_names_and_folders_say_what_to_do(tmp_path):
    with pytest.raises(UserError, match="did you mean 'cifar10'"):
        load_dataset("CIFAR-10")
    with pytest.raises(UserError, match="is not a folder"):
        load_dataset("mnist", data_dir=tmp_path / "absent")
    with pytest.raises(UserError, match=r"neither cifar-10-python\.tar\.gz"):
        load_dataset("cifar10", data_dir=tmp_path)
    with pytest.raises(UserError, match="does not exist"):
        load_dataset(tmp_path / "absent.npz")
    with pytest.raises(UserError, match="validation_fraction"):
        load_dataset("digits", validation_fraction=1)
    write_idx_folder(tmp_path, small_images())
    (tmp_path / IDX_NAMES[2]).unlink()
    with pytest.raises(UserError, match=f"lacks {IDX_NAMES[2]} .*--data-dir"):
        load_dataset("mnist", data_dir=tmp_path)


@pytest.mark.parametrize(("protocol", "packed"), [(2, False), (2, True), (4, False), (5, False)])
def test_cifar_loads_as_nhwc(tmp_path, protocol, packed):
    images = write_cifar_folder(tmp_path / "cifar-10-batches-py", protocol=protocol)
    if packed:
        shutil.make_archive(tmp_path / "cifar-10-python", "gztar", tmp_path, "cifar-10-batches-py")
        shutil.rmtree(tmp_path / "cifar-10-batches-py")
    data = load_dataset("cifar10", data_dir=tmp_path)
    np.testing.assert_allclose(data.test.x, (images / 255 - 0.4734) / 0.2516, atol=1e-5)
    assert (len(data.train.y), len(data.validation.y), data.test.y.tolist()) == (18, 2, [0, 3, 9, 1])


def test_cifar_batches_pickled_by_python_2_load(tmp_path):
    write_cifar_folder(tmp_path / "batches")
    pixels = bytes(range(256)) * 12
    (tmp_path / "batches/test_batch").write_bytes(
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x01M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89T\x00\x0c\x00\x00" + pixels + b"tbU\x06labels]K\x07au."
    )
    test = load_dataset("cifar10", data_dir=tmp_path / "batches").test
    red = (test.x[0, ..., 0].ravel() * 0.2516 + 0.4734) * 255
    np.testing.assert_allclose(red, list(pixels[:1024]), atol=1e-3)
    assert test.y.tolist() == [7]


def test_no_file_runs_code(tmp_path):
    payload = TouchesWhenUnpickled(tmp_path / "touched")
    write_cifar_folder(tmp_path / "batches")
    (tmp_path / "batches/data_batch_2").write_bytes(pickle.dumps({b"data": payload}))
    with pytest.raises(UserError, match="only NumPy arrays"):
        load_dataset("cifar10", data_dir=tmp_path / "batches")
    with pytest.raises(UserError, match="Object arrays"):
        load_dataset(write_npz(tmp_path, x_train=np.array([payload])))
    (tmp_path / "mine.npz").write_bytes(pickle.dumps(payload))
    with pytest.raises(UserError, match="not a zip file"):
        load_dataset(tmp_path / "mine.npz")
    assert not payload.path.exists()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_cifar_arrays_keep_their_order_and_byte_order(tmp_path, protocol):
    write_cifar_folder(tmp_path / "batches")
    planes = np.asfortranarray(np.random.default_rng(0).integers(0, 256, (2, 3072), dtype=np.uint8))
    batch = {"data": planes, "labels": np.array([7, 2], ">i4")}
    (tmp_path / "batches/test_batch").write_bytes(pickle.dumps(batch, protocol))
    test = load_dataset("cifar10", data_dir=tmp_path / "batches").test
    np.testing.assert_allclose((test.x[:, 0, :, 0] * 0.2516 + 0.4734) * 255, planes[:, :32], atol=1e-3)
    assert test.y.tolist() == [7, 2]


def test_a_damaged_dtype_in_a_cifar_batch_cannot_crash_numpy(tmp_path):
    write_cifar_folder(tmp_path / "batches")
    victim = tmp_path / "batches/test_batch"
    intact = victim.read_bytes()
    start = intact.index(b"dtype")
    for place in range(start, start + 70):
        for lost in (1, 2):
            victim.write_bytes(intact[:place] + intact[place + lost :])
            with contextlib.suppress(UserError):
                assert load_dataset("cifar10", data_dir=tmp_path / "batches").test.y.tolist() == [0, 3, 9, 1]


def test_an_npz_table_is_standardised_by_its_training_columns(tmp_path):
    x = np.random.default_rng(0).normal([5, -300, 2], [1, 50, 0], (50, 3))
    path = write_npz(tmp_path, x_train=x[:40], x_test=x[40:], y_test=np.ones((10, 1)))
    data = load_dataset(path.name, data_dir=tmp_path)
    expected = (x[40:] - x[:40].mean(0)) / [*x[:40].std(0)[:2], 1]
    np.testing.assert_allclose(data.test.x, expected, atol=1e-5)
    assert (data.test.y.tolist(), data.classes, data.client_ids) == ([1] * 10, 10, None)


def test_client_ids_follow_their_examples_and_every_client_keeps_one(tmp_path):
    owners = np.minimum(np.arange(40), 29)
    path = write_npz(tmp_path, y_train=owners, client_ids=[f"writer {owner:02}" for owner in owners])
    data = load_dataset(path, validation_fraction=0.2)
    np.testing.assert_array_equal(data.client_ids, data.train.y)
    assert (len(set(data.client_ids)), len(data.validation.y)) == (30, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "lacks y_test"),
        ({"y_train": np.eye(40)}, "one-hot"),
        ({"y_train": np.arange(39)}, "40 examples"),
        ({"y_train": np.full(40, 0.5)}, "whole numbers"),
        ({"y_train": np.full(40, -1)}, "whole numbers"),
        ({"y_train": np.full(40, 10**12)}, "whole numbers"),
        ({"y_train": np.full(40, "cat")}, "whole numbers"),
        ({"x_train": np.full((40, 6, 5), np.nan)}, "NaN"),
        ({"x_train": np.full((40, 6, 5), 1e300)}, "beyond float32"),
        ({"x_train": 1e-30 * small_images()[0], "x_test": np.full((10, 6, 5), 1e30)}, "same units"),
        ({"x_test": np.zeros((0, 6, 5))}, "at least one example"),
        ({"x_test": np.zeros((10, 5, 6))}, "store both alike"),
        ({"client_ids": np.arange(3)}, "one id for each of the 40"),
    ],
)
def test_a_wrong_npz_is_explained(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        load_dataset(write_npz(tmp_path, **changes))


@pytest.mark.parametrize("examples", [10**6, 10**15, 10**30])
def test_an_npz_header_with_an_absurd_size_is_refused(tmp_path, examples):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "u1", "fortran_order": False, "shape": (examples, 9)}
    )
    with zipfile.ZipFile(path := write_npz(tmp_path, x_train=None), "a") as archive:
        archive.writestr("x_train.npy", header.getvalue())
    with pytest.raises(UserError, match="cannot read"):
        load_dataset(path)


@pytest.mark.parametrize("dataset", ["mnist", "cifar10", "mine.npz"])
def test_random_damage_either_loads_or_is_a_user_error(tmp_path, dataset):
    write_idx_folder(tmp_path, small_images(), gzipped=True)
    write_cifar_folder(tmp_path / "cifar-10-batches-py")
    write_npz(tmp_path)
    victims = {"mnist": f"{IDX_NAMES[0]}.gz", "cifar10": "cifar-10-batches-py/test_batch"}
    victim = tmp_path / victims.get(dataset, dataset)
    intact, rng, refused = victim.read_bytes(), np.random.default_rng(0), 0
    for _ in range(100):
        damaged = bytearray(intact)
        damaged[rng.integers(-150, 150)] = rng.integers(256)
        victim.write_bytes(damaged)
        try:
            assert np.isfinite(load_dataset(dataset, data_dir=tmp_path).test.x).all()
        except UserError:
            refused += 1
    assert refused > 10
