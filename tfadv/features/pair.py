"""VGG16 and DINOv2 together."""

from typing import Any, override

import numpy as np
import tensorflow as tf

from tfadv.features import dinov2, vgg16_weights
from tfadv.features.base import Features
from tfadv.features.vgg16 import VGG16


class Pair(Features):
    """Both networks see the same images, and `dinov2_share` of each gradient comes from the second."""

    name = "VGG16 and DINOv2"
    max_pixels = dinov2.DINOv2.max_pixels
    dinov2_share = 0.7

    def __init__(self, vgg16: VGG16, transformer: dinov2.DINOv2) -> None:
        self.vgg16, self.dinov2 = vgg16, transformer

    @override
    def __call__(self, images: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return *self.vgg16(images, low, high), *self.dinov2(images, low, high)

    @override
    def revision(self, images: tf.Tensor) -> object:
        return self.dinov2.revision(images)

    @override
    def get_config(self) -> dict[str, Any]:
        own = {"features": [*self.vgg16.layers, dinov2.NAME], "dinov2_share": self.dinov2_share}
        return self.vgg16.get_config() | own

    @override
    def get_weights(self) -> list[np.ndarray]:
        return [*self.vgg16.get_weights(), *self.dinov2.get_weights()]

    @override
    def set_weights(self, weights: list[np.ndarray]) -> None:
        # VGG16 has the input's mean, and then a kernel and a bias for each convolution.
        count = 1 + 2 * len(vgg16_weights.up_to(self.vgg16.layers[-1]))
        self.vgg16.set_weights(weights[:count])
        self.dinov2.set_weights(weights[count:])
