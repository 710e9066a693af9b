"""Write adversarial copies of image files, as PNG."""

import argparse
import dataclasses
import hashlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from tfadv.cli.startup import load_tensorflow
from tfadv.io import images, results

_BATCH_PIXELS = 2**16  # Small images are attacked together until they add up to this.


class _Item(NamedTuple):
    job: results.Job
    origin: str
    picture: images.Picture


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGES", help="image files, or folders to search")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="where to write; a rerun resumes")
    parser.add_argument("--attack", default="nrdm", type=str.lower, choices=["nrdm"])
    parser.add_argument("--epsilon", default=16, type=_epsilon, help="the largest change, in 0..255 (default: 16)")
    parser.add_argument("--preset", default="default", help="default, paper, paper-dim or ssp")
    parser.add_argument("--steps", type=int, help="the number of gradients (default: the preset's)")
    parser.add_argument("--seed", default=0, type=int, help="(default: 0)")
    parser.add_argument("--weights", type=Path, metavar="FILE", help="VGG16 as safetensors, in place of the download")


def run(args: argparse.Namespace) -> int:
    jobs, others = results.plan(args.images, args.out)
    if others:
        print(f"Passing over {len(others)} file(s) without an image suffix, such as {others[0]}.", file=sys.stderr)
    load_tensorflow()
    from tfadv.attacks.nrdm import NRDM

    options = {name: getattr(args, name) for name in ("epsilon", "preset", "steps", "seed", "weights")}
    attack = NRDM(value_range=(0, 255), **options)
    folder = results.ResultFolder(args.out, _settings(args.attack, attack))
    tally = {"written": 0, "already done": 0, "failed": 0}

    with folder.claim(), tqdm(total=len(jobs), unit="image", mininterval=0.1 if sys.stderr.isatty() else 5) as bar:

        def record(job: results.Job, outcome: str, error: Exception | None = None) -> None:
            if error is not None:
                bar.write(f"tfadv: {job.source}: {error}", file=sys.stderr)
            tally[outcome] += 1
            bar.update()

        def pending() -> Iterator[_Item]:
            for job in jobs:
                try:
                    origin = folder.origin(job)
                    if folder.is_done(job, origin):
                        record(job, "already done")
                    else:
                        yield _Item(job, origin, images.read_image(job.source))
                except (ValueError, OSError) as error:
                    record(job, "failed", error)

        for batch in _batches(pending()):
            try:
                attacked = attack(np.stack([item.picture.pixels for item in batch])).numpy()
            except ValueError as error:  # Too large for these settings.
                for item in batch:
                    record(item.job, "failed", error)
                continue
            for (job, origin, picture), pixels in zip(batch, attacked, strict=True):
                folder.write(job, origin, dataclasses.replace(picture, pixels=pixels))
                record(job, "written")

    print(f"{args.out}: " + ", ".join(f"{count} {outcome}" for outcome, count in tally.items()))
    return 1 if tally["failed"] else 0


def _epsilon(text: str) -> float:
    try:
        if 1 <= (value := float(text)) <= 255:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text} is not from 1 to 255. Image files are 0..255, so 8/255 is given as 8.")


def _settings(name: str, attack: Any) -> dict[str, Any]:
    """Everything that decides the result."""
    config = {key: value for key, value in attack.get_config().items() if key not in ("name", "dtype", "trainable")}
    weights: dict[str, np.ndarray] = {}
    attack.save_own_variables(weights)
    digest = hashlib.sha256(b"".join(array.tobytes() for array in weights.values())).hexdigest()
    return {"attack": name, **config, "weights": digest}


def _batches(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    batch: list[_Item] = []
    for item in items:
        shape = item.picture.pixels.shape
        if batch and batch[0].picture.pixels.shape != shape:
            yield batch
            batch = []
        batch.append(item)
        if len(batch) * shape[0] * shape[1] >= _BATCH_PIXELS:
            yield batch
            batch = []
    if batch:
        yield batch
