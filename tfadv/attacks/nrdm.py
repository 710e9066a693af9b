"""The Neural Representation Distortion Method."""

import dataclasses
import importlib.resources
import os
from collections.abc import Callable, Sequence
from typing import Any, Self, override

import keras
import numpy as np
import tensorflow as tf

from tfadv.attacks.base import Attack
from tfadv.attacks.batch import Batch
from tfadv.attacks.saving import load_arrays, save_arrays
from tfadv.attacks.stepping import Stepping
from tfadv.core import arguments
from tfadv.core.tensors import in_chunks, require
from tfadv.engine import hardware, updates, views
from tfadv.engine.loop import Outcome, Search
from tfadv.engine.updates import Step
from tfadv.features import custom
from tfadv.features.base import Features
from tfadv.features.vgg16 import VGG16
from tfadv.objectives.distortion import Distortion
from tfadv.threats import ranges
from tfadv.threats.allowed import AllowedSet

# VGG16's gradient takes about 2 kB for each pixel that it sees.
MAX_FEATURE_PIXELS = 4_000_000


@dataclasses.dataclass(frozen=True)
class Recipe(Stepping):
    """NRDM's settings, beside those of `Stepping`. The defaults are Algorithm 1 of the paper.

    Attributes:
        sizes: features are taken on the image shrunk to these sides, in turn. `None` keeps its size.
        diversity: the probability of a random shrink and shift on each step.
        desaturation: the share of the gradient's colour that is removed.
        channel_weights: one weight for each feature channel, layer after layer.
        detail_sizes: replace `sizes` for an image that is 2 to 5 times as large as the largest of those. A view that
            is larger than all of `sizes` gets equal channel weights.
        amplification: the distance is measured from this multiple of the clean features. Above 1, it pays more to
            erase what the image shows.
        smooth_pooling: give VGG16's max pooling the gradient of average pooling.
    """

    sizes: tuple[int, ...] | None = None
    diversity: float = 0.0
    desaturation: float = 0.0
    channel_weights: tuple[float, ...] | None = None
    detail_sizes: tuple[int, ...] | None = None
    amplification: float = 1.0
    smooth_pooling: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("diversity", "desaturation"):
            self._check(name, lambda name, value: arguments.amount(name, value, 1))
        self._check("channel_weights", arguments.amount, many=True)
        self._check("amplification", arguments.amount)
        for name in ("sizes", "detail_sizes"):
            self._check(name, lambda name, value: arguments.whole_number(name, value, 1), many=True)
        if self.detail_sizes and not self.sizes:
            raise ValueError("detail_sizes goes with sizes.")

    def view(self) -> views.View:
        view = views.Scales(self.sizes, self.detail_sizes) if self.sizes else views.View()
        return views.Diverse(self.diversity, view) if self.diversity else view

    def update(self) -> updates.Update:
        return updates.chain(updates.desaturate(self.desaturation), super().update())


_STRONG_LAYERS = ("conv3_3", "conv4_2", "conv5_1")


def _preset(name: str, features: Any, network: Features, value_range: Any) -> tuple[int, dict[str, Any]]:
    """Returns a preset's number of steps and its settings."""
    low, high = ranges.read(value_range, needed_by="NRDM")
    default: dict[str, Any] = {"relative_step": (1, 0.25), "momentum": 0.5}
    strong: dict[str, Any] = {"relative_step": (0.75, 0.15), "momentum": 0.85, "diversity": 1}
    if isinstance(network, VGG16):
        default.update(sizes=(128, 160, 192), detail_sizes=(384, 160, 512), relative_step=(1.25, 0.4), momentum=0.7)
        default.update(amplification=2, smooth_pooling=True, desaturation=0.3)
        strong = {**default, **strong}
        if custom.is_built_in(features):  # The weights were fitted for these very filters.
            with importlib.resources.files("tfadv.features").joinpath("conv3_3_channel_weights.txt").open() as file:
                fitted = np.loadtxt(file).ravel()
            if network.layers == ("conv3_3",):
                default["channel_weights"] = strong["channel_weights"] = fitted
            elif network.layers == _STRONG_LAYERS:
                strong["channel_weights"] = np.concatenate([np.sqrt(fitted), np.full(512, 2), np.ones(512)])
    presets: dict[str, tuple[int, dict[str, Any]]] = {
        "default": (10, default),
        "strong": (60, strong),
        "paper": (100, {}),
        "paper-dim": (100, {"momentum": 1, "diversity": 0.7}),
        "ssp": (100, {"step_size": np.max(np.subtract(high, low)) / 100}),
    }
    if name not in presets:
        raise ValueError(f"NRDM has no preset {name!r}. Choose from: {', '.join(presets)}.")
    return presets[name]


