"""Folders that a run fills piece by piece, and from which a killed run resumes."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, override

import filelock
import numpy as np

from tfadv.io import images
from tfadv.io.files import PARTIAL_SUFFIX, atomic_write, printable_errors
from tfadv.io.results import ORIGIN_KEY, SETTINGS_FILE, is_result
from tfadv.io.terminal import printable

FORMAT_VERSION = 2
_ANSWERS_KEY = "tfadv-answers"
# Format 1 left these settings out of NRDM's while they had these values.
_LEFT_OUT_OF_FORMAT_1 = {"detail_sizes": None, "amplification": 1, "smooth_pooling": False}


class ResultFolder:
    """A finished piece is reused if it has the same `origin`, and if the model still gives the answers stored with it.

    `settings` are all that decides a piece, apart from its input and the model.
    """

    def __init__(self, path: Path, settings: Any) -> None:
        self.path, self.settings = path, json.loads(json.dumps(settings))

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Makes the folder, keeps other runs out of it, and removes the half-written files of a killed one."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".tfadv-lock").acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(f"Another run is writing to {printable(self.path)}.") from None
        with lock:
            for leftover in self.path.rglob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
            yield

    def origin(self, piece: bytes) -> str:
        """A digest of the settings and of a piece's input."""
        return hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode() + piece).hexdigest()


def same_answers(stored: np.ndarray, new: np.ndarray) -> bool:
    """The tolerance lets a run resume on another processor, which rounds differently."""
    scale = np.median(np.abs(np.nan_to_num(new.astype(float))))
    return stored.shape == new.shape and np.allclose(stored, new, rtol=1e-4, atol=1e-4 * scale, equal_nan=True)


class AttackedImages(ResultFolder):
    """The output of `tfadv attack`. Each PNG holds its origin, and a summary of the model's answer to it."""

    @override
    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Also refuses a folder that was filled with other settings."""
        with super().claim():
            self._check_settings()
            yield

    def results(self) -> list[Path]:
        return sorted(filter(is_result, self.path.rglob("*.png")))

    @printable_errors()
    def is_done(self, target: Path, origin: str) -> bool:
        if not os.path.lexists(target):
            return False
        if images.read_png_text(target, ORIGIN_KEY) != origin:
            raise ValueError(f"{target} exists and was not made from this file; remove it or choose another --out")
        return True

    def write(self, target: Path, origin: str, picture: images.Picture, answers: np.ndarray | None = None) -> None:
        text = {} if answers is None else {_ANSWERS_KEY: json.dumps(answers.tolist())}
        images.write_png(target, picture, {ORIGIN_KEY: origin, **text})

    def stored_answers(self, result: Path) -> np.ndarray | None:
        """It is `None` for an attack that holds no model, and for an image from format 1."""
        text = images.read_png_text(result, _ANSWERS_KEY)
        return None if text is None else np.array(json.loads(text))

    @printable_errors()
    def _check_settings(self) -> None:
        if (content := stored_settings(self.path)) is None:
            with atomic_write(self.path / SETTINGS_FILE) as file:
                file.write(json.dumps({"format_version": FORMAT_VERSION, "settings": self.settings}).encode() + b"\n")
            return
        version, stored = content
        migrated = _from_format_1(stored, self.settings) if version == 1 else stored
        if changed := [name for name in migrated | self.settings if migrated.get(name) != self.settings.get(name)]:
            raise ValueError(f"{self.path} holds results with another {', '.join(changed)}. Choose another --out.")
        self.settings = stored  # The origins of the images that are there were made from these.


@printable_errors()
def stored_settings(folder: Path) -> tuple[int, dict[str, Any]] | None:
    """The format's version and the settings of a folder of attacked images; `None` if it has no result yet."""
    path = folder / SETTINGS_FILE
    if not path.exists() or not any(map(is_result, folder.rglob("*.png"))):
        return None
    try:
        content = json.loads(path.read_bytes())
        version, stored = int(content["format_version"]), dict(content["settings"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged. Restore it, or choose another --out.") from error
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format {version}, and this tfadv reads up to {FORMAT_VERSION}. Upgrade tfadv.")
    return version, stored


def _from_format_1(stored: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had no digest of the attack's file, and its digest of a model is no longer computed."""

    def filled(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        return (_LEFT_OUT_OF_FORMAT_1 if "channel_weights" in part else {}) | {key: filled(part[key]) for key in part}

    return filled(stored) | {"file": new["file"]} | ({"weights": None} if new["weights"] is None else {})
