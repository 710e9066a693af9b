"""COCO JSON, with boxes or with keypoints."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, override

import numpy as np

from tfadv.data import sources
from tfadv.data.classes import Classes, Numbering, as_index
from tfadv.data.dataset import Dataset, Entry, label_orientation, read_named, shuffled
from tfadv.io.images import read_image, to_pillow

MARGIN = 1.25  # A person's crop is this many times their box, as in the training of top-down pose models.

type Record = tuple[str, dict[str, Any]]  # An object of the JSON, after its place there for messages.


class Boxes(NamedTuple):
    """One image's annotations."""

    size: tuple[int, int] | None  # The image's height and width, as the JSON has them.
    corners: np.ndarray  # (boxes, 2, 2)
    categories: list[str]
    crowds: list[bool]


class Person(NamedTuple):
    """One annotation with keypoints."""

    size: tuple[int, int] | None
    corners: np.ndarray | None  # (2, 2); `None` stands for the whole image.
    joints: np.ndarray  # (joints, 3)


class DetectionData(Dataset):
    """An entry's label is `Boxes`."""

    kind = "detection"

    @override
    def _decode(self, entry: Entry) -> tuple[np.ndarray, np.ndarray]:
        pixels, corners = _upright(entry, entry.label.corners)
        x, index = self._fit(pixels), self._class_map.indices
        corners = corners * _extent(x) / _extent(pixels)
        classes = [index[category] for category in entry.label.categories]
        columns = [corners.min(1), corners.max(1), classes, entry.label.crowds]
        return x, np.column_stack(columns).astype(np.float32)


