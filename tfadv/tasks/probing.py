"""Finding out once whether yes-or-no outputs are probabilities. A task would else ask the model again on each call."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tfadv.tasks.base import Task
from tfadv.victims.graph.logits import Model, binary_logits


def with_known_outputs(task: Task, model: Model, x: tf.Tensor) -> Task:
    """The task with `from_logits` set, if it has that setting and the model's outputs on `x` each mean yes or no.

    The model is asked once about each row of `x`. Any further calls are versions of the first row.
    """
    fields: Any = task
    if getattr(task, "from_logits", True) is not None or not tf.is_tensor(outputs := model(x)):
        return task
    if not (getattr(task, "multi_label", False) or outputs.shape.rank == 1 or outputs.shape[-1] == 1):
        return task
    model = tf.autograph.experimental.do_not_convert(model)  # It would warn about every line that it cannot read.
    try:
        are_logits = np.array_equal(binary_logits(outputs, None, model, x), outputs)
    except (ValueError, tf.errors.InvalidArgumentError):  # All outputs lie in 0..1, and the model refuses wild inputs.
        are_logits = False
    return dataclasses.replace(fields, from_logits=are_logits)
