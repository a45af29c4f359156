"""Image files as arrays of bytes."""

import os
from dataclasses import dataclass
from typing import IO, Any, Literal

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from jaxrobust.experiments.data.scaling import Scaler
from jaxrobust.experiments.errors import UserError

_GREY_MODES = ("1", "L", "LA", "I;16", "I;16B")


@dataclass(frozen=True)
class Pictures:
    """Image files, or arrays of bytes, become standardised images of `shape`, resized if `side` is set."""

    shape: tuple[int, ...]
    scaler: Scaler
    side: int | None = None
    kind: Literal["pictures"] = "pictures"

    def __call__(self, raw: Any) -> np.ndarray:
        if isinstance(raw, str | os.PathLike):
            raise UserError("this model reads images; pass a list of their paths, or an array of them")
        x = np.empty((len(raw), *self.shape), np.uint8)
        for index, one in enumerate(raw):
            is_path = isinstance(one, str | os.PathLike)
            image = decoded(one, str(one), self.side) if is_path else _plain(_from_array(one), self.side)
            if image.size[::-1] != self.shape[:2]:
                raise UserError(
                    f"image {index} is {image.width}x{image.height}, but the model reads "
                    f"{self.shape[1]}x{self.shape[0]}; resize it"
                )
            x[index] = np.atleast_3d(np.asarray(image.convert("L") if self.shape[2] == 1 else image))
        return self.scaler(x)


def decoded(file: str | os.PathLike[str] | IO[bytes], name: str, side: int | None) -> Image.Image:
    """Upright, and either grey or RGB."""
    try:
        with Image.open(file) as image:
            return _plain(ImageOps.exif_transpose(image) or image, side)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise UserError(f"cannot read {name} as an image: {reason}; replace or delete it") from None


def _from_array(pixels: Any) -> Image.Image:
    if isinstance(pixels, Image.Image):
        return pixels
    x = np.asarray(pixels)
    if x.dtype != np.uint8 or x.ndim < 2 or x.shape[2:] not in {(), (1,), (3,), (4,)}:
        raise UserError(
            f"an image is {x.dtype} {x.shape}; pass a list of paths, or uint8 arrays of (height, width, channels)"
        )
    return Image.fromarray(x[..., 0] if x.shape[2:] == (1,) else x)


def _plain(image: Image.Image, side: int | None) -> Image.Image:
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if image.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits and so no known range, where 8 or 16 are needed")
    if image.mode.startswith("I;16"):  # Converting would clip them at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # What lies under a transparent pixel is arbitrary.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert(mode)
    return image if side is None else image.resize((side, side), Image.Resampling.BILINEAR)
