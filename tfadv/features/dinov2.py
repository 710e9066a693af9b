"""DINOv2's small vision transformer, which learnt its features without labels.

Reference: Oquab et al., "DINOv2: Learning Robust Visual Features without Supervision".
"""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, override

import keras
import numpy as np
import safetensors
import safetensors.numpy
import tensorflow as tf
from keras import layers
from keras.initializers import Constant

from tfadv.core.tensors import axis_size
from tfadv.engine import views
from tfadv.features.base import Features, check_channels
from tfadv.io import hub

NAME = "dinov2"
PATCH = 14
_HEAD_WIDTH = 64
_ARRAYS_IN_A_BLOCK = 12


# The weights are given as initial values, since an assignment inside one replica would not reach the other devices.
def _dense(kernel: np.ndarray, bias: np.ndarray, activation: str | None = None) -> keras.Layer:
    initial = {"kernel_initializer": Constant(kernel), "bias_initializer": Constant(bias)}
    layer = layers.Dense(len(bias), activation, dtype="float32", **initial)
    layer.build((None, None, len(kernel)))
    return layer


def _norm(scale: np.ndarray, shift: np.ndarray) -> keras.Layer:
    initial = {"gamma_initializer": Constant(scale), "beta_initializer": Constant(shift)}
    layer = layers.LayerNormalization(epsilon=1e-6, dtype="float32", **initial)
    layer.build((None, None, len(scale)))
    return layer


