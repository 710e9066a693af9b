"""tfadv's output on disk: telling it from the user's files, and choosing the names of attacked images."""

import collections
import dataclasses
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tfadv.io import audio, images
from tfadv.io.files import printable_errors, walk

MEDIA = images.SUFFIXES | audio.SUFFIXES
SETTINGS_FILE = "tfadv-settings.json"
ORIGIN_KEY = "tfadv"
# A report's files, each with a pattern that its first bytes match. `index.json` lists the saved examples beside it.
_REPORT_FILES = {
    "results.json": rb'"kind": "tfadv-results"',
    "index.html": rb'<meta name="generator" content="tfadv">',
    "examples.csv": rb"^name,clean,worst_case,distance",
    "index.json": rb'^\{\s*"format_version": \d+,\s*"examples": \[',
}


def input_files(folder: Path) -> Iterator[Path]:
    """Yields the visible files under `folder`, without tfadv's reports, saved examples and attacked images.

    A folder that has no images or sounds but attacked ones was named on purpose, so those are yielded.
    """
    attacked, has_originals = collections.defaultdict(list), False
    for path, generation in _generations(folder):
        if generation == 0:
            has_originals |= path.suffix.lower() in MEDIA
            yield path
        elif generation < math.inf and not has_originals:
            attacked[generation].append(path)
    if attacked and not has_originals:
        yield from attacked[min(attacked)]


def is_output_folder(folder: Path) -> bool:
    """Whether tfadv has written under `folder`, and no image or sound of the user's lies there."""
    written = False
    for path, generation in _generations(folder):
        if generation == 0 and path.suffix.lower() in MEDIA:
            return False
        written |= generation > 0 or path.name == "saved_model.pb" or path.suffix == ".keras"
    return written or any(folder.rglob(".*tfadv-*"))  # A killed run leaves only its hidden lock or progress.


def is_result(path: Path) -> bool:
    """Whether `tfadv attack` wrote this image."""
    return images.read_png_text(path, ORIGIN_KEY) is not None


def _generations(folder: Path) -> Iterator[tuple[Path, float]]:
    """Pairs each file with 0 if it is the user's, 1 if it is a result, 2 for a result among results, and so on.

    Settings and reports get infinity, and so do saved examples unless `folder` is their own.
    """
    for here, files in walk(folder):
        depth = sum(os.path.exists(outer / SETTINGS_FILE) for outer in (here.resolve(), *here.resolve().parents))
        own = dict.fromkeys([SETTINGS_FILE, *(path.name for path in files if is_report_file(path))], math.inf)
        if "index.json" in own:
            saved = json.loads((here / "index.json").read_bytes())["examples"]
            own |= {example["file"]: depth + 1 if here == folder else math.inf for example in saved}
        for path in files:
            yield path, own.get(path.name) or (depth if depth and is_result(path) else 0)


def is_report_file(path: Path) -> bool:
    """Whether `evaluate` wrote this file."""
    if path.name not in _REPORT_FILES:
        return False
    with path.open("rb") as file:
        return re.search(_REPORT_FILES[path.name], file.read(1000)) is not None


@dataclasses.dataclass(frozen=True)
class Job:
    """An input file, and the place of its result."""

    source: Path
    target: Path


@printable_errors()
def plan(inputs: Sequence[Path], out: Path) -> tuple[list[Job], list[Path]]:
    """Returns a job for each image, and the other files. Refuses a plan that would lose a file."""
    names: dict[tuple[Path, Path], Path] = {}
    others = []
    for given in inputs:
        if given.is_dir():
            for path in input_files(given):
                if path.suffix.lower() not in images.SUFFIXES:
                    others.append(path)
                elif out.resolve() in (given.resolve(), path.parent.resolve()):
                    raise ValueError(f"{out} holds inputs, where results would mix with them. Choose another --out.")
                else:
                    names[path.resolve(), path.relative_to(given)] = path
        elif given.exists():
            names[given.resolve(), Path(given.name)] = given
        else:
            raise ValueError(f"{given} does not exist.")
    if not names:
        raise ValueError(f"Found no image in {', '.join(map(str, inputs))}.")

    # Names that differ in letter case alone are one name on macOS and Windows.
    stems = collections.Counter(str(name.with_suffix("")).casefold() for _, name in names)
    sources = {resolved for resolved, _ in names}
    jobs: dict[str, Job] = {}
    for (_, name), source in names.items():
        stem = name.with_suffix("")
        job = Job(source, out / f"{name if stems[str(stem).casefold()] > 1 else stem}.png")
        if (other := jobs.setdefault(str(job.target).casefold(), job)) is not job:
            raise ValueError(f"{other.source} and {source} would both be written to {job.target}. Rename one.")
        if job.target.resolve() in sources:
            raise ValueError(f"{job.target} is an input and would be overwritten. Choose another --out.")
    for job in jobs.values():
        for parent in job.target.parents:
            if clash := jobs.get(str(parent).casefold()):
                raise ValueError(f"{job.source}'s folder has the name of the result of {clash.source}. Rename one.")
    return list(jobs.values()), others
