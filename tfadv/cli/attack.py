"""Write adversarial copies of image files, as PNG."""

import argparse
import collections
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfadv.cli import options
from tfadv.cli.startup import all_devices, load_tensorflow
from tfadv.io import images, results
from tfadv.io.progress import progress
from tfadv.io.result_folder import AttackedImages
from tfadv.io.terminal import printable

_BATCH_PIXELS = 2**16  # Small images are attacked together until they add up to this.


class _Item(NamedTuple):
    job: results.Job
    origin: str
    picture: images.Picture
    label: Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGES", help="image files, or folders to search")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="where to write; a rerun resumes")
    options.add_attack_arguments(parser)
    parser.add_argument("--labels", type=Path, metavar="PATH", help="a CSV, masks or JSON (default: the predictions)")
    parser.add_argument("--classes", metavar="FILE", help="the model's class names, one on each line; or ids, or order")


def run(args: argparse.Namespace) -> int:
    jobs, others = results.plan(args.images, args.out)
    if others:
        note = f"Passing over {len(others)} file(s) without an image suffix, such as {printable(others[0])}."
        print(note, file=sys.stderr)
    labelled = args.labels and _read_labels(args)
    load_tensorflow()
    from tfadv.cli import resuming
    from tfadv.engine.distribute import Team

    team = Team(all_devices())
    with team.strategy.scope():
        attack = resuming.as_begun(options.build_attack(args, labelled and labelled.kind, resize=True), args)
    if attack.value_range != (0, 255):
        raise ValueError(f"Image files are 0..255, but {args.attack} has value_range={attack.value_range}.")
    label_of = _label_reader(labelled, attack)
    attack_file = args.attack if options.is_file(args.attack or "") else None
    settings = resuming.settings(attack, attack_file)
    folder, answers = AttackedImages(args.out, settings), resuming.ModelAnswers(attack)
    sources = {job.target: job.source for job in jobs}
    tally = {"written": 0, "already done": 0, "failed": 0}

    def redo(result: Path) -> np.ndarray | None:
        if result not in sources:
            return None
        label = label_of(sources[result])
        return attack(images.read_image(sources[result]).pixels[None], None if label is None else label[None])[
            0
        ].numpy()

    with folder.claim(), progress(len(jobs), "image") as bar:
        answers.check(folder, redo)

        def record(job: results.Job, outcome: str, error: Exception | None = None) -> None:
            if error is not None:
                bar.write(printable(f"tfadv: {job.source}: {error}"), file=sys.stderr)
            tally[outcome] += 1
            bar.update()

        def pending() -> Iterator[_Item]:
            for job in jobs:
                try:
                    label = label_of(job.source)
                    origin = folder.origin((b"" if label is None else label.tobytes()) + job.source.read_bytes())
                    if folder.is_done(job.target, origin):
                        record(job, "already done")
                    else:
                        yield _Item(job, origin, images.read_image(job.source), label)
                except (ValueError, OSError) as error:
                    record(job, "failed", error)

        def work(batch: list[_Item]) -> tuple[list[_Item], Exception | None]:
            labels = None if batch[0].label is None else np.stack([item.label for item in batch])
            try:
                attacked = attack(np.stack([item.picture.pixels for item in batch]), labels).numpy()
            except ValueError as error:  # An image may be too large for these settings.
                return batch, error
            for item, pixels in zip(batch, attacked, strict=True):
                picture = dataclasses.replace(item.picture, pixels=pixels)
                folder.write(item.job.target, item.origin, picture, answers(pixels))
            return batch, None

        for batch, error in team.map(work, _batches(pending())):
            for item in batch:
                record(item.job, "failed" if error else "written", error)

    print(f"{printable(args.out)}: " + ", ".join(f"{count} {outcome}" for outcome, count in tally.items()))
    return 1 if tally["failed"] else 0


def _read_labels(args: argparse.Namespace) -> Any:
    """The labels' own data set, or else that of the image folder with these labels."""
    from tfadv import data

    if not args.model and not options.is_file(args.attack or ""):
        raise ValueError("--labels goes with --model.")
    try:
        return data.read(args.labels, args.task, classes=args.classes)
    except ValueError:
        if len(args.images) > 1 or not args.images[0].is_dir():
            raise
    return data.read(args.images[0], args.task, labels=args.labels, classes=args.classes)


def _label_reader(labelled: Any, attack: Any) -> Callable[[Path], Any]:
    """Maps an image file to its label, at the image's own size."""
    from tfadv.evaluation.arguments import fit_to_model

    if labelled is None or attack.victim is None:
        return lambda path: None
    labelled = fit_to_model(labelled, attack.victim, resize=False)
    print(*labelled.notes, sep="\n", file=sys.stderr)
    entries = collections.defaultdict(list)
    for entry in labelled.entries:
        entries[entry.path.resolve()].append(entry)

    def read(path: Path) -> np.ndarray:
        if len(found := entries[path.resolve()]) != 1:
            raise ValueError(f"it has {len(found)} labels, and needs one")
        example = labelled.load(found[0])
        if labelled.kind == "pose" and example.x.shape[:2] != images.read_image(path).pixels.shape[:2]:
            raise ValueError("its person is only a part of it; crop the image to the person")
        return np.asarray(example.label)

    return read


def _batches(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    batch: list[_Item] = []
    for item in items:
        shape = item.picture.pixels.shape
        if batch and (batch[0].picture.pixels.shape, np.shape(batch[0].label)) != (shape, np.shape(item.label)):
            yield batch
            batch = []
        batch.append(item)
        if len(batch) * shape[0] * shape[1] >= _BATCH_PIXELS:
            yield batch
            batch = []
    if batch:
        yield batch
