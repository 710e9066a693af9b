"""What is kept of a window once it has been evaluated: a few numbers for each example, and its worst ones drawn."""

import dataclasses
import io
import json
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

GALLERY = 6

# The subject's number, then as in `Trial.arrays`.
type Key = tuple[int, str, str, str]


@dataclasses.dataclass
class Record:
    """`windows` maps the number of each window's first example to its arrays."""

    windows: dict[int, dict[Key, np.ndarray]] = dataclasses.field(default_factory=dict)
    gallery: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    saved: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    data_digest: str = ""

    def add(self, other: "Record") -> None:
        self.windows.update(other.windows)
        self.gallery = sorted([*self.gallery, *other.gallery], key=lambda item: item["rank"])[:GALLERY]
        self.saved += other.saved

    def has(self, key: Key) -> bool:
        return any(key in arrays for arrays in self.windows.values())

    def joined(self, key: Key, otherwise: Key | None = None) -> np.ndarray:
        """That array of all windows, in the data's order. A window that lacks it gives `otherwise`, or nothing."""
        ordered = (self.windows[start] for start in sorted(self.windows))
        parts = [part for arrays in ordered if (part := arrays.get(key, arrays.get(otherwise or key))) is not None]
        return np.concatenate(parts) if parts else np.zeros(0)

    def to_bytes(self) -> bytes:
        arrays = [([start, *key], array) for start, window in self.windows.items() for key, array in window.items()]
        header = json.dumps([[key for key, _ in arrays], self.gallery, self.saved, self.data_digest])
        np.savez(file := io.BytesIO(), np.frombuffer(header.encode(), np.uint8), *(array for _, array in arrays))
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        with np.load(io.BytesIO(data)) as file:
            header, *arrays = (file[f"arr_{index}"] for index in range(len(file)))
        keys, *rest = json.loads(header.tobytes())
        record = cls({}, *rest)
        for (start, *key), array in zip(keys, arrays, strict=True):
            record.windows.setdefault(start, {})[tuple(key)] = array  # type: ignore[index]
        return record

    @classmethod
    def of_all(cls, records: Iterable["Record"]) -> Self:
        total = cls()
        for record in records:
            total.add(record)
        return total
