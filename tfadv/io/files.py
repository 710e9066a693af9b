"""Listing folders, and writing files so that a kill never leaves half of one."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tfadv.io.terminal import printable

PARTIAL_SUFFIX = ".tfadv-partial"


@contextlib.contextmanager
def printable_errors() -> Iterator[None]:
    """Keeps the control characters of file and class names out of a `ValueError` and its traceback."""
    try:
        yield
    except ValueError as error:
        if str(error).isprintable():
            raise
        raise ValueError(printable(error)).with_traceback(error.__traceback__) from None


def walk(folder: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Yields each folder and its files, sorted. Follows links, and passes over hidden names."""

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        here = Path(parent)
        if any(here.samefile(outer) for outer in here.parents[: len(here.relative_to(folder).parts)]):
            folders.clear()  # This folder is a link to one that contains it.
            continue
        folders[:] = sorted(filter(is_visible, folders))
        yield here, [here / name for name in sorted(filter(is_visible, files))]


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Opens a file that appears at `path`, whole, only when the block ends without an error."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
