"""Fitting images of any size to a model that takes one."""

import tensorflow as tf

from tfadv.engine import views
from tfadv.victims.victim import Victim


def for_any_image(victim: Victim, *, resize: bool) -> Victim:
    """The same victim for grey and RGB images and, with `resize`, for any size. The gradient passes through."""
    height, width, *channels = victim.model_input_shape or (None, None, 3)
    inner = victim.preprocess

    def fit(images: tf.Tensor) -> tf.Tensor:
        if resize and height and width:
            images = views.resize(images, height, width)
        images = tf.ensure_shape(images + tf.zeros(3), [None, height, width, 3])
        if channels in ([], [1]):
            images = tf.image.rgb_to_grayscale(images)[(..., *([] if channels else [0]))]
        return images if inner is None else inner(images)

    fitted = Victim(victim.model, fit, victim.output, victim.input).snapshot()
    fitted.prepare(tf.zeros([1, height or 64, width or 64, 3]))
    return fitted
