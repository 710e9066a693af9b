"""Arrays in an `.npz` file."""

import dataclasses
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from tfadv.data.classes import Classes, check_count
from tfadv.data.dataset import Dataset, Entry
from tfadv.data.sources import MAX_EXAMPLES, listed

MAX_BYTES = 4 * 2**30


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ArrayData(Dataset):
    """An entry's label is its row."""

    kind: str  # type: ignore[misc]
    x: np.ndarray
    y: np.ndarray

    @property
    def value_range(self) -> None:
        return None

    @property
    def holds_images(self) -> bool:
        return self.x.ndim == 4

    def _decode(self, entry: Entry) -> tuple[np.ndarray, Any]:
        label = self.y[entry.label]
        if self.y.dtype.kind in "SU":
            label = label.decode() if isinstance(label, bytes) else str(label)
        return self.x[entry.label].reshape(self._shape()), label

    def _shape(self) -> tuple[int, ...]:
        """The stored shape, with a last axis of 1 added or dropped if the model needs that."""
        stored, wanted = self.x.shape[1:], self.input_shape
        for shape in (stored, (*stored, 1), stored[:-1] if stored[-1:] == (1,) else stored):
            if wanted is None or (
                len(shape) == len(wanted) and all(b in (None, a) for a, b in zip(shape, wanted, strict=True))
            ):
                return shape
        raise ValueError(f"The examples in {self.entries[0].path} are {stored}, but the model takes {wanted}.")

    def _check(self) -> None:
        self._shape()
        check_count(self.classes, self.class_count, spare=self.kind == "segmentation")
        if self.kind == "classification" and self.class_count and self.y.size == len(self.y):
            wrong = np.flatnonzero(~np.isin(self.y, np.arange(self.class_count)))
            if wrong.size:
                raise ValueError(
                    f"{self.entries[0].path}, row {wrong[0]}: the label {self.y.flat[wrong[0]]} is not one of the "
                    f"model's classes 0..{self.class_count - 1}."
                )

    def _conversions(self) -> list[str]:
        return []


def read_npz(path: Path, kind: str | None, classes: Classes) -> Dataset:
    """Reads `x_test` and `y_test`, or else `x` and `y`."""
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            keys = {key.lower(): key for key in file.files}
            pair = next(
                ([keys[x], keys[y]] for x, y in (("x_test", "y_test"), ("x", "y")) if {x, y} <= set(keys)), None
            )
            if pair is None:
                raise ValueError(f"it needs x and y, or x_test and y_test, but has {listed(file.files)}")
            sizes = {item.filename: item.file_size for item in zipfile.ZipFile(stream).infolist()}
            if (size := sum(sizes[f"{key}.npy"] for key in pair)) > MAX_BYTES:
                raise ValueError(f"its arrays take {size:,} bytes, and the limit is {MAX_BYTES:,}")
            x, y = (np.asarray(file[key]) for key in pair)
    except (ValueError, KeyError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} cannot be read: {error}.") from error
    if x.ndim < 2 or x.shape[:1] != y.shape[:1] or not 0 < len(x) <= MAX_EXAMPLES or x.dtype.kind not in "buif":
        raise ValueError(
            f"{path} must hold 1 to {MAX_EXAMPLES:,} numeric examples and a label for each, "
            f"but has {x.dtype} {x.shape} and {y.shape}."
        )
    kind = kind or _kind(x, y, path)
    if (y.dtype.kind in "SU") != (kind == "speech"):
        raise ValueError(f"{path} has labels of type {y.dtype}. Speech needs text, and the other kinds numbers.")
    if kind == "embedding" and y.size == len(y):
        raise ValueError(f"{path} has one number as each label. An embedding needs each example's enrolled vector.")
    entries = [Entry(path, f"{pair[0]}[{row}]", row) for row in range(len(x))]
    return ArrayData(entries, [f"Read {pair[0]} and {pair[1]} as they are stored."], classes, kind=kind, x=x, y=y)


def _kind(x: np.ndarray, y: np.ndarray, path: Path) -> str:
    fits = {
        "speech": y.dtype.kind in "SU",
        "classification": y.ndim <= 2 and y.dtype.kind not in "SU",
        "segmentation": y.ndim >= 3 and y.shape[1:3] == x.shape[1:3],
        "pose": y.ndim == 3 and y.shape[-1] in (3, 4),
        "detection": y.ndim == 3 and y.shape[-1] in (5, 6),
    }
    if sum(fits.values()) != 1:
        raise ValueError(f"The shapes {x.shape} and {y.shape} in {path} do not show the kind of labels. Pass kind=.")
    return max(fits, key=fits.__getitem__)
