"""An ABX listening test, as one page that needs no server."""

import importlib.resources
import json
import os
from typing import Any

from tfadv.io import audio
from tfadv.io.files import atomic_write


def write_abx(
    path: str | os.PathLike[str],
    clean: Any,
    adversarial: Any,
    *,
    lengths: Any = None,
    sample_rate: int = 16000,
    repeats: int = 2,
) -> None:
    """Writes a page that tests whether a listener can tell adversarial clips from clean ones.

    Each trial plays a pair as A and B in random order, and one of them again as X. The page then gives the share of
    right answers, and the chance of doing as well by guessing.

    Args:
        clean, adversarial: batches or lists of waveforms in -1..1.
        lengths: the clips' lengths, if they are padded.
        repeats: the trials for each pair.
    """
    if not len(clean) or list(map(len, clean)) != list(map(len, adversarial)) or repeats < 1:
        raise ValueError(
            "An ABX test needs at least one trial, and as many adversarial clips as clean ones, equally long."
        )
    ends = [None] * len(clean) if lengths is None else lengths
    pairs = [
        [audio.address(clip[:end], sample_rate) for clip in pair]
        for *pair, end in zip(clean, adversarial, ends, strict=True)
    ]
    template = importlib.resources.files("tfadv.report").joinpath("templates/abx.html").read_text(encoding="utf-8")
    with atomic_write(path) as file:
        file.write(template.replace("/*TEST*/", json.dumps({"pairs": pairs, "repeats": int(repeats)})).encode())
