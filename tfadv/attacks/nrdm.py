"""The Neural Representation Distortion Method."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, Self, override

import keras
import tensorflow as tf

from tfadv.attacks.base import Attack
from tfadv.attacks.batch import Batch
from tfadv.attacks.nrdm_presets import Recipe, default_features, read_preset
from tfadv.attacks.saving import load_arrays, save_arrays
from tfadv.core import arguments
from tfadv.core.tensors import in_chunks, require
from tfadv.engine import hardware
from tfadv.engine.loop import Outcome, Search
from tfadv.engine.objective import Objective
from tfadv.engine.updates import Step
from tfadv.features import custom, fitted
from tfadv.features.base import Features
from tfadv.features.dinov2 import DINOv2
from tfadv.features.pair import Pair
from tfadv.features.vgg16 import VGG16
from tfadv.objectives.distortion import Blend, Distortion, FeatureObjective, FittedDistortion, TokenDistortion
from tfadv.threats.allowed import AllowedSet


@keras.saving.register_keras_serializable("tfadv")
class NRDM(Attack):
    """Perturbs images so that their VGG16 features move as far as possible. It needs no victim and no labels.

    Maximises `|F(x') - F(x)|` subject to `|x' - x| <= epsilon`, from a random start.

    >>> nrdm = tfadv.NRDM(epsilon=16, value_range=(0, 255))
    >>> adversarial = nrdm(images)

    Reference: "Task-generalizable Adversarial Attack based on Perceptual Metric".

    Args:
        epsilon, norm, threat, value_range, seed: as for every `Attack`.
        preset: `"default"`, `"strong"`, `"dense"`, `"paper"`, `"paper-dim"` or `"ssp"`.
        steps: replaces the preset's number of gradients.
        features: a layer of the built-in VGG16, `"dinov2"`, or a list of these; a model whose output to distort; or
            `(model, layer name)`. By default, the preset's.
        preprocess: maps images to what a `features` model expects.
        weights: a local safetensors file in place of the download, or a list with VGG16's and then DINOv2's.
        dinov2_share: how much of each gradient is DINOv2's, if `features` names both networks.
        mixed_precision: run the built-in VGG16 in bfloat16. That is for GPUs; on a CPU it is slower.
        **kwargs: any field of `Recipe`, to replace the preset's, and Keras's layer arguments.
    """

    def __init__(
        self,
        *,
        value_range: Any,
        preset: str = "default",
        steps: int | None = None,
        features: Any = None,
        preprocess: Callable[[tf.Tensor], tf.Tensor] | None = None,
        weights: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
        dinov2_share: float | None = None,
        mixed_precision: bool = False,
        **kwargs: Any,
    ) -> None:
        features = default_features(preset) if features is None else features
        network = custom.resolve(features, preprocess, weights)
        preset_steps, settings = read_preset(preset, features, network, value_range)
        if "sizes" in kwargs:  # The caller's sizes hold for all images.
            kwargs.setdefault("detail_sizes", None)
        recipe = Recipe.take(kwargs, settings)
        _configure(network, recipe, mixed_precision, dinov2_share)
        super().__init__(value_range=value_range, steps=preset_steps if steps is None else steps, **kwargs)
        self._recipe = recipe
        self._features = network

    @property
    def recipe(self) -> Recipe:
        """The preset's settings, with those that replaced them."""
        return self._recipe

    @override
    def check_shape(self, inputs: tf.Tensor) -> None:
        arguments.check_images("NRDM", inputs)
        require(
            self._pixels(inputs) <= self._features.max_pixels,
            f"These settings take features at full size, which is limited to {self._features.max_pixels:,} pixels; "
            "the image has {}. Use the default preset or sizes=, or shrink the image.",
            self._pixels(inputs),
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **dataclasses.asdict(self.recipe), **self._features.get_config()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        # A config holds resolved settings. The paper's preset gives a neutral value to any that an older file lacks.
        return cls(**{"preset": "paper", **config})

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        save_arrays(store, self._features.get_weights())

    def load_own_variables(self, store: Any) -> None:
        self._features.set_weights(load_arrays(store))
        self.forget_traces()

    @override
    def perturb(self, batch: Batch, steps: tf.Tensor) -> Outcome:
        search = self._search()
        return self._in_chunks(lambda chunk: search.run(self.allowed(chunk), chunk.keys, steps), batch)

    @override
    def objective_gradient(self, batch: Batch, x: tf.Tensor, step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        search = self._search(one_step=True)

        def read(chunk: Batch) -> Any:
            return search.read_once(Step(chunk.start, self.allowed(chunk), chunk.keys, step, step + 1))[:2]

        return self._in_chunks(read, batch._replace(start=x))

    @override
    def network_shape(self) -> Sequence[int | None] | None:
        return self._features.input_shape

    @override
    def source(self) -> str:
        return self._features.name

    @override
    def _revision(self, batch: Batch) -> object:
        return self._features.revision(batch.x)

    def _pixels(self, images: tf.Tensor) -> tf.Tensor:
        size = self._features.size
        return tf.constant(size[0] * size[1]) if size else self.recipe.view().pixels(images)

    def _search(self, *, one_step: bool = False) -> Search:
        view = self.recipe.view()
        objective = self._objective(self._features, prepares_every_step=one_step or view.period is None)
        return Search(objective, self.recipe.update(), view, AllowedSet.sample)

    def _objective(self, network: Features, prepares_every_step: bool) -> Objective:
        if isinstance(network, Pair):
            parts = [self._objective(part, prepares_every_step) for part in (network.vgg16, network.dinov2)]
            return Blend(parts, [1 - network.dinov2_share, network.dinov2_share])
        recipe, (low, high) = self.recipe, (tf.constant(end, tf.float32) for end in self.value_range)
        objective: FeatureObjective
        if isinstance(network, DINOv2):
            objective = TokenDistortion(network, low, high)
        elif isinstance(weights := recipe.channel_weights, str):
            objective = FittedDistortion(network, low, high, fitted.pair_weights(weights), recipe.amplification)
        else:
            usual = max(recipe.sizes) if recipe.sizes and recipe.detail_sizes else None
            objective = Distortion(network, low, high, weights, recipe.amplification, usual)
        objective.prepares_every_step = prepares_every_step
        return objective

    def _in_chunks(self, function: Callable[[Batch], Any], batch: Batch) -> Any:
        size = hardware.current().chunk_size(tf.shape(batch.x)[0], self._pixels(batch.x))
        return in_chunks(function, batch, size, fill=True)


def _configure(network: Features, recipe: Recipe, mixed_precision: bool, dinov2_share: float | None) -> None:
    """Gives the network the settings that are its own, and refuses those that it would ignore."""
    if dinov2_share is not None:
        if not isinstance(network, Pair):
            raise ValueError('dinov2_share goes with features that name both a layer of VGG16 and "dinov2".')
        network.dinov2_share = arguments.amount("dinov2_share", dinov2_share, 1)
    network = network.vgg16 if isinstance(network, Pair) else network
    network.full_size = not recipe.sizes
    if isinstance(recipe.channel_weights, str) and getattr(network, "layers", None) != ("conv3_3",):
        raise ValueError(f"channel_weights={recipe.channel_weights!r} is for VGG16's conv3_3 alone.")
    if isinstance(network, DINOv2) and (recipe.channel_weights or recipe.amplification != 1):
        raise ValueError("DINOv2's objective is a cosine, which takes no channel_weights and no amplification.")
    if isinstance(network, VGG16):
        network.precision = tf.bfloat16 if mixed_precision else tf.float32
        network.smooth_pooling = bool(recipe.smooth_pooling)
    elif mixed_precision:
        raise ValueError("mixed_precision is for the built-in VGG16. Give your own model a Keras dtype policy.")
    elif recipe.smooth_pooling:
        raise ValueError("smooth_pooling is for VGG16, and not for another model's features.")
