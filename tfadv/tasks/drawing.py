"""What tasks share to show an answer."""

import colorsys
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

type Names = Sequence[str] | None

GOLDEN = 0.618034  # Steps of this share of the colour circle keep any run of hues far apart.
_SHADES = ((0.9, 1.0), (1.0, 0.55), (0.4, 1.0))  # Saturation and brightness change too, so that similar hues differ.
LISTED = 6
_HEAT = (68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37)  # These are from viridis.


def colour(index: int) -> tuple[int, int, int]:
    red, green, blue = colorsys.hsv_to_rgb(index * GOLDEN % 1, *_SHADES[index // 5 % len(_SHADES)])
    return round(255 * red), round(255 * green), round(255 * blue)


def heat_map(values: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Shows a map at the image's size, from dark for its lowest value to bright. The image shows where it is NaN."""
    values = np.asarray(Image.fromarray(values).resize(image.shape[1::-1], Image.Resampling.NEAREST))[..., None]
    if np.isnan(values).all():
        return image
    stops = np.linspace(np.nanmin(values), np.nanmax(values), len(_HEAT))
    colours = np.concatenate([np.interp(values, stops, channel) for channel in zip(*_HEAT, strict=True)], -1)
    return np.where(np.isnan(values), image, colours).astype(np.uint8)


def line_width(size: tuple[int, int]) -> int:
    return max(1, round(max(size) / 160))


def name(index: int, names: Names) -> str:
    return str(names[index] if names is not None and 0 <= index < len(names) else index)


def listing(indices: Iterable[int], names: Names) -> str:
    """The first few classes by name."""
    words = [name(int(index), names) for index in indices]
    return ", ".join(words[:LISTED] or ["nothing"]) + (f" and {len(words) - LISTED} more" if words[LISTED:] else "")


def counted(number: int, one: str, several: str) -> str:
    return f"{number} {one if number == 1 else several}"
