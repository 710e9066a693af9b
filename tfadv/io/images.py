"""Image files, read as a viewer shows them and written without loss."""

import dataclasses
import io
import os
import struct
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from tfadv.io.files import atomic_write

MAX_PIXELS = 64_000_000

# HEIC is listed so that such a photo is reported as unreadable, and not passed over.
SUFFIXES = {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm"}
SUFFIXES |= {".tif", ".tiff", ".webp"}
_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")


@dataclasses.dataclass(frozen=True)
class Picture:
    """An upright 8-bit image.

    Attributes:
        pixels: `(height, width, 1 or 3)`.
        alpha: `(height, width, 1)`, if the file has transparency.
        colour: what the file says about its colour space. Other metadata, such as a location, is dropped.
    """

    pixels: np.ndarray
    alpha: np.ndarray | None = None
    colour: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def read_image(path: str | os.PathLike[str]) -> Picture:
    """Raises `ValueError`, with the cause, if the file cannot be read."""
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=_FORMATS) as image,
        ):
            return _decode(image)
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"it is not an image in one of the formats {', '.join(_FORMATS)}") from error
    except (OSError, SyntaxError, Image.DecompressionBombError, ImageCms.PyCMSError) as error:
        raise ValueError(str(error)) from error


def write_png(path: str | os.PathLike[str], picture: Picture, text: Mapping[str, str] | None = None) -> None:
    chunks = PngImagePlugin.PngInfo()
    for key, value in (text or {}).items():
        chunks.add_text(key, value)
    for key, chunk in (("gamma", b"gAMA"), ("chromaticity", b"cHRM")):
        if key in picture.colour:
            chunks.add(chunk, b"".join(struct.pack(">I", round(1e5 * v)) for v in np.ravel(picture.colour[key])))
    pixels = picture.pixels if picture.alpha is None else np.concatenate([picture.pixels, picture.alpha], -1)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    with atomic_write(path) as file:
        # Perturbed pixels hardly compress, so trying harder only costs time.
        image.save(file, "PNG", pnginfo=chunks, icc_profile=picture.colour.get("icc_profile"), compress_level=1)


def read_png_text(path: str | os.PathLike[str], key: str) -> str | None:
    """Returns text that `write_png` stored, without decoding the pixels."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get(key)
    except OSError:
        return None


def _decode(image: Any) -> Picture:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"it has {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS:,}")
    if getattr(image, "is_animated", False) and image.format != "MPO":  # A camera's MPO is a photo with previews.
        raise ValueError("it has several frames; save each as a file of its own")
    _match_transparent_colour(image)
    colour = {key: image.info[key] for key in ("icc_profile", "gamma", "chromaticity") if image.info.get(key)}
    ImageOps.exif_transpose(image, in_place=True)

    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255.
        deep = np.asarray(image)[..., None]
        if image.mode == "F" or deep.min() < 0 or deep.max() > 65535:
            raise ValueError("its 32-bit values have no fixed range; save it with 8 or 16 bits")
        clear = image.info.get("transparency")
        alpha = None if clear is None else np.where(deep == clear, 0, 255).astype(np.uint8)
        return Picture(np.rint(deep / 257).astype(np.uint8), alpha, colour)
    if image.mode == "CMYK" and "icc_profile" in colour:
        profile = io.BytesIO(colour.pop("icc_profile"))
        image = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")

    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not image.has_transparency_data:
        return Picture(np.atleast_3d(image.convert(mode)), None, colour)
    pixels = np.asarray(image.convert(f"{mode}A"))
    return Picture(pixels[..., :-1], pixels[..., -1:], colour)


def _match_transparent_colour(image: Any) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but leaves its transparent colour at the file's depth."""
    if image.format == "PNG" and "transparency" in image.info:
        clear, stored_as = image.info["transparency"], image.tile[0].args
        if stored_as == "RGB;16B":
            image.info["transparency"] = tuple(value >> 8 for value in clear)
        elif stored_as in ("L;2", "L;4"):
            image.info["transparency"] = clear * 255 // (2 ** int(stored_as[-1]) - 1)