class PoseData(Dataset):
    """An entry's label is a `Person`."""

    kind = "pose"

    @override
    def _decode(self, entry: Entry) -> tuple[np.ndarray, np.ndarray]:
        _, corners, joints = entry.label
        pixels, points = _upright(entry, joints[:, :2] if corners is None else np.vstack([joints[:, :2], corners]))
        places, labelled = points[: len(joints)], joints[:, 2:] > 0
        if corners is not None:
            pixels, origin = self._crop(pixels, np.vstack([points[-2:], places[labelled[:, 0]]]))
            places = places - origin
        x = self._fit(pixels)
        if corners is not None or x.shape[:2] != pixels.shape[:2]:
            places = np.where(labelled, places * _extent(x) / _extent(pixels), joints[:, :2])
        return x, np.hstack([places, joints[:, 2:]]).astype(np.float32)

    def _crop(self, pixels: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the part around `points`, in the model's proportions, and its corner. Beyond the image is black."""
        points = np.clip(points, 0, _extent(pixels))
        centre, extent = (points.min(0) + points.max(0)) / 2, np.maximum(MARGIN * np.ptp(points, axis=0), 2)
        if (centre - extent / 2 <= 0).all() and (centre + extent / 2 >= _extent(pixels)).all():
            return pixels, np.zeros(2)
        if all(self._size):
            wanted = np.array(self._size[::-1])
            extent = wanted * (extent / wanted).max()
        box = np.rint([centre - extent / 2, centre + extent / 2]).astype(int)
        return np.atleast_3d(np.asarray(to_pillow(pixels).crop(tuple(box.ravel().tolist())))), box[0]

    @override
    def _check(self) -> None:
        super()._check()
        if self.class_count not in (None, joints := len(self.entries[0].label.joints)):
            raise ValueError(f"The data has {joints} joints, but the model has {self.class_count}.")


def _extent(pixels: np.ndarray) -> np.ndarray:
    return np.array(pixels.shape[1::-1])


def _upright(entry: Entry, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    picture = read_named(read_image, entry.path)
    orientation = label_orientation(picture, entry.label.size, entry.path, "the JSON")
    if orientation > 1:  # A quarter turn swaps x and y, and mirrors some of them.
        mirrored = [orientation in (6, 7), orientation in (7, 8)]
        points = np.where(mirrored, _extent(picture.pixels) - points[..., ::-1], points[..., ::-1])
    return picture.pixels, points


def kind_of(path: Path) -> str | None:
    """What a JSON file that was merely found in the folder seems to hold, without the cost of parsing it."""
    text = sources.read_bytes(path).replace(b"\0", b"")
    if not all(key in text for key in (b'"images"', b'"annotations"', b'"categories"')):
        return None
    return "pose" if b'"keypoints"' in text else "detection"


def read_coco(source: Path, folder: Path | None, kind: str | None, classes: Classes) -> Dataset:
    """Reads people if the file has keypoints and `kind` allows it, and else boxes."""
    try:
        coco = json.loads(sources.read_bytes(source))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{source} is not valid JSON: {error}.") from error
    for key in ("images", "annotations", "categories"):
        if not isinstance(coco, dict) or not isinstance(coco.get(key), list):
            raise ValueError(f"{source} is not COCO JSON: it has no list named {key!r}.")
    images, categories = (_by_id(coco, key, source) for key in ("images", "categories"))
    annotations: dict[str, list[Record]] = {key: [] for key in images}
    for i, item in enumerate(coco["annotations"]):
        with _reading(where := f"{source}, annotations[{i}]"):
            for key, known in (("image_id", images), ("category_id", categories)):
                if _id(item[key]) not in known:
                    raise ValueError(f"the {key} {item[key]!r} is not listed")
            others = annotations[_id(item["image_id"])]
            if "id" not in item or all(item != other for _, other in others[-100:]):  # An exact repeat counts once.
                others.append((where, item))
    if not coco["annotations"]:
        raise ValueError(f"{source} holds no annotated images.")
    rows, sizes = [], []
    for where, item in images.values():
        with _reading(where):
            rows.append((item["file_name"].strip(), where))
            sizes.append(
                (int(item["height"]), int(item["width"])) if item.get("height") and item.get("width") else None
            )
    files, notes = sources.locate(rows, source, folder)
    notes.insert(0, f"Labels come from {source.name}.")
    found: dict[Path, Entry] = {}  # The label of each is still the image's size and its annotations.
    for (path, name), size, records, (_, where) in zip(files, sizes, annotations.values(), rows, strict=True):
        if path in found:
            raise ValueError(f"{where}: {name} is listed under another id too.")
        found[path] = Entry(path, name, (size, records))
    is_pose = kind != "detection" and any(annotation.get("keypoints") for annotation in coco["annotations"])
    return (_read_people if is_pose else _read_boxes)(list(found.values()), categories, source, notes, classes)


@contextlib.contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{where} has no {error}.") from error
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ValueError(f"{where}: {error}.") from error


def _id(value: Any) -> str:
    """Exporters write 7, 7.0 and "7"."""
    return str(value) if (index := as_index(str(value))) is None else str(index)


def _by_id(coco: dict[str, Any], key: str, source: Path) -> dict[str, Record]:
    records: dict[str, Record] = {}
    for i, item in enumerate(coco[key]):
        with _reading(where := f"{source}, {key}[{i}]"):
            if key == "categories" and as_index(_id(item["id"])) is None:
                raise ValueError(f"the id {item['id']!r} is not a whole number")
            if records.setdefault(_id(item["id"]), (where, item))[1] != item:
                raise ValueError(f"another of the {key} has the id {item['id']} too")
    return records


def _corners(annotation: dict[str, Any]) -> np.ndarray:
    box = np.array(annotation["bbox"], float)
    if box.shape != (4,) or not np.isfinite(box).all() or (box[2:] < 0).any():
        raise ValueError(f"bbox must be x, y, width and height, not {annotation['bbox']}")
    return np.array([box[:2], box[:2] + box[2:]])


def _is_crowd(annotation: dict[str, Any]) -> bool:
    return bool(int(annotation.get("iscrowd") or 0))


def _read_boxes(images: list[Entry], categories: dict, source: Path, notes: list[str], classes: Classes) -> Dataset:
    entries = []
    used: dict[str, str] = {}
    for image in images:
        (size, annotations), corners, keys, crowds = image.label, [], [], []
        for where, annotation in annotations:
            with _reading(where):
                corners.append(_corners(annotation))
                crowds.append(_is_crowd(annotation))
            keys.append(_id(annotation["category_id"]))
            used.setdefault(keys[-1], where)
        entries.append(Entry(image.path, image.name, Boxes(size, np.reshape(corners, (-1, 2, 2)), keys, crowds)))
    if all(entry.label.corners.max(initial=0) <= 1.001 for entry in entries):
        raise ValueError(f"The boxes in {source} all lie within 0..1. COCO's are in pixels.")
    names = {key: str(categories[key][1].get("name") or key).strip() for key in sorted(categories, key=int)}
    return DetectionData(shuffled(entries, source), notes, classes, Numbering("categories", names, used))


def _read_people(images: list[Entry], categories: dict, source: Path, notes: list[str], classes: Classes) -> Dataset:
    entries: list[Entry] = []
    used = set()
    for image in images:
        size, annotations = image.label
        for number, (where, annotation) in enumerate(annotations, 1):
            with _reading(where):
                if (person := _person(annotation, size, alone=len(annotations) == 1)) is None:
                    continue
                if entries and len(person.joints) != len(entries[0].label.joints):
                    raise ValueError(f"it has {len(person.joints)} joints, and others {len(entries[0].label.joints)}")
            used.add(_id(annotation["category_id"]))
            entries.append(Entry(image.path, f"{image.name}#{number}" if len(annotations) > 1 else image.name, person))
    entries = shuffled(entries, source)
    skeletons = {tuple(map(str, categories[key][1].get("keypoints") or ())) for key in used}
    if len(skeletons) > 1:
        raise ValueError(f"The categories in {source} have different joints. Keep one of them.")
    names, joints = list(skeletons.pop()), len(entries[0].label.joints)
    if names and len(names) != joints:
        raise ValueError(f"{source} names {len(names)} joints, but its people have {joints}.")
    if isinstance(classes, list):  # The list picks joints, and puts them in the model's order.
        if unknown := [name for name in classes if name not in names]:
            raise ValueError(f"classes= has {sources.listed(unknown)}, but {source} has {sources.listed(names, 40)}.")
        order, names = [names.index(name) for name in classes], classes
        entries = [Entry(e.path, e.name, e.label._replace(joints=e.label.joints[order])) for e in entries]
    if skipped := sum(len(image.label[1]) for image in images) - len(entries):
        notes.append(f"Passed over, as crowds or without labelled joints: {skipped:,} annotations.")
    if any(entry.label.corners is not None for entry in entries):
        notes.append(f"Each person is one example, cropped to {MARGIN} times their box.")
    if names:
        notes.insert(0, f"Joints, in order: {sources.listed(names, 40)}.")
    return PoseData(entries, notes, names or None)


def _person(annotation: dict[str, Any], size: tuple[int, int] | None, alone: bool) -> Person | None:
    joints = np.array(annotation.get("keypoints") or (), float)
    if joints.size % 3:
        raise ValueError("keypoints must be x, y and visibility for each joint")
    joints = joints.reshape(-1, 3)
    labelled = joints[joints[:, 2] > 0, :2]
    if _is_crowd(annotation) or not len(labelled):
        return None
    if not np.isfinite(labelled).all():
        raise ValueError("a labelled joint has no coordinates")
    corners = None
    if annotation.get("bbox"):
        corners = _corners(annotation)
        if size and (corners[0] <= 0).all() and (corners[1] >= size[::-1]).all():
            corners = None
    elif not alone:
        corners = np.array([labelled.min(0), labelled.max(0)])
    return Person(size, corners, np.nan_to_num(joints))
