import numpy as np
import pytest
import tensorflow as tf

from tfadv.victims.defenses import JPEG, Gaussian, Median, TotalVariation

RANGE = {"value_range": (0, 255)}


@pytest.fixture
def images(rng):
    return (np.linspace(40, 200, 16)[:, None, None] + rng.normal(0, 12, (2, 16, 24, 3))).astype(np.uint8)


def test_jpeg_equals_tensorflows_codec(images):
    encoded = [tf.io.encode_jpeg(image, quality=50) for image in images]
    expected = np.stack([tf.io.decode_jpeg(one, dct_method="INTEGER_ACCURATE") for one in encoded])
    assert np.abs(JPEG(50, **RANGE)(images).numpy() - expected.astype(int)).mean() < 1
    np.testing.assert_allclose(
        JPEG(50, value_range=(-1, 1))(images / 127.5 - 1), JPEG(50, **RANGE)(images).numpy() / 127.5 - 1, atol=1e-6
    )


def test_the_median_of_each_window(images):
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect"), (3, 3), (1, 2)
    )
    np.testing.assert_array_equal(Median(**RANGE)(images), np.median(windows, (-1, -2)))


def test_a_smaller_weight_leaves_less_variation(images):
    x = tf.constant(images, tf.float32)
    variations = [tf.image.total_variation(one)[0] for one in (x, *(TotalVariation(w, **RANGE)(x) for w in (30, 10)))]
    assert variations[0] > 1.5 * variations[1] > 1.5 * variations[2]


def test_the_gradient_passes_straight_through(images):
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(images, tf.float32))
        y = 3 * JPEG(**RANGE)(x)
    np.testing.assert_array_equal(tape.gradient(y, x), np.full(x.shape, 3))


def test_the_filters_equal_those_of_addons(images):
    addons, x = pytest.importorskip("tensorflow_addons"), images.astype("f")
    np.testing.assert_allclose(Median(5, **RANGE)(x), addons.image.median_filter2d(x, 5), atol=1e-3)
    np.testing.assert_allclose(Gaussian(1.0, **RANGE)(x), addons.image.gaussian_filter2d(x, 9, 1.0), atol=1e-3)
