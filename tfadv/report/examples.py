"""The folder `examples` beside a report: adversarial inputs, and their index."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tfadv.io import audio, images
from tfadv.io.files import atomic_write

FORMAT_VERSION = 1


class SavedExamples:
    """The examples of the report in `folder`. A new run's take the place of the old only when that run is complete."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "examples"
        self._index = self._path / "index.json"
        self._earlier: set[str] = set()

    def check_replaceable(self, will_replace: bool) -> None:
        """Refuses to overwrite files that tfadv did not save, and to leave old examples beside a new report."""
        if not will_replace:
            if self._index.exists():
                raise ValueError(
                    f"{self._path} would not match the new report. Save examples again, or choose another folder."
                )
            return
        # The old files are listed now, since later another worker may be replacing them.
        present = {path.name for path in self._path.glob("[!.]*")}
        try:
            self._earlier = present & set(file_names(json.loads(self._index.read_bytes())["examples"]))
        except (OSError, ValueError, KeyError, TypeError):
            if present:
                raise ValueError(f"{self._path} holds files that tfadv did not save. Choose another folder.") from None

    def replace(self, entries: list[dict[str, Any]], files: Iterable[Path]) -> None:
        """Writes the index of all workers' `entries`, and copies in this worker's `files`."""
        for name in self._earlier - set(file_names(entries)):
            (self._path / name).unlink(missing_ok=True)
        # Each worker writes the same index before its files, so that no example is ever there without one.
        index = {"format_version": FORMAT_VERSION, "examples": sorted(entries, key=lambda entry: entry["example"])}
        with atomic_write(self._index) as file:
            file.write(json.dumps(index, indent=1).encode())
        for source in files:
            with atomic_write(self._path / source.name) as file:  # It is copied, so that a killed run can still resume.
                file.write(source.read_bytes())


def file_names(entries: Iterable[dict[str, Any]]) -> list[str]:
    """The files that these entries of the index refer to."""
    return [name for entry in entries for name in (entry["file"], entry.get("label_file")) if name]


def write_example(folder: Path, stem: str, x: np.ndarray, sample_rate: int | None) -> str:
    """Saves an input in a format that holds it exactly, and returns the file's name."""
    if x.dtype == np.uint8 and x.ndim == 3 and x.shape[-1] in (1, 3):
        images.write_png(folder / (name := f"{stem}.png"), images.Picture(x))
    elif sample_rate and audio.is_16_bit(x):
        audio.write_audio(folder / (name := f"{stem}.wav"), x, sample_rate)
    else:
        with atomic_write(folder / (name := f"{stem}.npy")) as file:
            np.save(file, x)
    return name
