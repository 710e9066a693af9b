import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tfadv.engine.gradients import differentiate
from tfadv.features import pooling, winograd


def assert_same(ours, theirs, x):
    def both_ways(function):
        y, backward = differentiate(function, x)
        return y, backward(tf.sin(tf.reshape(tf.range(tf.size(y), dtype=tf.float32), tf.shape(y))))

    for actual, expected in zip(both_ways(ours), both_ways(theirs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@given(st.integers(1, 3), st.integers(1, 23), st.integers(1, 23), st.booleans())
def test_convolution_equals_conv2d(batch, height, width, full_size):
    rng = np.random.default_rng(height * width)
    kernel, x = (
        rng.normal(size=(3, 3, 5, 4)).astype("f"),
        tf.constant(rng.normal(size=(batch, height, width, 5)), "float"),
    )
    assert_same(winograd.Convolution(kernel, full_size), lambda x: tf.nn.conv2d(x, kernel, 1, "SAME"), x)


@pytest.mark.parametrize("height", [3, 41])
def test_strips_join_up_under_xla(height, rng, monkeypatch):
    monkeypatch.setattr(winograd, "_STRIP_VALUES", 40 * height)
    kernel, x = rng.normal(size=(3, 3, 5, 4)).astype("f"), tf.constant(rng.normal(size=(2, height, 17, 5)), "float")
    ours = tf.function(winograd.Convolution(kernel, True), jit_compile=True, autograph=False)
    np.testing.assert_allclose(ours(x), tf.nn.conv2d(x, kernel, 1, "SAME"), atol=2e-3)


@given(st.integers(2, 9), st.integers(2, 9))
def test_pooling_equals_max_pool_even_with_ties(height, width):
    x = tf.round(tf.random.stateless_uniform((2, height, width, 3), (height, width), 1, 3))
    assert_same(lambda x: pooling.max_pool(x, xla=True), lambda x: tf.nn.max_pool2d(x, 2, 2, "VALID"), x)
