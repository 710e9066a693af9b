"""Training one sticker for many images."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tfadv.attacks.houdini import Houdini
from tfadv.attacks.sticker import Sticker
from tfadv.core import randomness
from tfadv.core.tensors import unit_length
from tfadv.engine.gradients import ADVICE, NoGradientError, finite
from tfadv.engine.tracing import Graph
from tfadv.io.progress import progress
from tfadv.tasks import Task
from tfadv.victims.victim import Victim

_FIRST_STEP = 0.15  # The first step moves a pixel by about this share of its range, and later ones follow a cosine.
_MOMENTUM, _MEMORY = 0.8, 0.95  # These are Adam's two decays.


def fit_sticker(
    start: Sticker, victim: Victim, task: Task, batches: Iterable[Any], steps: int, *, targeted: bool, verbose: bool
) -> Sticker:
    """Raises Houdini's objective over `batches` of `(x, labels, other inputs)`, each with new random pastings."""
    objective = Houdini(victim, task, threat=start.threat, value_range=start.value_range).objective(targeted, 0)

    def ascent(picture: tf.Tensor, x: tf.Tensor, labels: tf.Tensor, others: Any, number: tf.Tensor) -> tf.Tensor:
        pictures = tf.ensure_shape(picture, start.picture.shape)
        keys = randomness.example_keys(x, tf.fill(tf.shape(x)[:1], (number + 1) * 2**32 + start.seed))
        with tf.GradientTape() as tape:
            tape.watch(pictures)
            pasted = start.paste(pictures, x, keys)
        reading = objective.read(pasted, objective.prepare(x, (labels, others)), tf.constant(0.0))
        return tape.gradient(pasted, pictures, output_gradients=unit_length(finite(reading.gradient)))

    graph, picture = Graph(ascent), start.picture.astype("f") / 255
    mean, square = np.zeros((2, *picture.shape), "f")
    with progress(steps, "step", disable=not verbose) as bar:
        for number, (x, labels, others) in enumerate(itertools.islice(batches, steps)):
            inputs = tf.constant(picture), tf.cast(x, tf.float32), labels, others, tf.constant(number, tf.int64)
            gradient = graph(*inputs).numpy()
            mean += (1 - _MOMENTUM) * (gradient - mean)
            square += (1 - _MEMORY) * (gradient**2 - square)
            size = _FIRST_STEP * (1 + np.cos(np.pi * number / steps)) / 2
            picture = np.clip(picture + size * mean / (np.sqrt(square) + 1e-20), 0, 1).astype("f")
            bar.update()
    if not square.any():
        raise NoGradientError(f"The sticker got no gradient on any step. {ADVICE}")
    return start.with_picture(np.rint(255 * picture))
