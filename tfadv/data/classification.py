"""Images or sounds with one class each, and the layout of one folder for each class."""

from pathlib import Path

from tfadv.data import sources
from tfadv.data.classes import Classes, Numbering
from tfadv.data.dataset import Dataset, Entry, shuffled
from tfadv.io import audio, images, results

_SPLITS = {"dev", "eval", "test", "testing", "train", "training", "val", "valid", "validation"}
_CITYSCAPES = {"leftImg8bit", "gtFine", "gtCoarse"}


class ClassificationData(Dataset):
    """An entry's label is its class's key in the numbering."""

    kind = "classification"


def read_class_folders(root: Path, files: list[Path], classes: Classes, sample_rate: int) -> Dataset:
    """`files` are the input files under `root`."""
    inner = [path for path in files if path.parent != root]
    has_images = any(sources.suffix(path) in images.SUFFIXES for path in inner)
    chosen = [path for path in inner if sources.suffix(path) in (images.SUFFIXES if has_images else audio.SUFFIXES)]
    entries = [Entry(path, name := sources.relative_name(path, root), name.partition("/")[0]) for path in chosen]
    used = {label: str(root / label) for label in dict.fromkeys(entry.label for entry in entries)}
    folders = [one.name for one in sources.subfolders(root) if one.name in used or not results.is_output_folder(one)]
    parts = {part for parent in {path.parent for path in chosen} for part in parent.parts}
    if parts & _CITYSCAPES:
        raise ValueError(f"{root} holds Cityscapes. Pass one split, such as leftImg8bit/val with labels=gtFine/val.")
    if "SegmentationClass" in parts:
        raise ValueError(f"{root} holds Pascal VOC. Pass the folder that has JPEGImages in it, such as VOC2012.")
    if classes is None and len(folders) > 1 and {name.lower() for name in folders} <= _SPLITS:
        raise ValueError(f"{root} holds the splits {sources.listed(folders)}. Pass one of them.")
    if not used or (classes is None and any(name.lower() in sources.IMAGE_FOLDERS for name in used)):
        raise ValueError(
            f"Found no labelled data in {root}. It should hold a folder for each class, a CSV of files and labels, "
            "images/ and masks/, a COCO JSON file or LibriSpeech transcripts. Labels kept elsewhere go in labels=."
        )
    notes = sources.passed_over("as they are no examples in a class folder", set(files) - set(chosen), root)
    if empty := [name for name in folders if name not in used]:
        notes.append(f"Class folders without examples: {sources.listed(empty)}.")
    numbering = Numbering("folders", {name: name for name in folders}, used)  # Keras counts empty folders too.
    return ClassificationData(shuffled(entries, root), notes, classes, numbering, None if has_images else sample_rate)
