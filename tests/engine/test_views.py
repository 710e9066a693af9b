from unittest import mock

import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tfadv.engine import hardware, views

sides = st.integers(1, 70)


@given(sides, sides, sides, sides)
def test_the_gpus_resize_equals_tensorflows(height, width, new_height, new_width):
    images = tf.random.stateless_uniform((2, height, width, 3), (height, width))
    expected = tf.image.resize(images, (new_height, new_width), antialias=True)
    with mock.patch.object(hardware, "current", return_value=hardware.Device.GPU):
        np.testing.assert_allclose(views.resize(images, new_height, new_width), expected, atol=1e-4)


def test_scales_cycle_and_spare_small_images():
    view = views.Scales((128, 160))
    for side, expected in ((500, [128, 160, 128]), (28, [32, 32, 32])):
        assert [view(tf.ones((1, side, side, 1)), step, None).shape[1] for step in range(3)] == expected


def test_diversity_shrinks_the_stated_share_of_images_by_up_to_a_tenth():
    keys = tf.stack([tf.range(400, dtype=tf.int64) * 1000] * 2, 1)
    area = views.Diverse(0.7)(tf.ones((400, 100, 100, 1)), 0, keys).numpy().mean((1, 2, 3))
    assert 0.6 < np.mean(area < 0.999) < 0.76
    assert 0.79 < area.min() < 0.83


def test_a_middling_image_gets_the_detail_sizes():
    view = views.Scales((8, 16), (32, 8, 96))
    for side, expected in ((32, [8, 16, 8, 16]), (33, [32, 8, 64, 32]), (80, [32, 8, 96, 32]), (81, [8, 16, 8, 16])):
        assert [view(tf.ones((1, side, side, 1)), step, None).shape[1] for step in range(4)] == expected
