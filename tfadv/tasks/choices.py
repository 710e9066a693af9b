"""What tasks share whose units each pick one class. Logits are `(batch, units, classes)`, and label -1 is ignored."""

import tensorflow as tf

from tfadv.core.tensors import require

IMPOSSIBLE = -1e30  # This score is below every real one, but finite, so that sums with it are not NaN.


def two_classes(binary_logits: tf.Tensor) -> tf.Tensor:
    """Turns yes-or-no logits into those of the classes no and yes."""
    return tf.stack([tf.zeros_like(binary_logits), binary_logits], -1)


def class_indices(labels: tf.Tensor, classes: tf.Tensor, ignored: int | None = None, advice: str = "") -> tf.Tensor:
    """Checks that labels of any numeric type name classes of the model."""
    values = tf.cast(labels, tf.float32)
    skipped = tf.zeros_like(values, tf.bool) if ignored is None else values == ignored
    wrong = ~skipped & ((values < 0) | (values >= tf.cast(classes, tf.float32)) | (values != tf.round(values)))
    require(~wrong, f"The label {{}} is not one of the model's {{}} classes.{advice}", values[wrong][:1], classes)
    return tf.where(skipped | wrong, -1, tf.cast(values, tf.int32))


def split(logits: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the labelled class's score, and all scores with that class ruled out."""
    labelled = tf.one_hot(labels, tf.shape(logits)[-1])
    return tf.reduce_sum(labelled * logits, -1), logits + IMPOSSIBLE * labelled


def gap(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The best wrong score less the labelled one."""
    right, wrong = split(logits, labels)
    return tf.reduce_max(wrong, -1) - right


def cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Each unit's negative log-likelihood, with a gradient that keeps its direction however sure the model is."""
    right, wrong = split(logits, labels)
    margin = tf.where(labels >= 0, tf.reduce_logsumexp(wrong, -1) - right, IMPOSSIBLE)
    # Below -20 the loss is exp(margin), so a shift only rescales the example's gradient, which would else underflow.
    shift = tf.stop_gradient(tf.nn.relu(-20 - tf.reduce_max(margin, 1, keepdims=True)))
    return tf.where(labels >= 0, tf.nn.softplus(margin + shift), 0.0)
