"""Reading and checking what users pass."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfadv.core.tensors import require


def as_tensor(value: Any) -> Any:
    """Converts lists and strings, and leaves the rest to Keras."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "UO":
        value = value.tolist()
    if isinstance(value, list | tuple | range) and not any(map(keras.backend.is_keras_tensor, value)):
        if len(value) and isinstance(value[0], np.ndarray):
            if len({np.shape(item) for item in value}) > 1:
                raise ValueError("The arrays in a batch must have one shape. For clips, use tfadv.audio.pad.")
            value = np.stack(value)  # TensorFlow would read them number by number, and lose their dtype.
        return tf.convert_to_tensor(value)
    return tf.constant(value) if isinstance(value, str) else value


def restore(value: Any) -> Any:
    """Rebuilds an argument that comes from a saved config."""
    return keras.saving.deserialize_keras_object(value) if isinstance(value, dict) else value


def split_inputs(inputs: Any, name: str | None, names: Sequence[str]) -> tuple[Any, dict[str, Any]]:
    """Returns the attacked input and the others, from a dict of all a model's inputs or a list in its own order."""
    if isinstance(inputs, list | tuple) and len(inputs) == len(names) > 1:
        inputs = dict(zip(names, inputs, strict=True))
    if not isinstance(inputs, Mapping):
        return inputs, {}
    if name is None and len(inputs) == 1:
        (name,) = inputs
    if name not in inputs:
        raise ValueError(f"Choose which of the inputs {list(inputs)} to attack with input=; got {name!r}.")
    return inputs[name], {key: as_tensor(value) for key, value in inputs.items() if key != name}


def whole_number(name: str, value: Any, least: int) -> int:
    """Checks the setting `name`, and returns it as an `int`."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def amount(name: str, value: Any, most: float = math.inf) -> float:
    """Checks that the setting `name` is finite and from 0 to `most`, and returns it as a `float`."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= most or math.isinf(value):
        limit = "of at least 0" if math.isinf(most) else f"from 0 to {most}"
        raise ValueError(f"{name} must be one finite number {limit}, not {value!r}.")
    return float(value)


def check_images(attack: str, inputs: tf.Tensor) -> None:
    """Refuses what is not a batch of images. `attack` is named in the message."""
    if inputs.shape.rank != 4 or inputs.shape[-1] is None or 0 in inputs.shape[1:]:
        raise ValueError(
            f"{attack} needs images of shape (batch, height, width, channels), not {inputs.shape}. Use image[None] for "
            "a single image, and images[..., None] for grey ones without a channel axis."
        )


def per_example(name: str, value: Any, x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Returns one value for each example, from a scalar or from as many values."""
    values, batch = tf.reshape(tf.cast(value, dtype), [-1]), tf.shape(x)[0]
    require(
        (tf.size(values) == 1) | (tf.size(values) == batch),
        f"{name} must be one number, or one for each of the {{}} examples, but has {{}}.",
        batch,
        tf.size(values),
    )
    return tf.broadcast_to(values, [batch])


def labels(name: str, value: Any, x: tf.Tensor) -> tf.Tensor | None:
    """Returns labels with one row for each example. A single class or transcript stands for all."""
    if value is None:
        return None
    value, batch = tf.convert_to_tensor(value), tf.shape(x)[0]
    if value.shape.rank == 0:
        return tf.fill([batch], value)
    given = tf.shape(value)[0]
    require(given == batch, f"There are {{}} examples, but {name} has {{}} rows.", batch, given)
    return value


def lengths(value: Any, x: tf.Tensor) -> tf.Tensor:
    """Returns each example's length without its padding."""
    ends, padded = per_example("lengths", value, x, tf.int32), tf.shape(x)[1]
    require((ends > 0) & (ends <= padded), "lengths must be from 1 to the padded length {}: {}.", padded, ends)
    return ends
