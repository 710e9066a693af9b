"""Train a generator on unlabelled images. It then attacks an image in one pass."""

import argparse
import itertools
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from tqdm import tqdm

from tfadv.cli import options
from tfadv.cli.startup import all_devices, load_tensorflow
from tfadv.io import images
from tfadv.io.progress import progress
from tfadv.io.results import input_files
from tfadv.io.terminal import printable

_SIDE = 192  # The generator's default objective sees an image at this size at most.
_SMALLEST_CROP = 0.6
_CHECKPOINT_SECONDS = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGES", help="image files, or folders to search")
    parser.add_argument(
        "--out", required=True, type=Path, metavar="FILE", help="a .keras file; a rerun resumes from it"
    )
    parser.add_argument("--epsilon", default=16, type=options.pixel_budget, help="in 0..255 (default: 16)")
    parser.add_argument("--steps", default=1500, type=int, help="in all, earlier runs included (default: 1500)")
    parser.add_argument("--batch-size", default=2, type=int, metavar="N", help="for each device (default: 2)")
    parser.add_argument("--seed", default=0, type=int, help="(default: 0)")
    parser.add_argument("--weights", type=Path, metavar="FILE", help="VGG16 as safetensors, in place of the download")


def run(args: argparse.Namespace) -> int:
    if args.out.suffix != ".keras" or args.steps < 1 or args.batch_size < 1 or args.seed < 0:
        raise ValueError(
            "--out must end in .keras, --steps and --batch-size must be at least 1, and --seed at least 0."
        )
    files = _find(args.images)
    _check_writable(args.out)
    load_tensorflow()
    import keras
    import tensorflow as tf

    strategy = all_devices()
    with strategy.scope():
        generator = _start(args)
    done, size = int(generator.optimizer.iterations.numpy()), args.batch_size * strategy.num_replicas_in_sync
    if done >= args.steps:
        print(printable(f"{args.out} has had {done} steps already. Give more with --steps to go on."))
        return 0

    unreadable: set[Path] = set()
    spec = tf.TensorSpec((_SIDE, _SIDE, 3), tf.uint8)
    # If no image can be read, this says so before tf.data wraps the error in a long one of its own.
    next(_crops(files, 0, args.seed, unreadable))
    crops = tf.data.Dataset.from_generator(
        lambda: _crops(files, done * size, args.seed, unreadable), output_signature=spec
    )
    saved_at = time.monotonic()
    with progress(args.steps, "step", initial=done) as bar:

        def after_step(_: int, logs: dict[str, Any]) -> None:
            nonlocal saved_at
            bar.set_postfix_str(f"distortion {float(logs['score']):.3g}", refresh=False)
            bar.update()
            if time.monotonic() - saved_at > _CHECKPOINT_SECONDS:
                generator.save(args.out)
                generator.reset_metrics()
                saved_at = time.monotonic()

        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=after_step)]
        batches = crops.batch(size).prefetch(1)
        generator.fit(batches, steps_per_epoch=args.steps - done, shuffle=False, verbose=0, callbacks=callbacks)
    generator.save(args.out)
    print(f"Wrote {printable(args.out)}" + (f"; {len(unreadable)} file(s) could not be read" if unreadable else ""))
    return 1 if unreadable else 0


def _find(inputs: Sequence[Path]) -> list[Path]:
    files = []
    for given in inputs:
        if not given.exists():
            raise ValueError(f"{given} does not exist.")
        found = input_files(given) if given.is_dir() else [given]
        files += [path for path in found if path == given or path.suffix.lower() in images.SUFFIXES]
    if not files:
        raise ValueError(f"Found no image in {', '.join(map(str, inputs))}.")
    return list(dict.fromkeys(files))


def _check_writable(path: Path) -> None:
    """Saving needs to make a new file in the folder, and to have the right to replace the old one."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
        if path.exists():
            path.open("r+b").close()
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error


def _start(args: argparse.Namespace) -> Any:
    """A new generator, or the one that an earlier run left."""
    import keras

    from tfadv.attacks.nrdm import NRDM
    from tfadv.training.generator import OBJECTIVE, Generator
    from tfadv.victims.loading import check_archive

    budget = {"epsilon": args.epsilon, "value_range": (0, 255)}
    if not args.out.exists():
        teacher = args.weights and NRDM(weights=args.weights, **budget, **OBJECTIVE)
        return Generator(attack=teacher, seed=args.seed, **budget)
    check_archive(args.out)
    generator = keras.saving.load_model(args.out)
    wanted = {**budget, "seed": args.seed}
    if not isinstance(generator, Generator) or any(getattr(generator, name) != wanted[name] for name in wanted):
        raise ValueError(f"{args.out} is not a generator with this epsilon and seed. Choose another --out.")
    return generator


def _crops(files: Sequence[Path], first: int, seed: int, unreadable: set[Path]) -> Iterator[np.ndarray]:
    """Random crops. Each depends on its number alone, so a resumed run sees what an unbroken one would."""
    for number in itertools.count(first):
        rng = np.random.default_rng([seed, number])
        while True:
            if len(unreadable) == len(files):
                raise ValueError("None of the images can be read.")
            if (path := files[int(rng.integers(len(files)))]) in unreadable:
                continue
            try:
                pixels = images.read_image(path).pixels
                break
            except ValueError as error:
                tqdm.write(printable(f"tfadv: {path}: {error}"), file=sys.stderr)
                unreadable.add(path)
        image = Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
        size = np.multiply(image.size, rng.uniform(_SMALLEST_CROP, 1))
        corner = rng.random(2) * (image.size - size)
        image = image.resize(
            (_SIDE, _SIDE), Image.Resampling.BILINEAR, (*corner, *np.minimum(corner + size, image.size))
        )
        yield np.asarray(ImageOps.mirror(image) if rng.random() < 0.5 else image)
