"""Tracing a function once for all batch sizes."""

import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfadv.core.tensors import refusal

_TRACING = threading.RLock()  # Keras's layers are not safe to trace from several threads.


def concrete(function: Any, *args: Any) -> Any:
    """Traces a `tf.function` for these arguments or specs."""
    # An error inside `tf.map_fn` leaves a setting on the variable scope, after which `strategy.scope()` fails.
    # Entering the scope again makes a copy of it, so that a failure leaves the original unchanged.
    with _TRACING, tf.compat.v1.variable_scope(tf.compat.v1.get_variable_scope(), auxiliary_name_scope=False):
        return function.get_concrete_function(*args)


class Tracer:
    """Traces a user's function once for each signature. It uses AutoGraph, which is slow, only if it must."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._plain, self._with_autograph = (tf.function(function, autograph=autograph) for autograph in (False, True))

    def trace(self, *specs: Any) -> Any:
        try:
            return concrete(self._plain, *specs)
        except tf.errors.OperatorNotAllowedInGraphError:  # The function branches or loops on a tensor.
            return concrete(self._with_autograph, *specs)


class Graph:
    """A `tf.function` that serves every batch size with one trace, and is hidden from Keras's tracking.

    Args:
        function: takes nests of tensors and of plain values.
        any_size: leave every axis but the last unknown. Otherwise an axis becomes unknown once it has varied.
        xla: compile with XLA. The function must then draw no random numbers, and hold no convolution in a loop.
    """

    def __init__(self, function: Callable[..., Any], *, any_size: bool = False, xla: bool = False) -> None:
        self._python_function, self._any_size, self._xla = function, any_size, xla
        self._start_over(None)

    @property
    def trace_count(self) -> int:
        return self._function.experimental_get_tracing_count()

    @property
    def last_input_shape(self) -> tf.TensorShape | None:
        """The first argument's shape in the latest trace."""
        return next((shapes[0] for shapes, _ in reversed(self._traces.values())), None)

    def __call__(self, *args: Any, revision: object = None) -> Any:
        """Runs the function. A `revision` that differs from the last call's drops all traces first."""
        if revision is not self._revision:
            self._start_over(revision)
        leaves = tf.nest.flatten(args)
        # A trace reads the copies of mirrored variables that live on the device in scope.
        kind = str((tf.constant(0.0).device, tf.nest.map_structure(self._kind, args)))
        shapes = [self._relax(x.shape) if tf.is_tensor(x) else tf.TensorShape([]) for x in leaves]
        known, trace = self._traces.get(kind, (shapes, None))
        shapes = [old.most_specific_compatible_shape(new) for old, new in zip(known, shapes, strict=True)]
        if trace is None or shapes != known:
            specs = [tf.TensorSpec(s, x.dtype) if tf.is_tensor(x) else x for x, s in zip(leaves, shapes, strict=True)]
            trace = concrete(self._function, *tf.nest.pack_sequence_as(args, specs))
            self._traces[kind] = shapes, trace
        try:
            return trace(*args)
        except tf.errors.InvalidArgumentError as error:
            if message := refusal(error):
                raise ValueError(message) from None
            raise

    def _start_over(self, revision: object) -> None:
        self._function = tf.function(self._python_function, jit_compile=self._xla or None, autograph=False)
        self._traces: dict[str, tuple[list[tf.TensorShape], Any]] = {}
        self._revision = revision

    def _kind(self, x: Any) -> Any:
        """What two arguments must have in common to share a trace."""
        if not tf.is_tensor(x):
            return x
        return x.dtype, self._relax(x.shape) if self._any_size else x.shape.rank

    def _relax(self, shape: tf.TensorShape) -> tf.TensorShape:
        unknown = max(shape.rank - 1, 1) if self._any_size else 1
        return tf.TensorShape([None if axis < unknown else size for axis, size in enumerate(shape)])
