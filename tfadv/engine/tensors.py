"""Small operations on batches. The first axis always counts examples, and no operation mixes them."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def example_axes(x: tf.Tensor) -> list[int]:
    return list(range(1, x.shape.rank))


def axis_size(x: tf.Tensor, axis: int) -> tf.Tensor | int:
    """A plain number where the size is known while tracing, so that shapes and checks can use it."""
    return tf.shape(x)[axis] if x.shape[axis] is None else x.shape[axis]


def expand_like(values: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Appends axes of length 1 to `values` until it has the rank of `x`."""
    return values[(..., *[None] * (x.shape.rank - values.shape.rank))]


def divide_by(x: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Divides each example by its own size, and leaves an example of size 0 at 0."""
    return x / expand_like(tf.where(size > 0, size, 1.0), x)


def count(flags: tf.Tensor, axis: int | list[int]) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(flags, tf.float32), axis)


def in_chunks(function: Callable[[Any], tf.Tensor], batch: Any, size: tf.Tensor) -> tf.Tensor:
    """Applies `function` to `size` examples at a time. The last chunk is filled up, so all have one shape."""
    total = tf.shape(tf.nest.flatten(batch)[0])[0]
    indices = tf.reshape(tf.minimum(tf.range(-(-total // size) * size), total - 1), [-1, size])
    results = tf.map_fn(
        lambda chunk: function(tf.nest.map_structure(lambda part: tf.gather(part, chunk), batch)),
        indices,
        fn_output_signature=tf.float32,
        parallel_iterations=1,
    )
    return tf.reshape(results, tf.concat([[-1], tf.shape(results)[2:]], 0))[:total]


def require(condition: tf.Tensor | bool, message: str, *values: Any) -> None:
    """Checks users' input. Raises `ValueError`, or `tf.errors.InvalidArgumentError` once a graph runs.

    Each `{}` in `message` is filled from `values`.
    """
    holds = condition if isinstance(condition, bool) else tf.reduce_all(condition)
    if isinstance(holds, bool) or tf.executing_eagerly():
        if not holds:
            raise ValueError(message.format(*map(_show, values)))
    else:
        tf.debugging.Assert(holds, [tf.strings.format(message, list(values)) if values else message])


def _show(value: Any) -> str:
    value = tf.get_static_value(value) if tf.is_tensor(value) else value
    return value.decode() if isinstance(value, bytes) else str(value)
