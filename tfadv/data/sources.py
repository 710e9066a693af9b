"""Finding the files of a data set, and reading the text that lists them."""

import collections
import itertools
import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from tfadv.io.files import is_visible
from tfadv.io.results import MEDIA, SETTINGS_FILE, input_files, is_result

MAX_EXAMPLES = 2_000_000
MAX_TEXT_BYTES = 2**28  # Parsed JSON or CSV takes up to about 15 times the size of its file.

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")


def listed(items: Iterable[object], most: int = 6) -> str:
    """The first few items, for a message."""
    words = [str(item)[:80] for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")


def passed_over(why: str, paths: Collection[Path], root: Path) -> list[str]:
    """A note on the files that are not used, if there are any."""
    names = sorted(relative_name(path, root) for path in paths)
    return [f"Passed over, {why}: {listed(names, 3)}."] if paths else []


def relative_name(path: Path, root: Path) -> str:
    return os.path.relpath(path, root).replace(os.sep, "/")


def suffix(name: str | os.PathLike[str]) -> str:
    return os.path.splitext(name)[1].lower()


def read_bytes(path: Path) -> bytes:
    if (size := path.stat().st_size) > MAX_TEXT_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, and the limit is {MAX_TEXT_BYTES:,}. Split it.")
    return path.read_bytes()


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from error


def children(folder: Path, test: Callable[[os.DirEntry[str]], bool]) -> list[Path]:
    """What is visible in the folder and passes the test, sorted."""
    with os.scandir(folder) as found:
        return [folder / name for name in sorted(item.name for item in found if is_visible(item.name) and test(item))]


def subfolders(folder: Path) -> list[Path]:
    return children(folder, os.DirEntry.is_dir)


def all_files(folder: Path) -> list[Path]:
    """The files under the folder, without tfadv's own output."""
    found = list(itertools.islice(input_files(folder), MAX_EXAMPLES + 1))
    if len(found) > MAX_EXAMPLES:
        raise ValueError(f"{folder} holds more than {MAX_EXAMPLES:,} files, which is the limit.")
    return found


def locate(
    rows: Sequence[tuple[str, str]], source: Path, folder: Path | None, usual: Collection[str] = IMAGE_FOLDERS
) -> tuple[list[tuple[Path, str]], list[str]]:
    """Finds the files that `source` lists. The first one decides where all start, so none is mistaken for another.

    Args:
        rows: each file as it is written, and its place in `source` for messages.
        folder: the only place to look, if the caller named one.
        usual: the names of the subfolders to prefer, if several have the first file.

    Returns:
        The path and the example's name for each row, and notes.
    """
    if not rows:
        raise ValueError(f"{source} holds no examples.")
    root = folder or (source.parent.parent if source.parent.name.lower() == "annotations" else source.parent)
    names, index = [posixpath.normpath(name.replace("\\", "/")) for name, _ in rows], _FileIndex()

    def find(base: Path, dropped: int = 0, name: str = names[0]) -> Path | None:
        path = Path(os.path.normpath(os.path.join(base, name.split("/", dropped)[-1])))
        return index.find(path) if folder is None or path.is_relative_to(folder) else None

    # Leading folders are dropped one by one, as a name may repeat the root's own, or come from another machine.
    starts = [(root, dropped) for dropped in range(names[0].count("/") + 1)]
    base, dropped = next((start for start in [*starts, (folder or source.parent, 0)] if find(*start)), starts[0])
    if (first := find(base, dropped)) is None or is_result(first):
        inner = [inner for inner in subfolders(root) if os.access(inner, os.R_OK)]
        inner += [deep for outer in inner if outer.name.lower() in IMAGE_FOLDERS for deep in subfolders(outer)]
        # A subfolder's attacked copies count only if the root itself is the folder that they were written to.
        attacked = first is None and (root / SETTINGS_FILE).exists()
        holders = [one for one in inner if (path := find(one)) and (attacked or not is_result(path))]
        preferred = {*usual, *re.split(r"[\W_]+", source.stem.lower())}  # val.csv goes with val/.
        holders = [one for one in holders if one.name.lower() in preferred] or holders
        if len(holders) > 1:
            raise ValueError(f"{source} may list any of {listed(holders)}. Pass the folder, and the file as labels=.")
        if holders:
            base, dropped = holders[0], 0
    paths = []
    for name, (_, where) in zip(names, rows, strict=True):
        if (path := find(base, dropped, name)) is None:
            hint = "" if folder else " If the files are elsewhere, pass their folder, and this file as labels=."
            raise ValueError(f"{where}: {name} does not exist in {base}.{hint}")
        paths.append(path)
    parents = list(map(Path, {os.path.dirname(path) for path in paths}))
    if not all(parent.is_relative_to(root) for parent in parents):
        root = Path(os.path.commonpath(parents))
    kinds, used = {suffix(path) for path in paths}, set(map(str, paths))
    unlisted = [children(parent, lambda item: suffix(item) in kinds and item.path not in used) for parent in parents]
    notes = passed_over(f"as {source.name} does not list them", list(itertools.chain(*unlisted)), root)
    return [(path, relative_name(path, root)) for path in paths], notes


class _FileIndex(dict[Path, dict[str, list[str]]]):
    """For each folder, its media by folded name with and without the extension, and its subfolders by "name/"."""

    def __missing__(self, folder: Path) -> dict[str, list[str]]:
        index = self[folder] = collections.defaultdict(list)
        spellings = [str(folder)] if os.path.isdir(folder) else self[folder.parent].get(_fold(folder.name) + "/", [])
        for item in (item for real in spellings if os.access(real, os.R_OK) for item in os.scandir(real)):
            name = _fold(item.name)
            for key in [name + "/"] if item.is_dir() else [name, os.path.splitext(name)[0]] * (suffix(name) in MEDIA):
                index[key].append(item.path)
        return index

    def find(self, path: Path) -> Path | None:
        """Accepts another letter case in any part of the path, and a name without its extension."""
        if os.path.isfile(path):
            return path
        matches = [Path(match) for match in self[path.parent].get(_fold(path.name), [])]
        if len(matches) > 1:
            matches = [match for match in matches if not is_result(match)] or matches
        if len(matches) > 1:
            raise ValueError(f"{path} could be any of {listed(sorted(matches))}. Give the exact name.")
        return matches[0] if matches else None


def _fold(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()
