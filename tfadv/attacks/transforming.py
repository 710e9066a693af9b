"""Attacks under a threat that transforms the image. They try random settings, and keep each example's worst."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfadv.attacks.batch import Batch
from tfadv.core import randomness
from tfadv.core.tensors import choose, shaped_like
from tfadv.engine.loop import Outcome
from tfadv.objectives.metric import MetricObjective
from tfadv.tasks import Task
from tfadv.threats.transformation import Transformation


def transformed(threat: Transformation, batch: Batch, settings: tf.Tensor, value_range: Any) -> tf.Tensor:
    """The batch's images under these settings, in float32, with the values that their own dtype will hold."""
    x = batch.x if batch.x.shape.rank == 4 else batch.x[..., None]
    x = tf.reshape(threat.apply(x, settings, batch.keys, value_range), tf.shape(batch.x))
    low, high = np.array(value_range, "f")
    if batch.dtype.is_integer:
        x, low, high = tf.round(x), np.ceil(low).clip(batch.dtype.min), np.floor(high).clip(None, batch.dtype.max)
    x = tf.cast(tf.cast(tf.maximum(tf.minimum(x, high), low), batch.dtype), tf.float32)
    return tf.ensure_shape(x, batch.x.shape)


def moved_labels(threat: Transformation, task: Task, labels: tf.Tensor, x: tf.Tensor, settings: tf.Tensor) -> tf.Tensor:
    """The labels that are true of the transformed images, in the same shape and dtype."""
    warp = threat.warp(settings, x)
    return labels if warp is None or not task.spatial_labels else task.move_labels(labels, warp)


def random_settings(threat: Transformation, batch: Batch, number: tf.Tensor | int) -> tf.Tensor:
    if given := [name for name in ("region", "target", "level", "start") if getattr(batch, name) is not None]:
        raise ValueError(f"{type(threat).__name__} applies to whole images, and takes no {given[0]}.")
    return threat.settings(randomness.few(batch.keys, number, threat.dimensions), batch.epsilon)


def worst_of(
    threat: Transformation, objective: MetricObjective, batch: Batch, draws: tf.Tensor, value_range: Any
) -> Outcome:
    """Each example's most damaging version among so many. The margin decides between equally damaging ones."""
    task, labels = objective.task, batch.labels
    labels = task.predict(objective.run(batch.x, batch.others).outputs) if labels is None else labels

    def try_next(number: tf.Tensor, best: Any) -> tuple[tf.Tensor, Any]:
        settings = random_settings(threat, batch, number)
        seen = objective.run(transformed(threat, batch, settings, value_range), batch.others)
        truth = task.read_labels(moved_labels(threat, task, labels, batch.x, settings), seen.outputs)
        damage, _ = objective.damage_of(task.statistics(seen.judged, truth))
        found = settings, tf.cast(damage, tf.float32), task.margin(seen.outputs, truth)
        is_worse = tf.where(found[1] == best[1], found[2] > best[2], found[1] > best[1])
        return number + 1, shaped_like(choose(is_worse, found, best), best)

    lowest = tf.fill(tf.shape(batch.epsilon), -np.inf)
    first = random_settings(threat, batch, 0), lowest, lowest
    _, (settings, *_) = tf.while_loop(lambda number, _: number < draws, try_next, (0, first), parallel_iterations=1)
    outcome = Outcome.of(transformed(threat, batch, settings, value_range))
    moved = () if batch.labels is None else moved_labels(threat, task, batch.labels, batch.x, settings)
    return outcome._replace(calls=outcome.calls + draws + int(batch.labels is None), labels=moved)
