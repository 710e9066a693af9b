"""Going on with fewer examples at a time when a device runs out of memory."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfadv.core.tensors import take
from tfadv.engine import hardware


class MemoryLimit:
    """Splits a batch that does not fit into halves, and remembers the size for later batches of the same shape."""

    def __init__(self) -> None:
        self._most: dict[tuple[int, ...], int] = {}

    def run(self, function: Callable[[Any], Any], batch: Any) -> Any:
        """Returns `function(batch)`. Both are nests whose tensors have one row for each example.

        A graph cannot catch an error, and a model whose calls count must not be asked twice, so those get one try.
        """
        if not tf.executing_eagerly() or hardware.current() is hardware.Device.METERED:
            return function(batch)
        examples, *sides = tf.nest.flatten(batch)[0].shape
        if examples <= self._most.get(shape := tuple(sides), math.inf):
            try:
                return function(batch)
            except tf.errors.ResourceExhaustedError:
                if examples == 1:
                    raise
                self._most[shape] = 2 ** ((examples - 1).bit_length() - 1)  # Powers of two keep the sizes few.
        size = self._most[shape]
        parts = [self.run(function, take(batch, tf.range(examples)[at : at + size])) for at in range(0, examples, size)]
        return tf.nest.map_structure(lambda *rows: tf.concat(rows, 0), *parts)
