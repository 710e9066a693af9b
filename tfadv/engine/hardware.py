"""Which kernels and batch sizes suit each device. Other modules ask `Device`, and never look for hardware themselves.

The loop itself always stays a graph `while_loop`: on a CPU, a convolution inside an XLA loop is many times slower.
"""

import contextlib
import contextvars
import enum
import os
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tfadv.core.tensors import take

# The feature network sees this many pixels at once. A CPU's cache holds the activations of only one photo.
_CPU_PIXELS = 160 * 160
_GPU_PIXELS = 64 * 300 * 300


class Device(enum.Enum):
    """What a graph is traced for."""

    CPU = "cpu"
    GPU = "gpu"
    SERVER = "server"  # This is a CPU without XLA, as in TF Serving.
    METERED = "metered"  # Each call of the model counts, so no batch is filled up with copies.

    @property
    def xla(self) -> bool:
        return self is not Device.SERVER

    @property
    def winograd(self) -> bool:
        """Whether to use our own 3x3 convolution. A GPU has cuDNN's."""
        return self is not Device.GPU

    @property
    def resize_by_matmul(self) -> bool:
        """TensorFlow's antialiased resize has no GPU kernel. On a CPU, oneDNN keeps megabytes for each matmul shape."""
        return self is Device.GPU

    @property
    def rounds_by_shape(self) -> bool:
        """Whether a model's answer may differ in its third digit from one batch size to another, as under TF32."""
        return self is Device.GPU

    def chunk_size(self, examples: tf.Tensor, pixels: tf.Tensor) -> tf.Tensor:
        """How many examples of `pixels` pixels to run together. XLA compiles once for each answer."""
        if self is not Device.GPU:  # A CPU ignores `examples`, so that batching cannot change a result.
            return tf.clip_by_value(_CPU_PIXELS // pixels, 1, 8)
        powers = tf.constant([2**power for power in range(16)])
        return tf.minimum(tf.reduce_min(tf.where(powers >= examples, powers, 2**15)), _GPU_PIXELS // pixels + 1)

    @property
    def batches_together(self) -> int:
        """On a CPU, a second batch keeps the cores busy during operations that use only one."""
        return 1 if self in (Device.GPU, Device.METERED) else 2

    def batch_size(self, values: int) -> int:
        """How many examples of this many values to show a user's model at once."""
        if self is Device.METERED:
            return min(max(3 * 2**18 // values, 1), 512)
        fitting = min(2**23 // values, 512) if self is Device.GPU else min(3 * 2**18 // values, 64)
        return 2 ** (max(fitting, 2 if _doubles_lone_images() else 1).bit_length() - 1)

    def batches(self, examples: tf.Tensor, most: int) -> tf.Tensor:
        """The sizes of the batches for so many examples. The last is filled up to one of a few sizes.

        cuDNN tunes itself for each size, and oneDNN keeps memory for each. Filling costs a CPU more than a GPU, so a
        CPU has more sizes: beside the powers of two, each multiple of an eighth of `most`.
        """
        if self is Device.METERED:
            return tf.minimum(most, examples - tf.range(0, examples, most))
        sizes = {0, most, *(2**power for power in range(most.bit_length()))}
        sizes |= set() if self is Device.GPU else set(range(0, most, max(most // 8, 1)))
        last = tf.gather(sorted(sizes), tf.searchsorted(sorted(sizes), [examples % most]))
        return tf.concat([tf.fill([examples // most], most), last[: tf.sign(last[0])]], 0)


_chosen: contextvars.ContextVar[Device | None] = contextvars.ContextVar("device", default=None)


def current() -> Device:
    """The device of `tracing_for`, or else the best one that is visible."""
    return _chosen.get() or (Device.GPU if tf.config.get_visible_devices("GPU") else Device.CPU)


@contextlib.contextmanager
def tracing_for(device: Device) -> Iterator[None]:
    """Makes `device` the current one in this thread. A `Graph` keeps the traces that it has."""
    token = _chosen.set(device)
    try:
        yield
    finally:
        _chosen.reset(token)


def avoid_batch_of_one(function: Callable[..., Any], *batch: Any) -> Any:
    """Returns `function(*batch)`, for nests of tensors whose first is the input. A lone image may be doubled.

    Where oneDNN has been forced on, TensorFlow 2.22 convolves a batch of one with a kernel that is 200 times slower.
    """
    x = tf.nest.flatten(batch)[0]
    if not _doubles_lone_images() or x.shape.rank != 4:
        return function(*batch)
    rows = tf.range(tf.shape(x)[0])
    return take(function(*take(batch, tf.pad(rows, [[0, tf.cast(tf.size(rows) == 1, tf.int32)]]))), rows)


def _doubles_lone_images() -> bool:
    return os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1" and current() is Device.CPU
