"""Telling from a path how its data is laid out."""

import os
from collections.abc import Iterable
from pathlib import Path

from tfadv.data import coco, sources, tables
from tfadv.data.arrays import read_npz
from tfadv.data.classes import Classes, read_classes
from tfadv.data.classification import read_class_folders
from tfadv.data.dataset import Dataset
from tfadv.data.segmentation import MASK_FOLDERS, read_mask_folders, read_voc_list
from tfadv.data.speech import TRANSCRIPTS, read_librispeech
from tfadv.io.files import printable_errors
from tfadv.io.results import MEDIA, input_files, is_output_folder, is_report_file

KINDS = ("classification", "segmentation", "pose", "detection", "speech", "regression", "embedding")

type PathLike = str | os.PathLike[str]


@printable_errors()
def read(
    path: PathLike,
    kind: str | None = None,
    *,
    labels: PathLike | None = None,
    classes: Iterable[str] | PathLike | None = None,
    sample_rate: int = 16000,
) -> Dataset:
    """Lists a data set and checks its labels. Images and audio are decoded only when they are used.

    Args:
        path: a folder, or a CSV, COCO JSON, LibriSpeech transcript or `.npz` file.
        kind: one of `KINDS`. `None` takes it from the layout. Regression and embedding must be named.
        labels: the CSV, JSON or folder of masks, if `path` holds only the inputs.
        classes: the model's class names in its order, or a text file with one on each line. For numbered classes,
            `"ids"` says that the numbers are the model's indices, and `"order"` that it counts them from 0.
        sample_rate: what audio is resampled to.

    Raises:
        ValueError: with the file or line at fault, or with the argument that settles an ambiguity.
    """
    if kind not in (None, *KINDS):
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}.")
    if not sample_rate > 0:
        raise ValueError(f"sample_rate must be above 0, not {sample_rate}.")
    try:
        root, names = _existing(path), read_classes(classes)
        if labels is None and root.is_dir():
            data = _read_folder(root, kind, names, sample_rate)
        elif labels is None:
            data = _read_file(root, None, kind, names, sample_rate)
        elif not root.is_dir():
            raise ValueError(f"With labels=, the data must be a folder of images or audio, and {path} is a file.")
        elif (source := _existing(labels)).is_dir():
            data = read_mask_folders(root, root, source, names)
        else:
            data = _read_file(source, root, kind, names, sample_rate)
    except OSError as error:
        raise ValueError(f"{error.filename or path} cannot be read: {error.strerror}.") from error
    if kind not in (None, data.kind):
        raise ValueError(f"{labels or path} holds labels for {data.kind}, and not for {kind}.")
    if data.numbering and isinstance(names, list):
        data.numbering.resolve(names, None)
    return data


def _existing(path: PathLike) -> Path:
    found = Path(os.path.abspath(os.path.expanduser(path)))
    if not (found.is_dir() or found.is_file()):
        raise ValueError(f"{path} does not exist.")
    return found


def _read_file(source: Path, folder: Path | None, kind: str | None, classes: Classes, sample_rate: int) -> Dataset:
    suffix = sources.suffix(source)
    if source.name.lower().endswith(TRANSCRIPTS):
        root = folder or source.parent
        return read_librispeech(root, sources.all_files(root), [source], sample_rate)
    if suffix == ".txt" and source.parent.match("ImageSets/Segmentation"):
        return read_voc_list(source, folder, classes)
    if suffix in tables.SUFFIXES:
        return tables.read_table(source, folder, kind, classes, sample_rate)
    if suffix == ".json":
        return coco.read_coco(source, folder, kind, classes)
    if suffix == ".npz" and folder is None:
        return read_npz(source, kind, classes)
    raise ValueError(f"{source} is not a CSV, COCO JSON or {TRANSCRIPTS} file{'' if folder else ', .npz or folder'}.")


def _read_folder(root: Path, kind: str | None, classes: Classes, sample_rate: int) -> Dataset:
    """Reads the one set of labels in the folder that fits `kind`, or else its transcripts or class folders."""
    folders = sources.subfolders(root)
    originals = [folder for folder in folders if not is_output_folder(folder)]
    files = sources.children(root, lambda item: item.is_file() and sources.suffix(item.name) not in MEDIA)
    for folder in (folder for folder in originals if folder.name.lower() == "annotations"):
        files += sources.children(folder, lambda item: sources.suffix(item.name) == ".json")
    # Each set of labels has the kinds that it can be read as, with the usual one first.
    found: dict[Path, tuple[str, ...]] = dict.fromkeys(root.glob("ImageSets/Segmentation/[!.]*.txt"), ("segmentation",))
    images = next((folder for folder in originals + folders if folder.name.lower() in sources.IMAGE_FOLDERS), None)
    for masks in originals if images and not found else ():
        if masks.name.lower() in MASK_FOLDERS and any(sources.suffix(file) in MEDIA for file in input_files(masks)):
            found[masks] = ("segmentation",)
    for file in (file for file in files if not is_report_file(file)):
        if sources.suffix(file) in (".csv", ".tsv") and tables.is_table(file, must_name_labels=len(originals) > 1):
            found[file] = ("classification", "speech", "segmentation")
        elif sources.suffix(file) == ".json" and (holds := coco.kind_of(file)):
            found[file] = (holds, "detection")
    if not found:
        files = sources.all_files(root)
        if transcripts := [file for file in files if file.name.lower().endswith(TRANSCRIPTS)]:
            return read_librispeech(root, files, transcripts, sample_rate)
        return read_class_folders(root, files, classes, sample_rate)
    fitting = [source for source, kinds in found.items() if kinds[0] == kind]
    fitting = fitting or [source for source, kinds in found.items() if kind in kinds] or list(found)
    if len(fitting) > 1:
        names = sources.listed(sources.relative_name(source, root) for source in sorted(fitting))
        raise ValueError(f"{root} holds several sets of labels: {names}. Pass one of them as labels=.")
    if images and fitting[0].is_dir():
        return read_mask_folders(root, images, fitting[0], classes)
    return _read_file(fitting[0], None, kind, classes, sample_rate)