@keras.saving.register_keras_serializable("tfadv")
class NRDM(Attack):
    """Perturbs images so that their VGG16 features move as far as possible. It needs no victim and no labels.

    Maximises `|F(x') - F(x)|` subject to `|x' - x| <= epsilon`, from a random start.

    >>> nrdm = tfadv.NRDM(epsilon=16, value_range=(0, 255))
    >>> adversarial = nrdm(images)

    Reference: "Task-generalizable Adversarial Attack based on Perceptual Metric".

    Args:
        epsilon, norm, threat, value_range, seed: as for every `Attack`.
        preset: `"default"`, `"strong"`, `"paper"`, `"paper-dim"` or `"ssp"`.
        steps: replaces the preset's number of gradients.
        features: a layer of the built-in VGG16 or a list of them, a model whose output to distort, or
            `(model, layer name)`. By default, the preset's layers.
        preprocess: maps images to what a `features` model expects.
        weights: a local safetensors file for the built-in VGG16, in place of the download.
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
        weights: str | os.PathLike[str] | None = None,
        mixed_precision: bool = False,
        **kwargs: Any,
    ) -> None:
        if features is None:
            features = _STRONG_LAYERS if preset == "strong" else "conv3_3"
        network = custom.resolve(features, preprocess, weights)
        if mixed_precision:
            if not isinstance(network, VGG16):
                raise ValueError("mixed_precision is for the built-in VGG16. Give your own model a Keras dtype policy.")
            network.precision = tf.bfloat16
        preset_steps, settings = _preset(preset, features, network, value_range)
        if "sizes" in kwargs:  # The caller's sizes hold for all images.
            kwargs.setdefault("detail_sizes", None)
        recipe = Recipe.take(kwargs, settings)
        if isinstance(network, VGG16):
            network.smooth_pooling = bool(recipe.smooth_pooling)
        elif recipe.smooth_pooling:
            raise ValueError("smooth_pooling is for VGG16, and not for another model's features.")
        steps = preset_steps if steps is None else steps
        super().__init__(value_range=value_range, steps=steps, **kwargs)
        self._recipe = recipe
        self._features = network
        network.full_size = not self.recipe.sizes

    @property
    def recipe(self) -> Recipe:
        """The preset's settings, with those that replaced them."""
        return self._recipe

    @override
    def check_shape(self, inputs: tf.Tensor) -> None:
        arguments.check_images("NRDM", inputs)
        require(
            self._pixels(inputs) <= MAX_FEATURE_PIXELS,
            f"These settings take features at full size, which is limited to {MAX_FEATURE_PIXELS:,} pixels; the image "
            "has {}. Use the default preset or sizes=, or shrink the image.",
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
        search = self._search()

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

    def _search(self) -> Search:
        recipe, (low, high) = self.recipe, (tf.constant(end, tf.float32) for end in self.value_range)
        usual = max(recipe.sizes) if recipe.sizes and recipe.detail_sizes else None
        objective = Distortion(self._features, low, high, recipe.channel_weights, recipe.amplification, usual)
        return Search(objective, recipe.update(), recipe.view(), AllowedSet.sample)

    def _in_chunks(self, function: Callable[[Batch], Any], batch: Batch) -> Any:
        size = hardware.current().chunk_size(tf.shape(batch.x)[0], self._pixels(batch.x))
        return in_chunks(function, batch, size, fill=True)
