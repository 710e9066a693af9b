"""Which of the model's class indices each class in the files stands for."""

import collections
import dataclasses
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tfadv.data.sources import listed, read_text

MAX_CLASSES = 1_000_000

type Classes = list[str] | str | None  # The names in the model's order, "ids", "order", or None if not given.

_GIVE_NAMES = "Pass the model's class names, in its order, as classes="


class AmbiguousClassesError(ValueError):
    """The files allow more than one mapping."""


class ClassMap(NamedTuple):
    """The model's index for each of the files' classes, the names by index, and a note for the user."""

    indices: dict[str, int]
    names: list[str] | None
    note: str


def read_classes(classes: Iterable[str] | Mapping[str, int] | str | os.PathLike[str] | None) -> Classes:
    """Reads the `classes=` argument."""
    if classes is None or (isinstance(classes, str) and classes in ("ids", "order")):
        return classes
    if isinstance(classes, str | os.PathLike):
        if not os.path.isfile(classes):
            raise ValueError(f'classes={str(classes)!r} is neither a file of class names, nor "ids" or "order".')
        names = [line.strip() for line in read_text(Path(classes)).strip().splitlines()]
        if "" in names:  # The line may be a slip or an unnamed class, and a wrong guess shifts the classes after it.
            raise ValueError(f"{classes} has an empty line after class {names.index('') - 1}. Remove it, or name it.")
    elif isinstance(classes, Mapping):  # Keras's `class_indices` has this form.
        if set(classes.values()) != set(range(len(classes))):
            raise ValueError("classes= as a dictionary must map each name to an index, from 0 and without gaps.")
        names = sorted(classes, key=classes.__getitem__)
    elif isinstance(classes, set | frozenset):
        raise ValueError("classes= must be in the model's order, and a set has none.")
    else:
        names = [str(name) for name in classes]
    if not names:
        raise ValueError("classes= names no class.")
    return names


def as_index(label: str) -> int | None:
    """Reads 3 as pandas, spreadsheets and `np.savetxt` write it. "3.000" may be three thousand, and is not read."""
    if re.fullmatch(r"[0-9]\.?[0-9]*[eE]\+0[0-9]", label):
        return int(number) if (number := float(label)).is_integer() else None
    return int(match[1]) if (match := re.fullmatch(r"([0-9]{1,18})([.,](0|00|0{4,}))?", label)) else None


def check_count(classes: Classes, count: int | None, spare: int = 0) -> None:
    """Checks that the names fit the model's `count` classes, with at most `spare` names left over."""
    if isinstance(classes, list) and count is not None and not count <= len(classes) <= count + spare:
        raise ValueError(f"classes= has {len(classes)} names ({listed(classes)}), but the model has {count} classes.")


