"""Features from a user's own model, and the reading of NRDM's `features` argument."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfadv.engine import hardware, views
from tfadv.features import dinov2, vgg16_weights
from tfadv.features.base import Features
from tfadv.features.pair import Pair
from tfadv.features.vgg16 import VGG16
from tfadv.victims.victim import Victim


class ModelFeatures(Features):
    """The output of any model. Images reach it in their own units, resized if it accepts one size only."""

    def __init__(self, victim: Victim) -> None:
        self._victim, self.name = victim, victim.name
        inputs = getattr(victim.model, "inputs", None)
        self._shape: Any = inputs[0].shape if inputs and len(inputs[0].shape) == 4 else (None,) * 4
        height, width = self._shape[1:3]
        self.input_shape = self._shape[1:]
        if height and width:
            self.size = height, width

    def __call__(self, images: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return (hardware.avoid_batch_of_one(self._victim, self._fitted(images)),)

    def revision(self, images: tf.Tensor) -> object:
        return self._victim.revision(self._fitted(images))

    def _fitted(self, images: tf.Tensor) -> tf.Tensor:
        if self.size is not None:
            images = tf.ensure_shape(views.resize(images, *self.size), [None, *self.size, None])
        if images.shape[-1] == 1 and self._shape[-1] == 3:
            images = tf.image.grayscale_to_rgb(images)
        return images

    def get_config(self) -> dict[str, Any]:
        return {"features": self._victim.model, "preprocess": self._victim.preprocess}

    def get_weights(self) -> list[np.ndarray]:
        return self._victim.get_weights()

    def set_weights(self, weights: list[np.ndarray]) -> None:
        self._victim.set_weights(weights)


def is_built_in(features: Any) -> bool:
    """Whether `features` names layers of the built-in VGG16, or DINOv2."""
    return all(isinstance(name, str) for name in (features if isinstance(features, tuple | list) else [features]))


def _built_in(names: list[str], weights: Any) -> Features:
    """`weights` is a path, or a list with one for each network. A network without one uses the hub's."""
    has_dinov2 = names[-1:] == [dinov2.NAME]
    layers = tuple(vgg16_weights.KERAS_LAYERS.get(name, name) for name in (names[:-1] if has_dinov2 else names))
    if unknown := [layer for layer in layers if layer not in (*vgg16_weights.LAYERS, dinov2.NAME)]:
        choices = ", ".join((*vgg16_weights.LAYERS, dinov2.NAME))
        raise ValueError(f"VGG16 has no layer {unknown[0]!r}. Choose from: {choices}.")
    if not names or dinov2.NAME in layers or list(layers) != sorted(set(layers)):
        raise ValueError(f"features must name each layer once, in VGG16's order and with dinov2 last, and not {names}.")
    paths = [] if weights is None else list(weights) if isinstance(weights, tuple | list) else [weights]
    if len(paths) > bool(layers) + has_dinov2:
        raise ValueError(f"weights= names {len(paths)} files, which is more than one for each network.")
    following = iter([*paths, None, None])
    networks: list[Any] = []
    if layers:
        networks.append(VGG16(layers, functools.partial(vgg16_weights.from_checkpoint, layers[-1], next(following))))
    if has_dinov2:
        networks.append(dinov2.DINOv2(functools.partial(dinov2.from_checkpoint, next(following))))
    for network in networks[: len(paths)]:  # A wrong path should fail here, and not at the first call.
        network.get_weights()
    return Pair(*networks) if len(networks) == 2 else networks[0]


def resolve(features: Any, preprocess: Callable[[tf.Tensor], tf.Tensor] | None, weights: Any) -> Features:
    """Turns names of built-in features, a model, or a `(model, layer name)` pair into a feature network."""
    if is_built_in(features):
        if preprocess is not None:
            raise ValueError("The built-in networks do their own preprocessing. preprocess= goes with features=model.")
        return _built_in(np.ravel(features).tolist(), weights)
    if weights is not None:
        raise ValueError("weights= is for the built-in networks. A model given as features= brings its own.")

    model, name = features if isinstance(features, tuple | list) else (features, None)
    name = name.name if isinstance(name, keras.Layer) else name
    if _is_keras_vgg16(model):
        name = name or (
            model.layers[-1].name if model.layers[-1].name in vgg16_weights.KERAS_LAYERS else "block3_conv3"
        )
        if preprocess is None and name in vgg16_weights.KERAS_LAYERS:
            layer = vgg16_weights.KERAS_LAYERS[name]
            copied = vgg16_weights.from_keras(model, layer)
            return VGG16((layer,), lambda: copied)
        if preprocess is None:
            raise ValueError(f"Keras's VGG16 needs preprocess= for {name!r}, which is not one of its convolutions.")
    if name is not None:
        model = keras.Model(model.inputs[0], model.get_layer(name).output)
    if len(getattr(model, "outputs", None) or ()) > 1:
        raise ValueError("The model has several outputs. Name one layer with features=(model, name).")
    return ModelFeatures(Victim(model, preprocess))


def _is_keras_vgg16(model: Any) -> bool:
    layers = getattr(model, "layers", [])
    return getattr(model, "name", "") == "vgg16" and len(layers) > 1 and layers[1].name == "block1_conv1"
