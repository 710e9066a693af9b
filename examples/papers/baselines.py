"""Two segmentation attacks from other papers, each as a score on tfadv's loop."""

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
