"""Writing attacks, and the networks that they hold, into `.keras` files."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfadv.io.files import atomic_write


def save_arrays(store: Any, arrays: Sequence[np.ndarray]) -> None:
    """Writes the weights of a network that Keras does not track into a layer's part of a `.keras` file."""
    for index, array in enumerate(arrays):
        store[str(index)] = array


def load_arrays(store: Any) -> list[np.ndarray]:
    return [np.asarray(store[str(index)]) for index in range(len(store.keys()))]


def save_whole(save: Callable[[Any, bool], None], filepath: Any, overwrite: bool) -> None:
    """Keras empties its file before it asks the layers for their state, so it is given a scratch folder to write in."""
    if "://" in str(filepath):  # Keras uploads to a remote path only what it has finished.
        return save(filepath, overwrite)
    path = Path(filepath)
    if not overwrite and path.exists() and input(f"{path} exists. Overwrite it? [y/n] ").strip().lower() != "y":
        return
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as replacements:
        save(os.path.join(scratch, path.name), True)
        for new in filter(Path.is_file, Path(scratch).rglob("*")):  # Shards and `zipped=False` make several files.
            target = (path.parent / new.relative_to(scratch)).resolve()
            file = replacements.enter_context(atomic_write(target))
            if target.exists():
                target.open("r+b").close()  # This refuses a read-only file, which a rename would replace.
                shutil.copymode(target, file.name)
            with new.open("rb") as source:
                shutil.copyfileobj(source, file)
            file.flush()
