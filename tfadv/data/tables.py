"""A CSV of files and their labels, transcripts or masks."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from tfadv.data import sources
from tfadv.data.classes import Classes, Numbering, as_index, plain_name
from tfadv.data.classification import ClassificationData
from tfadv.data.dataset import Dataset, Entry, shuffled
from tfadv.data.segmentation import MASK_FOLDERS, SegmentationData
from tfadv.data.speech import SpeechData
from tfadv.io import audio, images
from tfadv.io.results import MEDIA

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")

# Column titles without case, spaces and punctuation. The first that a table has is used.
_FILES = ["file", "filename", "filepath", "path", "image", "imagepath", "imagefile", "imagename", "img"]
_FILES += ["audio", "audiopath", "audiofilepath", "wav", "wavfilename", "fname", "imageid", "id", "name"]
_TRANSCRIPTS = ["transcript", "transcription", "text", "sentence"]
_LABELS = ["label", "labels", "truelabel", "groundtruth", "labelid", "classid", "classindex"]
_LABELS += ["class", "classname", "category", "mask", "maskpath", "target", "y"]
_TARGETS = _LABELS + _TRANSCRIPTS
_HEAD, _HEAD_ROWS = 2**16, 50  # The table must start within this many characters and rows.


class _Layout(NamedTuple):
    """How a table starts. A table without a header has an empty one, on line 0."""

    separator: str
    header_line: int
    header: list[str]
    first: list[str]  # The cells of the first row that names a file.


def is_table(path: Path, must_name_labels: bool) -> bool:
    """Whether a file that was merely found in the folder lists examples."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        layout = _layout(file.read(_HEAD).replace("\0", ""), path)
    return layout is not None and not (must_name_labels and layout.header and not _has(layout.header, _TARGETS))


def read_table(source: Path, folder: Path | None, kind: str | None, classes: Classes, sample_rate: int) -> Dataset:
    """`folder` is the only place to look for the files, if the caller named one."""
    if (layout := _layout(sources.read_text(source)[:_HEAD], source)) is None:
        raise ValueError(f"{source} needs a column of image or audio files and one of labels, such as 'file,label'.")
    file_column, label_column = _columns(layout, source, kind)
    title = layout.header[label_column] if layout.header else ""
    with source.open(encoding="utf-8-sig", newline="") as lines:
        listed = list(_examples(lines, layout, file_column, label_column, source))
    files, notes = sources.locate([(file, where) for where, file, _ in listed], source, folder)
    notes.insert(0, f"Labels come from {source.name}" + (f", column {title!r}." if title else "."))
    sounds = {sources.suffix(path) in audio.SUFFIXES for path, _ in files}
    if len(sounds) > 1:
        raise ValueError(f"{source} lists both images and audio. Split it.")
    labels: list = [label for _, _, label in listed]
    data: type[Dataset] = ClassificationData
    if any(sounds) and any(labels) and _is_speech(labels, title, source, kind):
        data, labels = SpeechData, [unicodedata.normalize("NFC", " ".join(label.split())) for label in labels]
    elif "" in labels:  # Only a transcript may be empty, which stands for a clip without speech.
        raise ValueError(f"{listed[labels.index('')][0]} has no label.")
    elif not any(sounds) and all(sources.suffix(label) in images.SUFFIXES for label in labels):
        masks = sources.locate([(mask, where) for where, _, mask in listed], source, None, MASK_FOLDERS)[0]
        data, labels = SegmentationData, [path for path, _ in masks]

    entries: dict[Path, Entry] = {}
    used: dict[str, str] = {}
    for (where, _, _), (path, name), label in zip(listed, files, labels, strict=True):
        if data is ClassificationData:
            label = unicodedata.normalize("NFC", label) if (index := as_index(label)) is None else str(index)
            used.setdefault(label, where)
        if (earlier := entries.setdefault(path, Entry(path, name, label)).label) != label:
            raise ValueError(f"{where}: {name} has the label {str(label)!r} here, and {str(earlier)!r} above.")
    if len(entries) < len(listed):
        notes.append(f"Rows that repeat an earlier one count once: {len(listed) - len(entries):,}.")
    numbering = _numbering(used, classes) if used else None
    return data(shuffled(entries.values(), source), notes, classes, numbering, sample_rate if any(sounds) else None)


def _numbering(used: dict[str, str], classes: Classes) -> Numbering:
    words = [label for label in used if as_index(label) is None]
    if classes is None and words and (len(words) < len(used) or not any(map(str.isalpha, "".join(words)))):
        raise ValueError(
            f"{used[words[0]]}: {words[0]!r} is not a class index. If the labels are names, list them in classes=."
        )
    spellings: dict[str, str] = {}
    for word in words if classes is None else ():
        if (other := spellings.setdefault(plain_name(word), word)) != word:
            raise ValueError(
                f"{used[word]}: {word!a} may be the same class as {other!a}. Spell them alike, or list classes=."
            )
    return Numbering("table", {label: label for label in (sorted(used) if words else sorted(used, key=int))}, used)


