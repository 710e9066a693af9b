"""NRDM's settings, and the presets that choose them."""

import dataclasses
from typing import Any

import numpy as np

from tfadv.attacks.stepping import Stepping
from tfadv.core import arguments
from tfadv.engine import updates, views
from tfadv.features import custom, dinov2, fitted
from tfadv.features.base import Features
from tfadv.features.pair import Pair
from tfadv.features.vgg16 import VGG16
from tfadv.threats import ranges


@dataclasses.dataclass(frozen=True)
class Recipe(Stepping):
    """NRDM's settings, beside those of `Stepping`. The defaults are Algorithm 1 of the paper.

    Attributes:
        sizes: features are taken on the image shrunk to these sides, in turn. `None` keeps its size.
        diversity: the probability of a random shrink and shift on each step.
        desaturation: the share of the gradient's colour that is removed.
        channel_weights: one weight for each feature channel, layer after layer, or `"conv3_3-pairs-1"`, which names
            fitted weights for each pair of conv3_3's channels.
        detail_sizes: replace `sizes` for an image that is 2 to 5 times as large as the largest of those. A view that
            is larger than all of `sizes` gets equal weights in place of one for each channel.
        amplification: the distance is measured from this multiple of the clean features. Above 1, it pays more to
            erase what the image shows.
        smooth_pooling: give VGG16's max pooling the gradient of average pooling.
    """

    sizes: tuple[int, ...] | None = None
    diversity: float = 0.0
    desaturation: float = 0.0
    channel_weights: tuple[float, ...] | str | None = None
    detail_sizes: tuple[int, ...] | None = None
    amplification: float = 1.0
    smooth_pooling: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("diversity", "desaturation"):
            self._check(name, lambda name, value: arguments.amount(name, value, 1))
        if not isinstance(self.channel_weights, str):
            self._check("channel_weights", arguments.amount, many=True)
        elif self.channel_weights not in fitted.NAMES:
            raise ValueError(f"channel_weights must be numbers or one of {fitted.NAMES}, not {self.channel_weights!r}.")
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


def default_features(preset: str) -> Any:
    """The `features` that a preset uses unless others are given."""
    return ("conv3_3", dinov2.NAME) if preset == "strong" else "conv3_3"


def read_preset(name: str, features: Any, network: Features, value_range: Any) -> tuple[int, dict[str, Any]]:
    """Returns a preset's number of steps and its settings. `network` has been made from the argument `features`."""
    low, high = ranges.read(value_range, needed_by="NRDM")
    steps, strong_steps = 10, 60
    default: dict[str, Any] = {"relative_step": (1, 0.25), "momentum": 0.5}
    strong: dict[str, Any] = {"relative_step": (0.75, 0.15), "momentum": 0.85, "diversity": 1}
    vgg16 = network.vgg16 if isinstance(network, Pair) else network
    if isinstance(vgg16, VGG16):
        default.update(sizes=(128, 160, 192), relative_step=(1.25, 0.4), momentum=0.7)
        default.update(amplification=2, smooth_pooling=True, desaturation=0.3)
    dense = {**default, "detail_sizes": (384, 160, 512)} if isinstance(vgg16, VGG16) else dict(default)
    if isinstance(vgg16, VGG16) and custom.is_built_in(features) and vgg16.layers == ("conv3_3",):
        # The weights were fitted for these very filters.
        dense["channel_weights"] = fitted.single_weights()
        steps, default = 8, {**default, "sizes": (144, 192), "channel_weights": "conv3_3-pairs-1"}
    strong = {**default, **strong}
    if isinstance(network, Pair | dinov2.DINOv2):
        strong_steps, strong["sizes"] = 30, (140, 168, 196)
    if isinstance(network, dinov2.DINOv2):
        steps, default, dense = 20, strong, strong
    presets: dict[str, tuple[int, dict[str, Any]]] = {
        "default": (steps, default),
        "strong": (strong_steps, strong),
        "dense": (10, dense),
        "paper": (100, {}),
        "paper-dim": (100, {"momentum": 1, "diversity": 0.7}),
        "ssp": (100, {"step_size": np.max(np.subtract(high, low)) / 100}),
    }
    if name not in presets:
        raise ValueError(f"NRDM has no preset {name!r}. Choose from: {', '.join(presets)}.")
    return presets[name]
