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


class Annotation(NamedTuple):
    category: str
    is_crowd: bool
    corners: np.ndarray | None  # (2, 2). A person who has none takes up the whole image.
    joints: np.ndarray | None  # (joints, 3), for pose data.


class Annotated(NamedTuple):
    """An entry's label. For pose it has one annotation."""

    size: tuple[int, int] | None  # The image's height and width, as the JSON has them.
    annotations: list[Any]


class DetectionData(Dataset):
    kind = "detection"

    @override
    def _decode(self, entry: Entry) -> tuple[np.ndarray, np.ndarray]:
        boxes = entry.label.annotations
        pixels, corners = _upright(entry, np.reshape([box.corners for box in boxes], (-1, 2, 2)))
        x = self._fit(pixels)
        corners = corners * _extent(x) / _extent(pixels)
        classes = [self._class_map.indices[box.category] for box in boxes]
        columns = [corners.min(1), corners.max(1), classes, [box.is_crowd for box in boxes]]
        return x, np.column_stack(columns).astype(np.float32)


class PoseData(Dataset):
    kind = "pose"

    @override
    def _decode(self, entry: Entry) -> tuple[np.ndarray, np.ndarray]:
        _, _, corners, joints = entry.label.annotations[0]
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
        if self.class_count not in (None, joints := len(self.entries[0].label.annotations[0].joints)):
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
    rows, labels = [], {}
    for key, (where, item) in images.items():
        with _reading(where):
            rows.append((item["file_name"].strip(), where))
            size = (int(item["height"]), int(item["width"])) if item.get("height") and item.get("width") else None
            labels[key] = Annotated(size, [])
    is_pose = kind != "detection" and any(isinstance(one, dict) and one.get("keypoints") for one in coco["annotations"])
    used: dict[str, str] = {}
    seen: dict[tuple[str, str], Any] = {}
    for i, item in enumerate(coco["annotations"]):
        with _reading(where := f"{source}, annotations[{i}]"):
            image, category = _id(item["image_id"]), _id(item["category_id"])
            if image not in images or category not in categories:
                key = "category_id" if image in images else "image_id"
                raise ValueError(f"the {key} {item[key]!r} is not listed")
            if (first := seen.setdefault((image, item.get("id", where)), item)) is item or first != item:
                labels[image].annotations.append(_annotation(item, is_pose))  # An exact repeat counts once.
            used.setdefault(category, where)
    if not used:
        raise ValueError(f"{source} holds no annotated images.")
    files, notes = sources.locate(rows, source, folder)
    notes.insert(0, f"Labels come from {source.name}.")
    entries: dict[Path, Entry] = {}
    for (path, name), label, (_, where) in zip(files, labels.values(), rows, strict=True):
        if entries.setdefault(path, Entry(path, name, label)).label is not label:
            raise ValueError(f"{where}: {name} is listed under another id too.")
    if is_pose:
        return _read_people(list(entries.values()), categories, source, notes, classes)
    if all(box.corners.max() <= 1.001 for label in labels.values() for box in label.annotations):
        raise ValueError(f"The boxes in {source} all lie within 0..1. COCO's are in pixels.")
    names = {key: str(categories[key][1].get("name") or key).strip() for key in sorted(categories, key=int)}
    return DetectionData(shuffled(entries.values(), source), notes, classes, Numbering("categories", names, used))


@contextlib.contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{where} has no {error}.") from error
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ValueError(f"{where}: {error}.") from error


def _id(value: Any) -> str:
    """Gives one key for 7, 7.0 and "7", all of which exporters write."""
    return str(value) if (index := as_index(str(value))) is None else str(index)


def _by_id(coco: dict[str, Any], key: str, source: Path) -> dict[str, tuple[str, Any]]:
    """The images or the categories by id, each after its place in the file."""
    records: dict[str, tuple[str, Any]] = {}
    for i, item in enumerate(coco[key]):
        with _reading(where := f"{source}, {key}[{i}]"):
            if key == "categories" and as_index(_id(item["id"])) is None:
                raise ValueError(f"the id {item['id']!r} is not a whole number")
            if records.setdefault(_id(item["id"]), (where, item))[1] != item:
                raise ValueError(f"another of the {key} has the id {item['id']} too")
    return records


def _annotation(item: dict[str, Any], is_pose: bool) -> Annotation:
    corners = joints = None
    if not is_pose or item.get("bbox"):
        box = np.array(item["bbox"], float)
        if box.shape != (4,) or not np.isfinite(box).all() or (box[2:] < 0).any():
            raise ValueError(f"bbox must be x, y, width and height, not {item['bbox']}")
        corners = np.array([box[:2], box[:2] + box[2:]])
    if is_pose:
        joints = np.array(item.get("keypoints") or (), float)
        if joints.size % 3 or not np.isfinite((joints := joints.reshape(-1, 3))[joints[:, 2] > 0]).all():
            raise ValueError("keypoints must be x, y and visibility for each joint")
        joints = np.nan_to_num(joints)
    return Annotation(_id(item["category_id"]), bool(int(item.get("iscrowd") or 0)), corners, joints)


def _read_people(images: list[Entry], categories: dict, source: Path, notes: list[str], classes: Classes) -> Dataset:
    """Makes one example of each person who has a labelled joint."""
    entries = []
    for image in images:
        size, people = image.label
        for number, person in enumerate(people, 1):
            if person.is_crowd or not len(labelled := person.joints[person.joints[:, 2] > 0, :2]):
                continue
            if (corners := person.corners) is None and len(people) > 1:
                corners = np.array([labelled.min(0), labelled.max(0)])
            elif corners is not None and size and (corners[0] <= 0).all() and (corners[1] >= size[::-1]).all():
                corners = None
            name = f"{image.name}#{number}" if len(people) > 1 else image.name
            entries.append(Entry(image.path, name, Annotated(size, [person._replace(corners=corners)])))
    entries = shuffled(entries, source)
    people = [entry.label.annotations[0] for entry in entries]
    skeletons = {tuple(map(str, categories[key][1].get("keypoints") or ())) for key in {one.category for one in people}}
    names, counts = list(skeletons.pop()), {len(person.joints) for person in people}
    if skeletons or len(counts) > 1:
        raise ValueError(f"The people in {source} have different sets of joints. Keep those of one set.")
    if names and {len(names)} != counts:
        raise ValueError(f"{source} names {len(names)} joints, but its people have {counts.pop()}.")
    if isinstance(classes, list):  # The list picks joints, and puts them in the model's order.
        if unknown := [name for name in classes if name not in names]:
            raise ValueError(f"classes= has {sources.listed(unknown)}, but {source} has {sources.listed(names, 40)}.")
        order, names = [names.index(name) for name in classes], classes
        for entry, person in zip(entries, people, strict=True):
            entry.label.annotations[0] = person._replace(joints=person.joints[order])
    if skipped := sum(len(image.label.annotations) for image in images) - len(entries):
        notes.append(f"Passed over, as crowds or without labelled joints: {skipped:,} annotations.")
    if any(person.corners is not None for person in people):
        notes.append(f"Each person is one example, cropped to {MARGIN} times their box.")
    if names:
        notes.insert(0, f"Joints, in order: {sources.listed(names, 40)}.")
    return PoseData(entries, notes, names or None)