def _is_speech(labels: list[str], title: str, source: Path, kind: str | None) -> bool:
    if kind is not None:
        return kind == "speech"
    if _plain(title) in _TRANSCRIPTS or any(" " in label for label in labels):
        return True
    if all(as_index(label) is not None for label in labels if label):
        return False
    raise ValueError(f'The labels in {source} may be words or classes. Pass kind="speech" or kind="classification".')


def _plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def _has(cells: list[str], titles: list[str]) -> bool:
    return any(_plain(cell) in titles for cell in cells)


def _media_columns(cells: list[str]) -> list[int]:
    return [i for i, cell in enumerate(cells) if sources.suffix(cell) in MEDIA]


def rows(lines: TextIO, separator: str, source: Path) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the cells of each row that is not empty."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{source}, line {line}: {error}. Is a quotation mark left open?") from error


def _separator(head: str) -> str:
    """The mark next to the first file name or, if names have no extension, next to the title of their column."""
    for ending in ("|".join(map(re.escape, MEDIA)), "|".join(_FILES)):
        for pattern in (rf'(?:{ending})[" ]*([,;\t|])', rf'([,;\t|])[^,;\t|\r\n]*(?:{ending})[" ]*(?:[\r\n]|$)'):
            if match := re.search(pattern, head, re.IGNORECASE):
                return match[1]
    return " "


def _layout(head: str, source: Path) -> _Layout | None:
    """The header is the row that titles files and labels, or else the last full row above the first file name."""
    separator, lines = _separator(head), io.StringIO(head, newline="")
    first_rows = [(line, cells) for line, cells in rows(lines, separator, source) if len(cells) > 1][:_HEAD_ROWS]
    end, first = next((row for row in first_rows if _media_columns(row[1]) and _filled(row[1]) > 1), (_HEAD, []))
    above = [(line, cells) for line, cells in first_rows if line < end and not _media_columns(cells)]
    titled = [row for row in above if _has(row[1], _FILES) and _has(row[1], _TARGETS)]
    full = [row for row in above if first and _filled(row[1]) >= _filled(first) and not row[1][0].startswith("#")]
    line, header = titled[0] if titled else full[-1] if full else (0, [])
    first = first or next((cells for later, cells in first_rows if titled and later > line), [])
    return _Layout(separator, line, header, first) if first else None


def _filled(cells: list[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return max((i + 1 for i, cell in enumerate(cells) if cell), default=0)


def _columns(layout: _Layout, source: Path, kind: str | None) -> tuple[int, int]:
    """Returns the column of the files and that of the labels."""
    titles, media = list(map(_plain, layout.header)), _media_columns(layout.first)
    if not {"xmin", "bbox"}.isdisjoint(titles):
        raise ValueError(f"{source} holds boxes, which are read only from COCO JSON.")
    known = [titles.index(title) for title in _FILES if title in titles]
    file = ([column for column in known if column in media] or media or known)[0]
    spoken = kind == "speech" or (kind is None and any(sources.suffix(cell) in audio.SUFFIXES for cell in layout.first))
    for title in ["mask", "maskpath"] * (kind == "segmentation") + _TRANSCRIPTS * spoken + _LABELS:
        if titles.count(title) > 1:
            raise ValueError(f"{source} has several columns named {title!r}. Keep one.")
        if title in titles and titles.index(title) != file:
            return file, titles.index(title)
    others = [i for i, cell in enumerate(layout.header or layout.first) if cell and i != file]
    if len(others) != 1:
        raise ValueError(
            f"{source} does not say which column holds the labels ({sources.listed(layout.header or layout.first)}). "
            "Name it 'label' or 'transcript' in a header row."
        )
    return file, others[0]


def _examples(lines: TextIO, layout: _Layout, file: int, label: int, source: Path) -> Iterator[tuple[str, str, str]]:
    """Yields the place, the file and the label of each row."""
    width, count = _filled(layout.header or layout.first), 0
    for line, cells in rows(lines, layout.separator, source):
        is_remark = cells[0].startswith("#") or not (layout.header or count)  # It is a comment, or a title.
        if line <= layout.header_line or cells == layout.header or (is_remark and file not in _media_columns(cells)):
            continue
        where = f"{source}, line {line}"
        if (count := count + 1) > sources.MAX_EXAMPLES:
            raise ValueError(f"{source} has more than {sources.MAX_EXAMPLES:,} rows, which is the limit.")
        if any(cells[width:]):
            raise ValueError(f"{where} has {_filled(cells)} cells, not {width}. Quote text with {layout.separator!r}.")
        if file >= len(cells) or label >= len(cells) or not cells[file]:
            raise ValueError(f"{where} has no label or no file: {sources.listed(cells)}.")
        if any(_media_columns(part.split(layout.separator)) for cell in cells for part in cell.splitlines()[1:]):
            raise ValueError(f"{where}: a quotation mark is left open, and takes in the rows below.")
        yield where, cells[file], cells[label]
