"""Images with masks, and the layout of two folders with matching names."""

import collections
import functools
import re
from pathlib import Path
from typing import override

import numpy as np

from tfadv.data import sources
from tfadv.data.classes import Classes, check_count
from tfadv.data.dataset import Dataset, Entry, label_orientation, read_named, shuffled
from tfadv.io import images

MASK_FOLDERS = ("masks", "mask", "labels", "label", "annotations", "gt", "segmentationclass", "segmentations")

# Without these endings, a mask has the name of its image. Only Cityscapes puts an ending on its images.
_MASK_ENDING = re.compile(r"[_.-](mask|label|labels|gt|seg|segmentation|l|gt(fine|coarse)_labeltrainids)$")
_IMAGE_ENDING = "_leftimg8bit"


class SegmentationData(Dataset):
    """An entry's label is the path of its mask."""

    kind = "segmentation"

    @override
    def _decode(self, entry: Entry) -> tuple[np.ndarray, np.ndarray]:
        picture, stored = read_named(images.read_image, entry.path), read_named(images.read_mask, entry.label)
        mask = self._indices(stored, entry.label)
        if stored.orientation == picture.orientation:  # Both files were turned alike, so only their sizes are checked.
            picture = images.Picture(picture.pixels)
        if (orientation := label_orientation(picture, mask.shape, entry.path, entry.label)) > 1:
            mask = images.turn(mask, orientation)
        x = self._fit(picture.pixels)
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(mask.shape, x.shape[:2], strict=True)
        )
        return x, mask[np.ix_(rows, columns)]

    def _indices(self, stored: images.Mask, path: Path) -> np.ndarray:
        mask = stored.values
        for index, colour in stored.colours.items():
            if (known := self._colours.setdefault(index, colour)) != colour:
                raise ValueError(
                    f"{path} gives the palette index {index} the colour {colour}, and another mask gives it {known}. "
                    "Save all masks with one palette, or as grey class indices."
                )
        if self._white:
            return mask // self._white
        # One value beyond the classes may mark pixels to ignore, and the task checks that it does.
        if self.class_count and len(beyond := np.unique(mask[(mask < 0) | (mask >= self.class_count)])) > 1:
            raise ValueError(
                f"{path} holds the values {sources.listed(beyond)}, but the model's classes are "
                f"0..{self.class_count - 1}. Masks must hold class indices, with no smoothed edges."
            )
        return mask

    @functools.cached_property
    def _colours(self) -> dict[int, list[int]]:
        """The colour of each palette index in the masks that were read so far."""
        return {}

    @functools.cached_property
    def _white(self) -> int | None:
        """The foreground's value if all masks are black and white. If any mask holds 1, then 255 means void."""
        if self.class_count != 2:
            return None
        values: set[int] = set()
        for entry in self.entries:
            values.update(np.unique(read_named(images.read_mask, entry.label).values).tolist())
            if not (values <= {0, 255} or values <= {0, 65535}):
                return None
        return max(values) or None

    @override
    def _check(self) -> None:
        super()._check()
        check_count(self.classes, self.class_count, spare=1)  # The last name may be that of the pixels to ignore.

    @override
    def _conversions(self) -> list[str]:
        note = f"The masks hold only 0 and {self._white}, so {self._white} is read as class 1."
        return super()._conversions() + ([note] if self._white else [])


def read_voc_list(source: Path, folder: Path | None, classes: Classes) -> Dataset:
    """Reads the images that one of Pascal VOC's `ImageSets/Segmentation/*.txt` names, and their masks."""
    voc = source.parents[2]
    lines = enumerate(sources.read_text(source).splitlines(), 1)
    rows = [(line.strip(), f"{source}, line {number}") for number, line in lines if line.strip()]
    files = sources.locate(rows, source, voc / "JPEGImages" if folder in (None, voc) else folder)[0]
    masks = sources.locate(rows, source, voc / "SegmentationClass")[0]
    entries = {Entry(path, name, mask) for (path, name), (mask, _) in zip(files, masks, strict=True)}
    return SegmentationData(shuffled(entries, source), [f"The images are those in {source.name}."], classes)


def read_mask_folders(root: Path, image_folder: Path, mask_folder: Path, classes: Classes) -> Dataset:
    """Pairs each image with the mask of its name. Examples are named from `root`."""
    if image_folder.samefile(mask_folder):
        raise ValueError(f"The masks must be in another folder than the images, {image_folder}.")
    inputs, outputs = sources.all_files(image_folder), sources.all_files(mask_folder)
    if mask_folder.is_relative_to(image_folder):
        inputs = [path for path in inputs if not path.is_relative_to(mask_folder)]
    elif image_folder.is_relative_to(mask_folder):
        outputs = [path for path in outputs if not path.is_relative_to(image_folder)]
    exact, shortened = collections.defaultdict(list), collections.defaultdict(list)
    for path in filter(_is_image, outputs):
        exact[key := _stem(path, mask_folder)].append(path)
        shortened[_MASK_ENDING.sub("", key)].append(path)
    entries: dict[Path, Entry] = {}
    for path in filter(_is_image, inputs):
        key = _stem(path, image_folder)
        masks = exact[key] or shortened[key.removesuffix(_IMAGE_ENDING)] or exact[key + sources.suffix(path)]
        if not masks:
            hint = "For Pascal VOC, pass a list from ImageSets/Segmentation as labels=, or list the pairs in a CSV."
            if key.endswith(_IMAGE_ENDING):
                hint = "Cityscapes needs the *_labelTrainIds.png files that its csCreateTrainIdLabelImgs writes."
            raise ValueError(f"{path} has no mask of the same name in {mask_folder}. {hint}")
        if len(masks) > 1:
            raise ValueError(f"{path} has several masks: {sources.listed(mask.name for mask in masks)}. Keep one.")
        entry = Entry(path, sources.relative_name(path, root), masks[0])
        if (other := entries.setdefault(masks[0], entry)) is not entry:
            raise ValueError(f"{other.path} and {path} would share the mask {masks[0]}. Rename or remove one.")
    unused = {*inputs, *outputs} - {*entries, *(entry.path for entry in entries.values())}
    notes = sources.passed_over("as they are no part of an image and mask pair", unused, root)
    return SegmentationData(shuffled(entries.values(), image_folder), notes, classes)


def _is_image(path: Path) -> bool:
    return sources.suffix(path) in images.SUFFIXES


def _stem(path: Path, folder: Path) -> str:
    return sources.relative_name(path.with_suffix(""), folder).casefold()