@dataclasses.dataclass(frozen=True)
class Numbering:
    """The classes of a data set.

    Attributes:
        source: `"folders"`, `"table"` or `"categories"`, which differ in what a number is likely to mean.
        names: each class's name by its key, in the order that `classes="order"` stands for. A key that is a number
            is what `classes="ids"` stands for.
        used: the keys that have examples, each with a place where it occurs.
    """

    source: str
    names: dict[str, str]
    used: dict[str, str]

    def resolve(self, classes: Classes, count: int | None) -> ClassMap:
        """Maps the classes for a model that has `count` of them."""
        check_count(classes, count)
        return self._resolve(classes or self._choose(count), count)

    def _choose(self, count: int | None) -> str:
        """Returns "ids" or "order", if only one of them fits the model or both give the same indices."""
        ids = [index for key in self.names if (index := as_index(key)) is not None]
        if len(ids) < len(self.names):
            return "order"
        # Category ids must end at the model's last class: a few of COCO's ids would fit 80 classes, but off by one.
        ids_fit = count is not None and (count == max(ids) + 1 if self.source == "categories" else count > max(ids))
        if self.source == "folders" and count and ids_fit:
            self._check_keras_order(count)
        if self.source == "table" or ids == list(range(len(ids))):
            return "ids"
        if ids_fit != (count == len(ids)):
            return "ids" if ids_fit else "order"
        order = "in order of id" if self.source == "categories" else "alphabetically, as Keras's loader does"
        model = "" if count is None else f", and the model has {count} classes"
        raise AmbiguousClassesError(
            f"The {len(ids)} {self.source} are numbered {listed(self.names)}{model}. Pass "
            f'classes="ids" if these numbers are the model\'s class indices, classes="order" if it counts the '
            f"{self.source} from 0 {order}, or else the model's class names in its order."
        )

    def _check_keras_order(self, count: int) -> None:
        """Refuses folder numbers that Keras's loader would have given other indices, had it seen all classes."""
        width = min(map(len, self.names)) if any(re.match(r"0\d", key) for key in self.names) else 1
        order = sorted(range(count), key=lambda number: f"{number:0{width}}")
        numbers = {as_index(key) for key in self.used}
        if moved := [number for index, number in enumerate(order) if number != index and number in numbers]:
            raise AmbiguousClassesError(
                f"The folders are numbered {listed(self.names)}. Keras sorts the numbers of {count} folders as text, "
                f'which gives {moved[0]} another index. Pass classes="ids" if the numbers are the model\'s indices, or '
                f'else the training folders in its order, such as {listed(order, 4)} (classes="order" if all are here).'
            )

    def _resolve(self, classes: list[str] | str, count: int | None) -> ClassMap:
        names: list[str] | None
        if isinstance(classes, list):
            index, names, how = self._by_name(classes), classes, "as classes= lists them"
        elif classes == "ids":
            index, names, how = self._by_id(count), None, "by their own numbers"
            if self.source == "categories":
                named = {as_index(key): name for key, name in self.names.items()}
                names = [named.get(i, str(i)) for i in range(count or max(index.values(), default=0) + 1)]
        else:
            index, names = {key: i for i, key in enumerate(self.names)}, list(self.names.values())
            how = "in order of id" if self.source == "categories" else "in sorted order"
            if count not in (None, len(names)) or (len(names) < 2 and self.source != "categories"):
                model = f"the model has {count}" if count else "a classifier has two or more"
                raise ValueError(f"The data has {len(names)} classes ({listed(names)}), but {model}. {_GIVE_NAMES}.")
        pairs = [f"{self.names[key]} = {i}" for key, i in sorted(index.items(), key=lambda pair: pair[1])]
        what = "Labels" if self.source == "table" else self.source.capitalize()
        return ClassMap(index, names, f"{what} map to classes {how}: {listed(pairs, 20)}.")

    def _by_id(self, count: int | None) -> dict[str, int]:
        index = {}
        for key in self.used:
            if (number := as_index(key)) is None:
                raise ValueError(f"{self.used[key]}: {key!r} is not a class index. {_GIVE_NAMES}.")
            if number >= (count or MAX_CLASSES):
                hint = ' If the labels count from 1 and every class occurs, pass classes="order".' * (number == count)
                raise ValueError(f"{self.used[key]}: class {key} is outside 0..{(count or MAX_CLASSES) - 1}.{hint}")
            index[key] = number
        return index

    def _by_name(self, classes: Sequence[str]) -> dict[str, int]:
        exact, loose, synsets = (collections.defaultdict[str, list[int]](list) for _ in range(3))
        for i, name in enumerate(classes):
            exact[name].append(i)
            loose[plain_name(name)].append(i)
            if synset := re.match(r"n\d{8}\b", name):  # ImageNet's lists have "n01440764 tench, Tinca tinca".
                synsets[synset[0]].append(i)
        names = {key: self.names[key] for key in self.used}
        found = {key: exact[name] or loose[plain_name(name)] or synsets[name] for key, name in names.items()}
        numbered = all(as_index(name) is not None for name in names.values())
        if numbered and not all(found.values()) and any(as_index(name) is None for name in classes):
            if self.source == "folders":
                self._check_keras_order(len(classes))
            return self._by_id(len(classes))
        for key, places in found.items():
            if len(places) != 1:
                problem = f"is listed {len(places)} times in" if places else "is not in"
                raise ValueError(f"{self.used[key]}: the class {names[key]!r} {problem} classes= ({listed(classes)}).")
        return {key: places[0] for key, places in found.items()}


def plain_name(name: str) -> str:
    """The form in which names are compared."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()).rstrip(".")
