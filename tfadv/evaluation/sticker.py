"""`tfadv.train_sticker`: train one sticker on a part of the data, and score it on the rest."""

import hashlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfadv.attacks.sticker import Sticker
from tfadv.core.arguments import whole_number
from tfadv.evaluation import arguments, windows
from tfadv.evaluation.evaluate import evaluate
from tfadv.report.results import Report
from tfadv.tasks import Task
from tfadv.threats import images
from tfadv.training.sticker import fit_sticker

_HELD_OUT = 0.25


class TrainedSticker(NamedTuple):
    """What `train_sticker` returns. The report has the attacks `"sticker"`, `"random"` and `"grey"`."""

    sticker: Sticker
    report: Report


def train_sticker(
    model: Any,
    data: Any,
    task: Task | None = None,
    *,
    size: Any,
    value_range: Any = None,
    target: Any = None,
    steps: int = 300,
    batch_size: int = 16,
    limit: int = 2000,
    seed: int = 0,
    preprocess: Any = None,
    output: str | int | None = None,
    verbose: bool | None = None,
    **pasting: float,
) -> TrainedSticker:
    """Trains one sticker on three quarters of the images. It is scored on the rest, beside a random and a grey one.

    >>> sticker, report = tfadv.train_sticker(model, (x, y), size=10, value_range=(0, 1))

    Args:
        model, data, task, value_range, preprocess, output, verbose: as for `evaluate`.
        size: the picture's `(height, width)` in pixels, or one number for a square.
        target: one label, such as a class index, to bring about. Without it, any damage to the metric will do.
        steps, batch_size: of the training.
        limit: the most examples to use, all of which are held in memory.
        seed: of the sample, the training and the pasting.
        **pasting: `rotation`, `scale` and `light`, as for `Sticker`.
    """
    for name, value in {"steps": steps, "batch_size": batch_size, "limit": limit}.items():
        whole_number(name, value, 1)
    verbose = sys.stderr.isatty() if verbose is None else verbose
    victim = arguments.read_victim(model, {}, {"preprocess": preprocess, "output": output, "input": None})
    task, data = arguments.read_task_and_data(task, data, model, victim, {})
    value_range = arguments.read_value_range(value_range, data, {}, None)
    training, held_out = _split(list(windows.Stream(data, victim, task, value_range, None, None, limit, seed)))
    images.check_images(tf.TensorShape([None, *training[0].x.shape]), "A sticker")

    # A grey picture suits any number of channels that is not that of a colour image.
    channels = 3 if training[0].x.shape[2:] == (3,) else 1
    random, shape = np.random.default_rng(seed), (*images.read_sides(size), channels)
    grey = Sticker(np.full(shape, 128), value_range=value_range, seed=seed, **pasting)
    for example in (*training, *held_out):
        grey.check_shape(tf.TensorSpec([None, *example.x.shape]))
    grey(training[0].x[None])  # This checks the values against their range before any work.
    victim.prepare(training[0].x[None])
    if target is not None:
        training = [example._replace(label=task.check_label(target)) for example in training]
    batches = _batches(windows.Window(0, training, task), batch_size, random)
    sticker = fit_sticker(grey, victim, task, batches, steps, targeted=target is not None, verbose=verbose)

    attacks = {"sticker": sticker, "random": grey.with_picture(random.integers(0, 256, shape)), "grey": grey}
    unseen = [example.x for example in held_out], [example.label for example in held_out]
    names = getattr(data, "class_names", None)
    report = evaluate(victim, unseen, task, attacks=attacks, class_names=names, verbose=verbose)
    return TrainedSticker(sticker, report)


def _split(examples: list[windows.Example]) -> tuple[list[windows.Example], list[windows.Example]]:
    """The examples to train on, and those to hold out. Copies of an image stay together."""
    digests = [hashlib.sha256(example.x.tobytes()).digest() for example in examples]
    if len(distinct := sorted(set(digests))) < 1 / _HELD_OUT:
        raise ValueError(f"A sticker needs at least {1 / _HELD_OUT:g} different images, to hold some out.")
    last = distinct[int(_HELD_OUT * len(distinct)) - 1]
    pairs = list(zip(examples, digests, strict=True))
    return [one for one, digest in pairs if digest > last], [one for one, digest in pairs if digest <= last]


def _batches(window: windows.Window, size: int, random: np.random.Generator) -> Iterator[Any]:
    while True:
        rows = random.choice(window.rows, min(size, len(window)), replace=False)
        yield from ((stack.x, stack.labels, stack.others) for stack in window.stacks(rows))
