"""An example before and after the attack, as pictures or sounds for the report's page."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from tfadv.io import audio
from tfadv.tasks import Task
from tfadv.threats import ranges

SIZE = 6  # A page shows this many examples.
_SIDE = 320
_LONGEST_SECONDS = 60


def panels(
    task: Task,
    inputs: tuple[np.ndarray, np.ndarray],
    answers: tuple[Any, Any, Any],
    value_range: Any,
    names: Sequence[str] | None,
    sample_rate: int | None,
    moved_label: Any = None,
) -> list[dict[str, str]]:
    """Shows the truth, and the answers to the clean and the attacked input. Only a waveform has a `sample_rate`."""
    clean, attacked = inputs
    titles = "truth", "clean", "attacked"
    shown = [{"title": title, "caption": task.caption(one, names)} for title, one in zip(titles, answers, strict=True)]
    if sample_rate:
        for panel, waveform in zip(shown[1:], inputs, strict=True):
            panel["audio"] = audio.address(waveform[: _LONGEST_SECONDS * sample_rate], sample_rate)
    elif _is_image(clean):
        low, high = ranges.for_scaling(value_range, clean)
        drawn = list(zip(shown, (clean, clean, attacked), answers, strict=True))
        # If labels cannot be drawn, a picture of the truth would only repeat the clean input.
        for panel, image, answer in drawn if task.spatial_labels else drawn[1:]:
            panel["image"] = _address(task.draw(_pixels((image - low) / (high - low)), answer, names))
        if moved_label is not None and np.ndim(moved_label) > 1:  # The change of a moved image would tell nothing.
            picture = _address(task.draw(_pixels((attacked - low) / (high - low)), moved_label, names))
            return [*shown, {"title": "moved truth", "caption": task.caption(moved_label, names), "image": picture}]
        change = np.subtract(attacked, clean, dtype=np.float32)
        picture = _address(_pixels(0.5 + change / (2 * np.abs(change).max() or 1)))
        shown.append({"title": "change", "caption": f"magnified; at most {np.abs(change).max():.3g}", "image": picture})
    return shown


def _is_image(x: np.ndarray) -> bool:
    return x.ndim == 2 or (x.ndim == 3 and x.shape[-1] in (1, 3))


def _pixels(image: np.ndarray) -> np.ndarray:
    """From 0..1 to RGB."""
    return np.rint(255 * np.atleast_3d(image).clip(0, 1)).astype(np.uint8) * np.ones(3, np.uint8)


def _address(pixels: np.ndarray) -> str:
    picture = Image.fromarray(pixels)
    picture.thumbnail((_SIDE, _SIDE))
    picture.save(file := io.BytesIO(), "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