class Block(keras.Layer):
    """Self-attention and a two-layer network, each added to the tokens.

    The gradient treats the attention weights as constants. That is cheaper, and transfers as well.
    """

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        super().__init__(dtype="float32")
        self.width = len(arrays[0])
        self.first_norm, self.queries_keys_values = _norm(*arrays[:2]), _dense(arrays[2], arrays[3])
        self.projection, self.second_norm = _dense(arrays[4], arrays[5]), _norm(*arrays[6:8])
        self.expansion, self.reduction = _dense(arrays[8], arrays[9], "gelu"), _dense(arrays[10], arrays[11])
        self.built = True

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        batch, count = axis_size(tokens, 0), axis_size(tokens, 1)
        heads = [batch, count, 3, self.width // _HEAD_WIDTH, _HEAD_WIDTH]
        mixed = tf.reshape(self.queries_keys_values(self.first_norm(tokens)), heads)
        queries, keys, values = tf.unstack(tf.transpose(mixed, [2, 0, 3, 1, 4]))
        attention = tf.nn.softmax(tf.matmul(queries * _HEAD_WIDTH**-0.5, keys, transpose_b=True))
        attended = tf.stop_gradient(attention) @ values
        tokens += self.projection(tf.reshape(tf.transpose(attended, [0, 2, 1, 3]), [batch, count, self.width]))
        return tokens + self.reduction(self.expansion(self.second_norm(tokens)))


class Transformer(keras.Layer):
    """Maps standardised RGB images, whose sides are multiples of 14, to the class token and then one for each patch.

    Args:
        arrays: as from `from_checkpoint`. They decide the width and the number of blocks.
    """

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        super().__init__(name=NAME, dtype="float32", trainable=False)
        class_token, positions, kernel, bias, *blocks, scale, shift = arrays
        self.width = len(bias)
        self.class_token = self.add_weight(class_token.shape, Constant(class_token))
        self.positions = self.add_weight(positions.shape, Constant(positions))
        self.embedding, self.norm = _dense(kernel, bias), _norm(scale, shift)
        self.blocks = [Block(block) for block in itertools.batched(blocks, _ARRAYS_IN_A_BLOCK, strict=True)]
        self.built = True

    def call(self, images: tf.Tensor) -> tf.Tensor:
        batch, rows, columns = axis_size(images, 0), axis_size(images, 1) // PATCH, axis_size(images, 2) // PATCH
        patches = tf.transpose(tf.reshape(images, [batch, rows, PATCH, columns, PATCH, 3]), [0, 1, 3, 2, 4, 5])
        tokens = self.embedding(tf.reshape(patches, [batch, rows * columns, PATCH * PATCH * 3]))
        down, across = (_bicubic(self.positions.shape[0], side) for side in (rows, columns))
        positions = tf.einsum("xj,yjc->yxc", across, tf.einsum("yi,ijc->yjc", down, self.positions))
        tokens += tf.reshape(positions, [rows * columns, self.width])
        tokens = tf.concat([tf.broadcast_to(self.class_token, [batch, 1, self.width]), tokens], 1)
        for block in self.blocks:
            tokens = block(tokens)
        return self.norm(tokens)


class DINOv2(Features):
    """The last tokens, for grey or RGB images. A side that is no multiple of 14 is stretched to the next one.

    Args:
        load: returns the weights. It runs on first use, so that a layer that is being restored downloads nothing.
    """

    name = "DINOv2"
    max_pixels = 600_000  # Attention takes memory by the square of this: about 3 GB here.

    def __init__(self, load: Callable[[], list[np.ndarray]]) -> None:
        self._load = load

    @override
    def __call__(self, images: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, ...]:
        check_channels(self.name, images)
        x = ((images - low) / (high - low) - hub.IMAGENET_MEAN) / hub.IMAGENET_STD
        x = views.resize(x, *tf.unstack(-(-tf.shape(x)[1:3] // PATCH) * PATCH))
        return (self._transformer(tf.ensure_shape(x, [None, None, None, 3])),)

    @override
    def revision(self, images: tf.Tensor) -> object:
        # This runs before a trace. Were the variables made during one, TensorFlow would trace everything twice.
        return self._transformer

    @override
    def get_config(self) -> dict[str, Any]:
        return {"features": NAME}

    @override
    def get_weights(self) -> list[np.ndarray]:
        return self._weights

    @override
    def set_weights(self, weights: list[np.ndarray]) -> None:
        self._weights = weights
        self.__dict__.pop("_transformer", None)

    @functools.cached_property
    def _weights(self) -> list[np.ndarray]:
        return self._load()

    @functools.cached_property
    def _transformer(self) -> Transformer:
        with tf.init_scope():
            return Transformer(self._weights)


def from_checkpoint(path: str | os.PathLike[str] | None = None) -> list[np.ndarray]:
    """The arrays of `Transformer`, from a safetensors file in the layout of the hub's. Without `path`, from the hub."""
    if path is None:
        return _arrays(hub.DINOV2.load())
    try:
        return _arrays(safetensors.numpy.load_file(path))
    except (safetensors.SafetensorError, OSError, KeyError) as error:
        raise ValueError(f"{path} is not a safetensors file with {hub.DINOV2.repository}: {error}") from error


def _arrays(tensors: hub.Weights) -> list[np.ndarray]:
    def pair(module: str) -> list[np.ndarray]:
        return [tensors[f"{module}.weight"].T, tensors[f"{module}.bias"]]

    def scaled(module: str, scale: str) -> list[np.ndarray]:
        """The factor that follows a layer goes into that layer's own weights."""
        return [array * tensors[f"{scale}.lambda1"] for array in pair(module)]

    (class_position,), positions = np.split(tensors["embeddings.position_embeddings"][0], [1])
    side, width = round(len(positions) ** 0.5), len(class_position)
    kernel, bias = pair("embeddings.patch_embeddings.projection")
    arrays = [tensors["embeddings.cls_token"] + class_position, positions.reshape(side, side, width)]
    arrays += [kernel.swapaxes(0, 1).reshape(-1, width), bias]
    for index in range(sum(name.endswith("norm1.bias") for name in tensors)):
        block = f"encoder.layer.{index}"
        projections = [pair(f"{block}.attention.attention.{name}") for name in ("query", "key", "value")]
        arrays += pair(f"{block}.norm1") + [np.concatenate(parts, -1) for parts in zip(*projections, strict=True)]
        arrays += scaled(f"{block}.attention.output.dense", f"{block}.layer_scale1")
        arrays += (
            pair(f"{block}.norm2") + pair(f"{block}.mlp.fc1") + scaled(f"{block}.mlp.fc2", f"{block}.layer_scale2")
        )
    return [np.ascontiguousarray(array, np.float32) for array in arrays + pair("layernorm")]


def _bicubic(old: int, new: tf.Tensor | int) -> tf.Tensor:
    """The `(new, old)` matrix of PyTorch's bicubic resizing, by which DINOv2 fits its positions to an image."""
    count = tf.cast(new, tf.float32)
    centres = (tf.cast(tf.range(new), tf.float32)[:, None] + 0.5) * old / count - 0.5
    taps = np.arange(-2, old + 2)
    gap, a = tf.abs(centres - taps), -0.75
    near, far = ((a + 2) * gap - (a + 3)) * gap**2 + 1, a * (((gap - 5) * gap + 8) * gap - 4)
    # A tap beyond the border reads the border's value.
    return tf.where(gap <= 1, near, tf.where(gap < 2, far, 0.0)) @ np.eye(old, dtype=np.float32)[taps.clip(0, old - 1)]
