"""What tasks share to show an answer."""

import colorsys
from collections.abc import Iterable, Sequence

type Names = Sequence[str] | None

_GOLDEN = 0.618034  # Steps of this share of the colour circle keep any run of hues far apart.
_SHADES = ((0.9, 1.0), (1.0, 0.55), (0.4, 1.0))  # Saturation and brightness change too, so that similar hues differ.
_LISTED = 6


def colour(index: int) -> tuple[int, int, int]:
    red, green, blue = colorsys.hsv_to_rgb(index * _GOLDEN % 1, *_SHADES[index // 5 % len(_SHADES)])
    return round(255 * red), round(255 * green), round(255 * blue)


def line_width(size: tuple[int, int]) -> int:
    return max(1, round(max(size) / 160))


def name(index: int, names: Names) -> str:
    return str(names[index] if names is not None and 0 <= index < len(names) else index)


def listing(indices: Iterable[int], names: Names) -> str:
    """The first few classes by name."""
    words = [name(int(index), names) for index in indices]
    return ", ".join(words[:_LISTED] or ["nothing"]) + (f" and {len(words) - _LISTED} more" if words[_LISTED:] else "")


def counted(number: int, one: str, several: str) -> str:
    return f"{number} {one if number == 1 else several}"
