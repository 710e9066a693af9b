"""Segmentation attacks from other papers, each as a score on tfadv's loop."""

from typing import Any

import numpy as np
import tensorflow as tf

import tfadv
from tfadv.tasks import choices


class SegPGD(tfadv.PGD):
    """Cross-entropy whose weight moves from right pixels alone to all pixels alike (Gu et al., 2022). Untargeted."""

    def score(self, outputs: tf.Tensor, labels: tf.Tensor, targeted: bool, progress: tf.Tensor) -> tf.Tensor:
        logits, labels = self.task.pixels(outputs, labels)
        weights = tf.where(choices.gap(logits, labels) > 0, progress / 2, 1 - progress / 2)
        return tf.reduce_mean(weights * choices.cross_entropy(logits, labels), 1)


class CosPGD(tfadv.PGD):
    """Cross-entropy weighted by the cosine between each pixel's softmax and its label (Agnihotri et al., 2024)."""

    def score(self, outputs: tf.Tensor, labels: tf.Tensor, targeted: bool, progress: tf.Tensor) -> tf.Tensor:
        logits, labels = self.task.pixels(outputs, labels)
        cosine, _ = choices.split(tf.math.l2_normalize(tf.nn.softmax(tf.stop_gradient(logits)), -1), labels)
        return tf.reduce_mean(cosine * choices.cross_entropy(logits, labels), 1)


class SEAPart(tfadv.APGD):
    """APGD on one of SEA's losses (Croce, Singh and Hein, 2024). `worth` weighs each class in the balanced one."""

    def __init__(self, *args: Any, kind: str, worth: np.ndarray, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._kind, self._worth = kind, worth.astype("f")

    def score(self, outputs: tf.Tensor, labels: tf.Tensor, targeted: bool, progress: tf.Tensor) -> tf.Tensor:
        logits, labels = self.task.pixels(outputs, labels)
        entropy = choices.cross_entropy(logits, labels)
        if self._kind == "Jensen-Shannon":
            # Against a one-hot label, twice the divergence depends only on the labelled class's probability.
            right = tf.exp(-entropy)
            return tf.reduce_mean(
                -right * entropy - (1 + right) * tf.math.log((1 + right) / 2) + (1 - right) * np.log(2), 1
            )
        weights = tf.cast(choices.gap(logits, labels) <= 0, tf.float32)
        if self._kind == "balanced":
            weights *= tf.gather(self._worth, tf.maximum(labels, 0))
        return tf.reduce_mean(weights * entropy, 1)
