"""A table whose rows are the examples themselves: a CSV as spreadsheets save it, or columns in memory."""

import collections
import io
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfadv.data import sources, tables
from tfadv.data.classes import plain_name, read_classes
from tfadv.io.files import printable_errors

_LABELS = ("label", "target", "class", "y")
_TRUTHS = {"false": False, "true": True}
_HEAD = 2**16  # The separator and the header are looked for in this many characters.
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?(inf|nan)", re.IGNORECASE)


@printable_errors()
def read_columns(
    path: str | os.PathLike[str], label: str | None = None, *, classes: Any = None, inputs: Collection[str] = ()
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Reads a CSV with a header and one example in each row. It returns `(columns, labels)` for `evaluate`.

    Args:
        label: the column of labels. By default it is the one named label, target, class or y, or else the only one
            that is not among `inputs`.
        classes: the model's class names in its order, or a file of them, if the labels are text.
        inputs: the names of the model's inputs, or their specs by name. Those that take text get cells as they are.
    """
    source = Path(path).expanduser()
    try:
        text = sources.read_text(source)
    except OSError as error:
        raise ValueError(f"{source} cannot be read: {error.strerror}.") from error
    separator, header_line, header = _header(text[:_HEAD], source)
    lines, cells = [], [[] for _ in header]  # type: ignore[var-annotated]
    for line, row in tables.rows(io.StringIO(text, newline=""), separator, source):
        if line <= header_line or row[: len(header)] == header:
            continue
        if len(row) < len(header) or any(row[len(header) :]):
            raise ValueError(f"{source}, line {line} has {len(row)} cells, and the header has {len(header)}.")
        if len(lines) == sources.MAX_EXAMPLES:
            raise ValueError(f"{source} has more than {sources.MAX_EXAMPLES:,} rows, which is the limit.")
        lines.append(line)
        for column, cell in zip(cells, row, strict=False):
            column.append(cell)
    if not lines:
        raise ValueError(f"{source} has no rows under its header.")
    specs = inputs if isinstance(inputs, Mapping) else {}
    texts = {plain_name(name) for name, spec in specs.items() if spec is not None and spec.dtype == "string"}
    # A column without a title is the index that pandas writes.
    titled = {name: column for name, column in zip(header, cells, strict=True) if name}
    columns = {
        name: np.array(column) if plain_name(name) in texts else _parsed(name, column, lines, separator, source)
        for name, column in titled.items()
    }
    _refuse_points_for_thousands(
        {name: titled[name] for name in columns if columns[name].dtype == float}, lines, source
    )
    label = _label_column(list(columns), label, inputs, source)
    return columns, _labels(label, columns.pop(label), classes, source)


def as_column(name: str, values: Any, is_text: bool | None = None) -> np.ndarray:
    """An array of numbers or of UTF-8 bytes. `is_text` says which the model needs, if that is known."""
    values = np.asarray(values)
    if values.dtype == object:  # This is how pandas holds text, and numbers that may be missing.
        items = values.ravel().tolist()
        if len({isinstance(item, str | bytes) for item in items}) > 1:
            row = next(row for row, item in enumerate(items) if not isinstance(item, str | bytes))
            raise ValueError(f"The column {name!r} holds text, but has {items[row]!r} in row {row}.")
        values = np.array(items).reshape(values.shape)
    if values.dtype.kind not in "biufSU" or not values.ndim:
        raise ValueError(f"The column {name!r} must hold numbers or text, one for each row, and not {values.dtype}.")
    if is_text is False and values.dtype.kind in "SU":
        texts = values.astype(str).ravel().tolist()
        if wrong := [text for text in texts if not _NUMBER.fullmatch(text)]:
            raise ValueError(f"The model needs numbers in {name!r}, but that holds {wrong[0]!r}.")
        return _numbers(texts).reshape(values.shape)
    values = values.astype(str) if is_text and values.dtype.kind not in "SU" else values
    return np.strings.encode(values) if values.dtype.kind == "U" else values


def _header(head: str, source: Path) -> tuple[str, int, list[str]]:
    """The separator is the one that splits most rows into equally many cells. The header is the first full such row."""
    best: tuple[Any, ...] = (0, 0, "", [])
    for separator in ";\t|,":  # A comma comes last, since it may also mark decimals.
        try:
            found = list(tables.rows(io.StringIO(head, newline=""), separator, source))[:200]
        except ValueError:
            continue
        for width, count in collections.Counter(len(row) for _, row in found if len(row) > 1).most_common(1):
            best = (count, width, separator, found) if count > best[0] else best
    _, width, separator, found = best
    full = [(line, row) for line, row in found if len(row) == width]
    most = max((sum(map(bool, row)) for _, row in full), default=0)
    line, header = next(((line, row) for line, row in full if sum(map(bool, row)) >= max(most - 1, 2)), (0, []))
    while header and not header[-1]:
        header = header[:-1]
    if not header or all(_NUMBER.fullmatch(cell.replace(",", ".")) for cell in header if cell):
        raise ValueError(f"{source} needs a header row that names its columns, and at least two of them.")
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise ValueError(f"{source} has several columns named {twice[0]!r}. Keep one.")
    return separator, line, header


def _parsed(name: str, cells: list[str], lines: list[int], separator: str, source: Path) -> np.ndarray:
    """Truth values, integers, floats or text. An empty cell among numbers is NaN."""
    if all(cell.lower() in _TRUTHS for cell in cells):
        return np.array([_TRUTHS[cell.lower()] for cell in cells])
    is_number = [bool(_NUMBER.fullmatch(cell if separator == "," else cell.replace(",", "."))) for cell in cells]
    filled = [cell for cell in cells if cell]
    if any(re.fullmatch(r"0\d+", cell) for cell in filled) or sum(is_number) <= len(filled) / 2:
        return np.array(cells)  # A code such as 01234 keeps its zeros.
    # In 1,234 or 1.234 the mark may stand for thousands, unless other cells of the column show what it means.
    with_comma = [cell for cell in filled if "," in cell]
    is_unclear = all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell) for cell in with_comma) or any(
        "." in cell for cell in filled
    )
    wrong = [cell for cell, fits in zip(cells, is_number, strict=True) if cell and not fits] or with_comma * is_unclear
    if wrong and not re.search(r"[a-z]", wrong[0], re.IGNORECASE):
        raise ValueError(
            f"{source}, line {lines[cells.index(wrong[0])]}: {wrong[0]!r} in {name} is no plain number. Save numbers "
            "with a decimal point, and without signs for thousands or units."
        )
    return np.array(cells) if wrong else _numbers([cell.replace(",", ".") or "nan" for cell in cells])


def _refuse_points_for_thousands(numbers: Mapping[str, list[str]], lines: list[int], source: Path) -> None:
    """Where some column has decimal commas, the 1.500 of another one probably means 1500."""
    if not any("," in cell for cells in numbers.values() for cell in cells):
        return
    for name, cells in numbers.items():
        with_point = [cell for cell in cells if "." in cell]
        if with_point and all(re.fullmatch(r"[+-]?[1-9]\d{0,2}\.\d{3}", cell) for cell in with_point):
            raise ValueError(
                f"{source}, line {lines[cells.index(with_point[0])]}: the point in {with_point[0]!r} in {name} may "
                "stand for thousands, as other columns have decimal commas. Save numbers without signs for thousands."
            )


def _numbers(texts: list[str]) -> np.ndarray:
    is_whole = all(re.fullmatch(r"[+-]?\d{1,18}", text) for text in texts)
    return np.array(texts).astype(np.int64 if is_whole else np.float64)


def _label_column(names: list[str], label: str | None, inputs: Collection[str], source: Path) -> str:
    wanted, taken = _LABELS if label is None else (plain_name(label),), set(map(plain_name, inputs))
    found = [name for name in names if plain_name(name) in wanted and (label or plain_name(name) not in taken)]
    if not found and label is None:
        found = [name for name in names if plain_name(name) not in taken]
    if len(found) != 1:
        advice = "Name it 'label', or give label= to tfadv.data.read_columns, or --label-column to the command"
        problem = f"has no column {label!r}" if label else f"does not say which column holds the labels. {advice}"
        raise ValueError(f"{source} {problem}. It has {sources.listed(names)}.")
    return found[0]


def _labels(name: str, values: np.ndarray, classes: Any, source: Path) -> np.ndarray:
    if values.dtype.kind != "U":
        if np.isnan(values).any():
            raise ValueError(f"{source} has no label in the column {name!r} for example {np.argmax(np.isnan(values))}.")
        return values
    known = read_classes(classes)
    indices = {plain_name(one): index for index, one in enumerate(known if isinstance(known, list) else ["no", "yes"])}
    if wrong := [value for value in set(values.tolist()) if plain_name(value) not in indices]:
        raise ValueError(
            f"{source} has the label {min(wrong)!r}. Give the model's class names in its order, with class_names=, or "
            "--classes to the command."
        )
    return np.array([indices[plain_name(value)] for value in values.tolist()])
