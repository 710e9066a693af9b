"""VGG16 up to chosen convolutions, on the fastest path that the device has."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tfadv.engine import hardware
from tfadv.features import pooling, vgg16_weights, winograd
from tfadv.features.base import Features, check_channels


class VGG16(Features):
    """The activations of `layers`, after their ReLUs, for grey or RGB images.

    Args:
        layers: from `"conv1_1"` to `"conv5_3"`, in the network's order.
        load: returns the weights. It runs on first use, so that a layer that is being restored downloads nothing.
    """

    name = "VGG16"
    fusable = True
    # Set these before the first call.
    precision = tf.float32  # The convolutions run in this type.
    smooth_pooling = False

    def __init__(self, layers: tuple[str, ...], load: Callable[[], list[np.ndarray]]) -> None:
        self.layers = layers
        self.device = hardware.current()
        self._load = load

    def __call__(self, images: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, ...]:
        check_channels(self.name, images)
        mean, convolutions = self._tensors
        x = (images - low) / (high - low) - mean
        missing = tf.maximum(_stride(self.layers[-1]) - tf.shape(x)[1:3], 0)  # Pooling must leave one pixel.
        x = tf.pad(x, [[0, 0], [0, missing[0]], [0, missing[1]], [0, 0]])
        x = tf.cast(tf.ensure_shape(x, [None, None, None, 3]), self.precision)
        names = vgg16_weights.up_to(self.layers[-1])
        chosen = []
        for name, following, (convolve, bias) in zip(names, (*names[1:], ""), convolutions, strict=True):
            linear = convolve(x)
            x = tf.nn.relu(linear + bias)
            if name in self.layers:
                chosen.append(tf.cast(x, tf.float32))
            if following.endswith("_1"):
                # With the true gradient, pooling before the ReLU gives the same result with a quarter of its work.
                x = self._pool(x) if self.smooth_pooling else tf.nn.relu(self._pool(linear) + bias)
        return tuple(chosen)

    def zeros(self, images: tf.Tensor) -> tuple[tf.Tensor, ...]:
        sides = tf.maximum(tf.shape(images)[1:3], _stride(self.layers[-1]))
        return tuple(
            tf.zeros([tf.shape(images)[0], *tf.unstack(sides // _stride(name)), min(64 * _stride(name), 512)])
            for name in self.layers
        )

    def snapshot(self) -> Self:
        copy = super().snapshot()
        if not hardware.current().xla:
            copy.device = hardware.current()
            copy.set_weights(self._weights)
        return copy

    def get_config(self) -> dict[str, Any]:
        features = self.layers[0] if len(self.layers) == 1 else list(self.layers)
        return {"features": features, **({} if self.precision == tf.float32 else {"mixed_precision": True})}

    def get_weights(self) -> list[np.ndarray]:
        return self._weights

    def set_weights(self, weights: list[np.ndarray]) -> None:
        self._weights = weights
        for derived in ("_tensors", "_identity"):
            self.__dict__.pop(derived, None)

    def _pool(self, x: tf.Tensor) -> tf.Tensor:
        pooled = pooling.max_pool(tf.cast(x, tf.float32), xla=self.device.xla, smooth=self.smooth_pooling)
        return tf.cast(pooled, self.precision)

    # Equal networks share their compiled programs.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, VGG16) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @functools.cached_property
    def _weights(self) -> list[np.ndarray]:
        return self._load()

    @functools.cached_property
    def _identity(self) -> tuple[Any, ...]:
        weights = hashlib.sha256(b"".join(array.tobytes() for array in self._weights)).digest()
        return self.layers, self.device, self.full_size, self.precision, self.smooth_pooling, weights

    @functools.cached_property
    def _tensors(self) -> tuple[tf.Tensor, list[tuple[Any, tf.Tensor]]]:
        def prepare(kernel: np.ndarray) -> Any:
            # With three input channels there is too little arithmetic to pay for Winograd's transforms.
            if self.device.winograd and kernel.shape[2] > 3 and self.precision == tf.float32:
                if self.device.xla:
                    return winograd.Convolution(kernel, self.full_size)
                if not self.full_size:  # oneDNN would keep megabytes for each size of image.
                    return winograd.UnfusedConvolution(kernel)
            # Outside XLA, oneDNN may be very slow on one image unless the filters are a constant of that very graph.
            filters = tf.constant(kernel) if self.device.xla else kernel
            return functools.partial(tf.nn.conv2d, filters=filters, strides=1, padding="SAME")

        mean, *arrays = self._weights
        arrays = [array.astype(self.precision.as_numpy_dtype) for array in arrays]
        with tf.init_scope():  # The tensors are made once, and are not copied into each graph.
            pairs = zip(arrays[::2], arrays[1::2], strict=True)
            return tf.constant(mean), [(prepare(kernel), tf.constant(bias)) for kernel, bias in pairs]


def _stride(layer: str) -> int:
    """By how much the poolings before this layer have shrunk the image."""
    return 2 ** (int(layer[4]) - 1)
