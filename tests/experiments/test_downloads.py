import functools
import gzip
import hashlib
import http.server
import shutil
import threading
import types
import zipfile

import numpy as np
import pytest

from jaxrobust.experiments.data import downloads
from jaxrobust.experiments.datasets import load_dataset
from jaxrobust.experiments.errors import UserError
from tests.experiments.data_files import (
    IDX_NAMES,
    idx_bytes,
    small_images,
    write_cifar_folder,
    write_idx_folder,
)


class Handler(http.server.SimpleHTTPRequestHandler):
    """Plays the server's `faults`, one for each request, and then serves files. /second/ has the same."""

    def do_GET(self):
        self.server.requests.append(self.path)
        fault = self.server.faults.pop(0) if self.server.faults else None
        self.path = self.path.removeprefix("/second")
        if fault is None:
            super().do_GET()
        elif fault == "busy":
            self.send_error(503)
        elif fault == "silent":
            self.rfile.read(1)  # until the client hangs up
        else:
            self.send_response(200)
            self.send_header("Content-Length", "1000" if fault == "cut" else "6")
            self.end_headers()
            self.wfile.write(b"<html>")

    def log_message(self, *arguments):
        """Silent, so that all of stderr is the product's."""


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A server on loopback that stands in for every published address."""
    served = tmp_path / "served"
    write_idx_folder(served, small_images(), gzipped=True)
    write_cifar_folder(tmp_path / "batches")
    shutil.make_archive(served / "cifar-10-python", "gztar", tmp_path, "batches")
    handler = functools.partial(Handler, directory=served)
    server = http.server.HTTPServer(("127.0.0.1", 0), handler)
    server.faults, server.requests = [], []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def remote(published, content):
        url = f"http://127.0.0.1:{server.server_port}/{published.url.rpartition('/')[2]}"
        algorithm = published.checksum.partition(":")[0]
        return published._replace(
            url=url, checksum=f"{algorithm}:{hashlib.new(algorithm, content).hexdigest()}"
        )

    contents = {
        "mnist": map(idx_bytes, small_images()),
        "cifar10": [(served / downloads.CIFAR_ARCHIVE).read_bytes()],
    }
    remotes = {name: list(map(remote, downloads.REMOTES[name], contents[name])) for name in contents}
    monkeypatch.setattr(downloads, "REMOTES", remotes)
    monkeypatch.setattr(downloads, "MIRRORS", {})
    monkeypatch.setattr("pooch.core.time", types.SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setenv("JAXROBUST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_a_download_equals_the_served_files_and_is_cached(mirror, tmp_path, name):
    expected = load_dataset(name, data_dir=tmp_path / "served").train.x
    np.testing.assert_array_equal(load_dataset(name).train.x, expected)
    shutil.rmtree(tmp_path / "served")
    np.testing.assert_array_equal(load_dataset(name).train.x, expected)


def test_the_splits_of_emnist_share_one_download(mirror, tmp_path):
    archive = tmp_path / "served/gzip.zip"
    with zipfile.ZipFile(archive, "w") as packed:
        for split, tested in (("digits", 10), ("mnist", 12)):
            for name, array in zip(IDX_NAMES, small_images(test=tested), strict=True):
                member = f"gzip/emnist-{split}-{name.replace('t10k', 'test')}.gz"
                packed.writestr(member, gzip.compress(idx_bytes(array)))
    checksum = f"sha256:{hashlib.sha256(archive.read_bytes()).hexdigest()}"
    url = f"http://127.0.0.1:{mirror.server_port}/gzip.zip"
    downloads.REMOTES["emnist"] = [downloads.Remote("gzip.zip", url, checksum)]
    assert [len(load_dataset(f"emnist-{split}").test.y) for split in ("digits", "mnist")] == [10, 12]
    assert mirror.requests == ["/gzip.zip"]


def test_a_damaged_cache_is_fetched_again(mirror, tmp_path):
    expected = load_dataset("mnist").train.y
    (tmp_path / "cache/mnist" / IDX_NAMES[1]).write_bytes(idx_bytes(np.zeros(40)))
    np.testing.assert_array_equal(load_dataset("mnist").train.y, expected)


def test_a_file_with_the_wrong_checksum_is_not_kept(mirror, tmp_path):
    write_idx_folder(tmp_path / "served", small_images(train=41), gzipped=True)
    with pytest.raises(UserError, match="checksum is wrong"):
        load_dataset("mnist")
    assert not list((tmp_path / "cache/mnist").iterdir())


def test_offline_the_message_says_which_files_to_put_where(mirror):
    mirror.shutdown()
    mirror.server_close()
    with pytest.raises(UserError, match=r"ConnectionError.*--data-dir") as raised:
        load_dataset("mnist")
    assert all(f"{name}.gz" in str(raised.value) for name in IDX_NAMES)


@pytest.mark.parametrize("fault", ["busy", "silent", "cut", "web page"])
def test_a_failed_download_is_tried_again(mirror, monkeypatch, fault):
    monkeypatch.setattr(downloads, "_TIMEOUT_SECONDS", 0.5)
    mirror.faults += [fault, fault]
    assert load_dataset("mnist").test.y.tolist() == list(range(10))
    assert mirror.requests[:3] == [f"/{IDX_NAMES[0]}.gz"] * 3


def test_the_second_host_serves_what_the_first_does_not(mirror):
    first = f"http://127.0.0.1:{mirror.server_port}/"
    downloads.MIRRORS[first] = f"{first}second/"
    mirror.faults += ["busy"] * 6
    with pytest.raises(UserError, match=r"gz \(HTTPError\) or .*/second/.*gz \(HTTPError\)"):
        load_dataset("cifar10")
    mirror.faults += ["busy"] * 3
    assert load_dataset("cifar10").test.y.tolist() == [0, 3, 9, 1]
    assert mirror.requests[-1] == f"/second/{downloads.CIFAR_ARCHIVE}"


def test_every_published_file_has_a_second_host_but_emnists_of_which_no_equal_copy_is_known():
    for name, remotes in downloads.REMOTES.items():
        for remote in remotes:
            assert len({url.split("/")[2] for url in remote.urls}) == (1 if name == "emnist" else 2)


def test_a_download_shows_its_progress_and_a_cached_file_none(mirror, capsys):
    load_dataset("cifar10")
    shown = capsys.readouterr()
    assert downloads.CIFAR_ARCHIVE in shown.err and "100%" in shown.err and not shown.out
    load_dataset("cifar10")
    assert capsys.readouterr().err == ""
