"""Readers of the three data formats. None trusts a header, and none lets a file run code."""

import contextlib
import gzip
import math
import pickle
import struct
import tarfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np

from jaxrobust.experiments.data.formats.unpickling import load_arrays
from jaxrobust.experiments.errors import UserError

_GZIP_MAGIC = b"\x1f\x8b"
_DEFLATE_MAX_RATIO = 1032
_IDX_UNSIGNED_BYTES = b"\x00\x00\x08"
_DAMAGE = (
    *(OSError, EOFError, ValueError, TypeError, LookupError, AttributeError, OverflowError, MemoryError),
    *(RuntimeError, SyntaxError, tokenize.TokenError, struct.error, zlib.error),
    *(zipfile.BadZipFile, tarfile.TarError, pickle.UnpicklingError),
)


@contextlib.contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    """Turn the many ways in which a decoder fails into one message."""
    try:
        yield
    except _DAMAGE as error:
        reason = str(error) or type(error).__name__
        raise UserError(f"cannot read {path} as {kind}: {reason}; replace it with an intact copy") from None


def read_idx(path: Path, *, ndim: int) -> np.ndarray:
    """An idx file of unsigned bytes with `ndim` axes, gzipped or not, whatever its name says."""
    with _reading(path, "an idx file"):
        with path.open("rb") as raw:
            gzipped = raw.read(2) == _GZIP_MAGIC
        with gzip.open(path) if gzipped else path.open("rb") as file:
            header = file.read(4 + 4 * ndim)
            if len(header) < 4 + 4 * ndim or header[:4] != _IDX_UNSIGNED_BYTES + bytes([ndim]):
                raise ValueError(f"it does not start with the header of a {ndim}-axis array of bytes")
            shape = struct.unpack(f">{ndim}I", header[4:])
            size = math.prod(shape)
            fits = size <= path.stat().st_size * (_DEFLATE_MAX_RATIO if gzipped else 1)
            values = file.read(size + 1) if fits else b""
        if len(values) != size:
            fault = "longer" if len(values) > size else "truncated, or the header is wrong"
            raise ValueError(f"its header claims the shape {shape}, but the file is {fault}")
        return np.frombuffer(values, np.uint8).reshape(shape)


def read_npz(path: Path, *, required: Sequence[str], optional: Sequence[str]) -> dict[str, np.ndarray]:
    """The named arrays of an .npz file. An array of Python objects is refused, never unpickled."""
    with _reading(path, "an .npz file of plain arrays"), zipfile.ZipFile(path) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        arrays, pickled = {}, []
        for key in sorted(members.keys() & {*required, *optional}):
            with archive.open(members[key]) as member:
                try:
                    arrays[key] = np.lib.format.read_array(member, allow_pickle=False)
                except ValueError as error:
                    if "allow_pickle" not in str(error):
                        raise
                    pickled.append(key)
    if pickled:
        raise UserError(
            f"{path} holds Python objects in {', '.join(pickled)}, as pandas gives for text or mixed columns. "
            "Object arrays are never read, since they can run code. Convert them before numpy.savez: numbers "
            "with array.astype(float), columns of text with pandas.get_dummies(frame).to_numpy(float), "
            "client ids with array.astype(str), and rows of unequal length by padding them"
        )
    if missing := [key for key in required if key not in arrays]:
        raise UserError(
            f"{path} lacks {', '.join(missing)} (it holds {', '.join(members) or 'nothing'}); "
            f"save it with numpy.savez and the keys {', '.join(required)}"
        )
    return arrays


def read_cifar(source: Path, batches: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
    """NHWC images and labels of each named batch, from a folder or from the published archive."""
    if source.is_dir():
        return [_read_cifar_file(source / name) for name in batches]
    found = {}
    # As a stream, since seeking in a compressed archive decompresses it again from the start.
    with _reading(source, "the CIFAR-10 archive"), tarfile.open(source, "r|*") as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in batches and member.isfile() and (file := archive.extractfile(member)):
                found[name] = _unpickle_batch(file)
        if missing := [name for name in batches if name not in found]:
            raise ValueError(f"it lacks {', '.join(missing)}")
    return [found[name] for name in batches]


def _read_cifar_file(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with _reading(path, "a CIFAR-10 batch"), path.open("rb") as file:
        return _unpickle_batch(file)


def _unpickle_batch(file: IO[bytes]) -> tuple[np.ndarray, np.ndarray]:
    batch = load_arrays(file, ("data", "labels"))
    pixels = batch["data"]
    if pixels.dtype != np.uint8 or pixels.shape[1:] != (3 * 32 * 32,):
        raise ValueError(f"its images are {pixels.dtype} {pixels.shape}, not rows of 3072 bytes")
    return pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), batch["labels"]
