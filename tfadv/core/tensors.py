"""Small operations on batches. The first axis always counts examples, and no operation mixes them."""

import contextlib
import contextvars
import re
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

_collected: contextvars.ContextVar[list[tf.Tensor] | None] = contextvars.ContextVar("requirements", default=None)


def example_axes(x: tf.Tensor) -> list[int]:
    """All axes but the batch's."""
    return list(range(1, x.shape.rank))


def axis_size(x: tf.Tensor, axis: int) -> tf.Tensor | int:
    """A plain number where the size is known while tracing, so that shapes and checks can use it."""
    return tf.shape(x)[axis] if x.shape[axis] is None else x.shape[axis]


def expand_like(values: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Appends axes of length 1 to `values` until it has the rank of `x`."""
    return values[(..., *[None] * (x.shape.rank - values.shape.rank))]


def spread_over(values: tf.Tensor, layer: tf.Tensor) -> tf.Tensor:
    """The same for a network's inner tensor, whose first axis may hold several rows for each example."""
    rows = tf.shape(layer, tf.int64)[0]
    return expand_like(tf.gather(values, tf.range(rows) * tf.size(values, tf.int64) // rows), layer)


def divide_by(x: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Divides each example by its own size, and leaves an example of size 0 at 0."""
    return x / expand_like(tf.where(size > 0, size, 1.0), x)


def largest(x: tf.Tensor) -> tf.Tensor:
    """The largest magnitude in each example."""
    return tf.reduce_max(tf.abs(x), example_axes(x))


def unit_length(x: tf.Tensor) -> tf.Tensor:
    """Scales each example to a length of 1, and leaves one of zeros as it is."""
    x = divide_by(x, largest(x))  # The squares of tiny values would underflow.
    return divide_by(x, tf.sqrt(tf.reduce_sum(tf.square(x), example_axes(x))))


def unit_sum(x: tf.Tensor) -> tf.Tensor:
    """Scales each example so that its magnitudes sum to 1, and leaves one of zeros as it is."""
    return divide_by(x, tf.reduce_sum(tf.abs(x), example_axes(x)))


def count(flags: tf.Tensor, axis: int | list[int]) -> tf.Tensor:
    """The number of true flags, as a float."""
    return tf.reduce_sum(tf.cast(flags, tf.float32), axis)


def take(batch: Any, rows: tf.Tensor) -> Any:
    """Those rows of every tensor in a nest."""
    return tf.nest.map_structure(lambda part: tf.gather(part, rows) if tf.is_tensor(part) else part, batch)


def put(batch: Any, rows: tf.Tensor, parts: Any) -> Any:
    """A nest with those rows of every tensor replaced by `parts`."""
    return tf.nest.map_structure(lambda old, new: tf.tensor_scatter_nd_update(old, rows[:, None], new), batch, parts)


def shaped_like(nest: Any, model: Any) -> Any:
    """Gives each tensor the static shape of its counterpart in `model`, which a loop's state must keep."""
    return tf.nest.map_structure(lambda new, old: tf.ensure_shape(new, old.shape), nest, model)


def choose(condition: tf.Tensor, first: Any, second: Any) -> Any:
    """For each example, its part of the first nest where the condition holds, and else of the second."""
    # This op copies whole rows. `tf.where` would broadcast the condition, which takes several times as long.
    return tf.nest.map_structure(lambda a, b: tf.raw_ops.Select(condition=condition, x=a, y=b), first, second)


def in_chunks(function: Callable[[Any], Any], batch: Any, size: tf.Tensor | int, *, fill: bool = False) -> Any:
    """Applies `function` to `size` examples at a time. With `fill`, the last chunk is filled up to that size."""
    total = tf.shape(tf.nest.flatten(batch)[0])[0]
    starts = tf.range(0, total, size)
    return in_slices(function, batch, tf.fill(tf.shape(starts), size) if fill else tf.minimum(size, total - starts))


def in_slices(function: Callable[[Any], Any], batch: Any, sizes: tf.Tensor, together: int = 1) -> Any:
    """Applies `function` to consecutive slices of these sizes, and joins the nests of tensors that it returns.

    A slice that passes the batch's end repeats its last example. `together` slices may run at the same time.
    """
    total, chunks, ends = tf.shape(tf.nest.flatten(batch)[0])[0], tf.size(sizes), tf.cumsum(sizes)

    def run(index: tf.Tensor) -> Any:
        return function(take(batch, tf.minimum(tf.range(ends[index] - sizes[index], ends[index]), total - 1)))

    traced = tf.function(run, autograph=False).get_concrete_function(tf.TensorSpec([], tf.int32))
    parts = tf.nest.flatten(traced.structured_outputs)

    def advance(index: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple[tf.Tensor, list[tf.TensorArray]]:
        results = zip(arrays, tf.nest.flatten(traced(index)), strict=True)
        return index + 1, [array.write(index, result) for array, result in results]

    shapes = [tf.TensorShape([None, *part.shape[1:]]) for part in parts]
    empty = [
        tf.TensorArray(part.dtype, chunks, infer_shape=False, element_shape=shape)
        for part, shape in zip(parts, shapes, strict=True)
    ]
    _, arrays = tf.while_loop(lambda index, _: index < chunks, advance, (0, empty), parallel_iterations=together)
    joined = [tf.ensure_shape(array.concat()[:total], shape) for array, shape in zip(arrays, shapes, strict=True)]
    return tf.nest.pack_sequence_as(traced.structured_outputs, joined)


def require(condition: tf.Tensor | bool, message: str, *values: Any, error: type[Exception] = ValueError) -> None:
    """Checks users' input. Raises `error`, or `tf.errors.InvalidArgumentError` once a graph runs.

    Each `{}` in `message` is filled from `values`.
    """
    holds = condition if isinstance(condition, bool) else tf.reduce_all(condition)
    if isinstance(holds, bool) or tf.executing_eagerly():
        if not holds:
            raise error(message.format(*map(_show, values)))
    elif (collected := _collected.get()) is not None:
        collected.append(holds)
    else:
        tf.debugging.Assert(holds, [tf.strings.format(message, list(values)) if values else message])


@contextlib.contextmanager
def collected_requirements() -> Iterator[list[tf.Tensor]]:
    """Makes `require` add its condition to a list and raise nothing. XLA can neither format nor raise a message."""
    conditions: list[tf.Tensor] = []
    token = _collected.set(conditions)
    try:
        yield conditions
    finally:
        _collected.reset(token)


def refusal(error: tf.errors.InvalidArgumentError) -> str | None:
    """The message of the `require` that failed in a graph, if that is the error's cause."""
    found = re.search(r"assertion failed: \[(.*)\]", error.message)
    return found[1].encode().decode("unicode_escape") if found else None


def _show(value: Any) -> str:
    value = tf.get_static_value(value) if tf.is_tensor(value) else value
    return value.decode() if isinstance(value, bytes) else str(value)
