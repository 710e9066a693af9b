"""Image files, read as a viewer shows them and written without loss."""

import contextlib
import dataclasses
import io
import os
import struct
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageSequence, PngImagePlugin

from tfadv.io.files import atomic_write

MAX_PIXELS = 64_000_000

# HEIC is listed so that such a photo is reported as unreadable, and not passed over.
SUFFIXES = {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm"}
SUFFIXES |= {".tif", ".tiff", ".webp"}
_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")

# The turn for each EXIF orientation. `ImageOps.exif_transpose` is not used, as it fails if any other tag is malformed.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclasses.dataclass(frozen=True)
class Picture:
    """An upright 8-bit image.

    Attributes:
        pixels: `(height, width, 1 or 3)`.
        alpha: `(height, width, 1)`, if the file has transparency.
        colour: what the file says about its colour space. Other metadata, such as a location, is dropped.
        orientation: the EXIF orientation that was applied to turn it upright.
    """

    pixels: np.ndarray
    alpha: np.ndarray | None = None
    colour: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    orientation: int = 1


class Mask(NamedTuple):
    """An upright mask."""

    values: np.ndarray  # int32 (height, width): a palette's indices, or else the grey values.
    colours: dict[int, list[int]]  # The colour of each palette index that occurs.
    orientation: int  # The EXIF orientation that was applied.


def read_image(path: str | os.PathLike[str]) -> Picture:
    """Raises `ValueError`, with the cause, if the file cannot be read."""
    with _open(path) as image:
        return _decode(image)


def read_mask(path: str | os.PathLike[str]) -> Mask:
    """Raises `ValueError`, with the cause, if the file does not hold class indices."""
    with _open(path) as image:
        if image.format in ("AVIF", "JPEG", "MPO", "WEBP") or "jpeg" in str(image.info.get("compression")):
            raise ValueError("its format is lossy, which changes class indices; export the masks again as PNG")
        if len(image.getbands()) > 1 and ";16" in str(image.tile[0].args):  # Pillow would keep only the high byte.
            raise ValueError("it has several 16-bit channels; save it with one")
        image, orientation = _upright(image)
        values = np.atleast_3d(image)
        if image.mode in ("LA", "RGBA"):
            values, alpha = values[..., :-1], values[..., -1]
            if alpha.min() < alpha.max() and not np.array_equal(alpha > 0, values.any(-1)):
                raise ValueError("its transparency marks other pixels than its values do; save it without alpha")
        if (values != values[..., :1]).any():
            raise ValueError("it holds colours; save class indices, as a grey or palette PNG")
        if image.mode == "F" and (values % 1 != 0).any():
            raise ValueError("it holds fractions, and not class indices")
        return Mask(values[..., 0].astype(np.int32), _used_colours(image) if image.mode == "P" else {}, orientation)


def _used_colours(image: Any) -> dict[int, list[int]]:
    """Refuses a palette whose indices may not be the classes, as an adaptive one, which puts white first."""
    palette = np.array([*image.getpalette(), *[0] * 768][:768]).reshape(256, 3)
    used = np.flatnonzero(image.histogram())
    greys, top = palette[:, 0], palette[:, 0].argmax()
    # Greys that rise evenly from black to a bright one only display the indices. Other greys may be the classes.
    ramp = np.linspace(0, greys[top], top + 1)
    is_ramp = used[-1] <= top and greys[top] > 127 and np.allclose(greys[: top + 1], ramp, atol=top)
    is_shuffled_grey = (greys == palette.T).all() and greys.any() and not is_ramp and (greys[used] != used).any()
    if is_shuffled_grey or (len(used) == 2 and palette[0].any() and not palette[1:].any()):
        raise ValueError(
            f"its palette gives the indices {used[:3].tolist()} the colours {palette[used[:3]].tolist()}, so either "
            "may be meant as the class; save the class indices as a grey PNG"
        )
    return {index: palette[index].tolist() for index in used.tolist()}


def to_pillow(pixels: np.ndarray) -> Image.Image:
    """Converts uint8 `(height, width, channels)`. Pillow takes a grey image without its channel axis."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def turn(values: np.ndarray, orientation: int) -> np.ndarray:
    """Applies an EXIF orientation to a mask."""
    return np.array(Image.fromarray(values).transpose(_TURNS[orientation]))


@contextlib.contextmanager
def _open(path: str | os.PathLike[str]) -> Iterator[Any]:
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            open(path, "rb") as file,  # Given a name, Pillow maps raw TIFFs into memory and misses their rotation.
            Image.open(file, formats=_FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS:,}")
            if _has_several_pictures(image):
                raise ValueError("it has several frames; save each as a file of its own")
            yield image
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"it is not an image in one of the formats {', '.join(_FORMATS)}") from error
    except Exception as error:  # Pillow's decoders raise many types of error on damaged files.
        raise ValueError(str(error)) from error


def write_png(path: str | os.PathLike[str], picture: Picture, text: Mapping[str, str] | None = None) -> None:
    """Writes atomically. `text` goes into the file's text chunks."""
    chunks = PngImagePlugin.PngInfo()
    for key, value in (text or {}).items():
        chunks.add_text(key, value)
    for key, chunk in (("gamma", b"gAMA"), ("chromaticity", b"cHRM")):
        if key in picture.colour:
            chunks.add(chunk, b"".join(struct.pack(">I", round(1e5 * v)) for v in np.ravel(picture.colour[key])))
    pixels = picture.pixels if picture.alpha is None else np.concatenate([picture.pixels, picture.alpha], -1)
    image = to_pillow(pixels)
    with atomic_write(path) as file:
        # Perturbed pixels hardly compress, so a higher compression level would only cost time.
        image.save(file, "PNG", pnginfo=chunks, icc_profile=picture.colour.get("icc_profile"), compress_level=1)


def read_png_text(path: str | os.PathLike[str], key: str) -> str | None:
    """Returns text that `write_png` stored, without decoding the pixels."""
    try:
        with PngImagePlugin.PngImageFile(os.fspath(path)) as image:  # `Image.open` would refuse a huge picture.
            return image.info.get(key)
    except (OSError, SyntaxError, ValueError):
        return None


def _upright(image: Any) -> tuple[Any, int]:
    """Returns the upright image, and the orientation that the file had."""
    tagged = getattr(image, "tag_v2", {}).get(ExifTags.Base.Orientation)
    image.load()  # Pillow turns a TIFF upright while it loads, and drops the tag.
    if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in _TURNS:
        return image.transpose(_TURNS[orientation]), orientation
    return image, tagged if tagged in _TURNS else 1


def _decode(image: Any) -> Picture:
    tags = dict(getattr(image, "tag_v2", {}))
    _match_transparent_colour(image)
    colour = {key: image.info[key] for key in ("icc_profile", "gamma", "chromaticity") if image.info.get(key)}
    image, orientation = _upright(image)

    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255.
        deep = np.asarray(image)[..., None]
        if image.mode == "F" or tags.get(ExifTags.Base.BitsPerSample, (16,)) != (16,) or deep.min() < 0:
            raise ValueError("its 12-bit, 32-bit or signed values have no fixed range; save it with 8 or 16 bits")
        if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # In such a TIFF, zero is white.
            deep = 65535 - deep
        clear = image.info.get("transparency")
        alpha = None if clear is None else np.where(deep == clear, 0, 255).astype(np.uint8)
        return Picture(np.rint(deep / 257).astype(np.uint8), alpha, colour, orientation)
    if image.mode == "CMYK" and "icc_profile" in colour:
        profile = io.BytesIO(colour.pop("icc_profile"))
        image = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")

    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not image.has_transparency_data:
        return Picture(np.atleast_3d(image.convert(mode)), None, colour, orientation)
    pixels = np.asarray(image.convert(f"{mode}A"))
    return Picture(pixels[..., :-1], pixels[..., -1:], colour, orientation)


def _has_several_pictures(image: Any) -> bool:
    """Whether it is an animation or a stack of pages. The previews in a camera's MPO or in a TIFF do not count."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF":
        return True
    previews = [image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1 for _ in ImageSequence.Iterator(image)]
    image.seek(0)
    return not all(previews[1:])


def _match_transparent_colour(image: Any) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but may leave its transparent colour at the file's depth."""
    if image.format == "PNG" and "transparency" in image.info:
        clear, stored_as = image.info["transparency"], image.tile[0].args
        if stored_as == "RGB;16B":
            image.info["transparency"] = tuple(value >> 8 for value in clear)
        elif stored_as in ("L;2", "L;4") and clear <= (white := 2 ** int(stored_as[-1]) - 1):
            image.info["transparency"] = clear * 255 // white
