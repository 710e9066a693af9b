"""What every data set has in common: a list of entries that are decoded one at a time."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from PIL import Image

from tfadv.data.classes import AmbiguousClassesError, Classes, ClassMap, Numbering
from tfadv.data.sources import MAX_EXAMPLES
from tfadv.io import audio, images
from tfadv.io.files import printable_errors
from tfadv.io.terminal import printable

type Shape = Sequence[int | None]


class Example(NamedTuple):
    """One decoded example: its name, its input as a model takes it, and its label as the task reads it."""

    name: str
    x: np.ndarray
    label: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    """One example, not yet decoded.

    Attributes:
        path: the file that holds the input.
        name: unique, relative to the data set, with forward slashes.
        label: as the layout has it, such as a class name or a mask's path. `Dataset.load` gives the model's form.
    """

    path: Path
    name: str
    label: Any


def shuffled(entries: Iterable[Entry], source: Path) -> list[Entry]:
    """Orders by a hash of the name, so that the first few are a fair sample, and the same on every machine."""
    entries = list(entries)
    if not entries:
        raise ValueError(f"{source} holds no examples.")
    if len(entries) > MAX_EXAMPLES:
        raise ValueError(f"{source} holds {len(entries):,} examples, and the limit is {MAX_EXAMPLES:,}.")
    return sorted(entries, key=lambda entry: hashlib.sha256(entry.name.encode(errors="replace")).digest())


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Labelled examples, decoded as they are asked for. It can be iterated any number of times.

    Attributes:
        kind: one of `KINDS`.
        entries: the examples, in the order of iteration.
        remarks: the notes that do not depend on the model.
        classes: the caller's `classes=`.
        numbering: the classes that the files name, if they name any.
        sample_rate: what audio is resampled to; `None` for images.
    """

    entries: list[Entry]
    remarks: Sequence[str] = ()
    classes: Classes = None
    numbering: Numbering | None = None
    sample_rate: int | None = None
    input_shape: Shape | None = None
    class_count: int | None = None

    kind: ClassVar[str]

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Example]:
        return map(self.load, self.entries)

    def __repr__(self) -> str:
        return f"<{self.kind} data set of {len(self)} examples>"

    @printable_errors()
    def load(self, entry: Entry) -> Example:
        """Raises `ValueError`, with the file's name, if it cannot be read."""
        return Example(entry.name, *self._decode(entry))

    @property
    def holds_images(self) -> bool:
        return self.sample_rate is None

    @printable_errors()
    def for_model(self, input_shape: Shape | None, classes: int | None) -> Self:
        """Returns the data set as a model takes it, and checks that the classes fit.

        Args:
            input_shape: without the batch axis. `None` stands for a free axis, or for an unknown shape.
            classes: the model's number of classes or joints, if known. One output of a classifier or a segmentation
                model means two classes.
        """
        if classes == 1 and self.kind in ("classification", "segmentation"):
            classes = 2
        shape = None if input_shape is None else tuple(input_shape)
        fitted = dataclasses.replace(self, input_shape=shape, class_count=classes)
        fitted._check()
        return fitted

    @property
    def value_range(self) -> tuple[int, int] | None:
        """That of the decoded inputs; `None` for arrays, which do not tell."""
        return (-1, 1) if self.sample_rate else (0, 255)

    @property
    @printable_errors()
    def class_names(self) -> list[str] | None:
        """By the model's class index. `None` if the data has no names, or if only `for_model` can settle them."""
        if self.numbering is None:
            return None if self.classes is None or isinstance(self.classes, str) else self.classes[: self.class_count]
        try:
            return self._class_map.names
        except AmbiguousClassesError:
            return None

    @property
    @printable_errors()
    def notes(self) -> list[str]:
        """The choices that were made in reading, to be shown to the user."""
        try:
            mapping = [self._class_map.note] if self.numbering else []
        except AmbiguousClassesError as error:
            mapping = [str(error)]
        return [printable(note) for note in (*mapping, *self.remarks, *self._conversions())]

    def _decode(self, entry: Entry) -> tuple[np.ndarray, Any]:
        """Returns the input and the label, which is a class index if the files name classes."""
        return self._read_input(entry.path), self._class_map.indices[entry.label] if self.numbering else entry.label

    @functools.cached_property
    def _class_map(self) -> ClassMap:
        assert self.numbering is not None
        return self.numbering.resolve(self.classes, self.class_count)

    def _check(self) -> None:
        if self.numbering:
            self.numbering.resolve(self.classes, self.class_count)
        shape = self.input_shape
        if shape is None:
            return
        if self.sample_rate:
            if len(shape) not in (1, 2) or shape[1:] not in ((), (1,)):
                raise ValueError(
                    f"Audio files give waveforms (samples,), but the model takes {shape}. "
                    "Compute its features inside the model, or pass arrays."
                )
        elif len(shape) not in (2, 3) or shape[2:] not in ((), (None,), (1,), (3,)):
            raise ValueError(
                f"Image files give (height, width, 1 or 3), but the model takes {shape}. "
                "Put a Reshape or Permute layer in front of it, or pass arrays."
            )

    def _conversions(self) -> list[str]:
        if self.sample_rate:
            length = (self.input_shape or (None,))[0]
            fixed = f", and brought to {length} samples" if length else ""
            return [f"Audio is read as mono at {self.sample_rate} Hz{fixed}."]
        height, width = self._size
        notes = ["Colour images are converted to grey."] if self._is_grey else []
        if height or width:
            notes.append(
                f"Images of another size are resized to {height or 'their own height'} x {width or 'their own width'} "
                "(bilinear, without cropping), and epsilon applies at that size."
            )
        return notes

    @property
    def _size(self) -> Shape:
        return (self.input_shape or (None, None))[:2]

    @property
    def _is_grey(self) -> bool:
        return self.input_shape is not None and self.input_shape[2:] in ((), (1,))

    def _read_input(self, path: Path) -> np.ndarray:
        if not self.sample_rate:
            return self._fit(read_named(images.read_image, path).pixels)
        try:
            waveform = audio.read_audio(path, self.sample_rate)
        except OSError as error:
            raise ValueError(f"{path} cannot be read: {error.strerror}.") from error
        length, *channel = self.input_shape or (None,)
        if length and length < len(waveform) and self.kind == "speech":
            raise ValueError(f"{path} has {len(waveform)} samples, and the model takes {length}. Split the clip.")
        if length:
            waveform = np.pad(waveform[:length], (0, max(0, length - len(waveform))))
        return waveform[:, None] if channel else waveform

    def _fit(self, pixels: np.ndarray) -> np.ndarray:
        image = images.to_pillow(pixels).convert("L" if self._is_grey else "RGB")
        height, width = self._size
        fitted = np.array(image.resize((width or image.width, height or image.height), Image.Resampling.BILINEAR))
        return fitted if len(self.input_shape or ()) == 2 else np.atleast_3d(fitted)


def read_named[T](read: Callable[[Path], T], path: Path) -> T:
    """Calls a reader of `tfadv.io.images`, and puts the file's name in its error."""
    try:
        return read(path)
    except ValueError as error:
        raise ValueError(f"{path} cannot be read: {error}.") from error


def label_orientation(picture: images.Picture, size: Shape | None, path: Path, labels: object) -> int:
    """Returns the EXIF orientation that labels made for an image of `size` still need; 1 if they are upright."""
    upright = picture.pixels.shape[:2]
    if picture.orientation > 1 and (size is None or picture.orientation < 5 or upright[0] == upright[1]):
        raise ValueError(
            f"{path} has an EXIF rotation, and {labels} does not show whether the labels were made before or after "
            "it. Save the image without the EXIF tag, turned as it was when it was labelled."
        )
    if size is None or tuple(size) == upright:
        return 1
    if picture.orientation >= 5 and tuple(size) == upright[::-1]:
        return picture.orientation
    raise ValueError(
        f"{path} is {upright[1]} wide and {upright[0]} high, but {labels} has {size[1]} and {size[0]}. "
        "Use the images that the labels were made on."
    )
