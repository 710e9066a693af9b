import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tfadv.core import randomness
from tfadv.threats import L2, Linf
from tfadv.threats.allowed import AllowedSet

BALLS = {"inf": Linf, "2": L2}

ORDERS = {"inf": np.inf, "2": 2}


def ball(norm, centre, radius, **kwargs):
    centre = tf.constant(centre, tf.float32)
    return AllowedSet(BALLS[norm](radius), centre, tf.fill([len(centre)], float(radius)), (0, 255), **kwargs)


@given(
    st.sampled_from(list(BALLS)),
    st.sampled_from([tf.uint8, tf.float16, tf.bfloat16, tf.float32]),
    st.floats(0, 100, width=32),
    st.integers(0, 1000),
)
def test_what_is_stored_lies_in_the_ball_the_range_and_the_region(norm, dtype, radius, seed):
    rng = np.random.default_rng(seed)
    centre, region = rng.integers(0, 256, (3, 50)), rng.integers(0, 2, (3, 50)).astype("f")
    allowed = ball(norm, centre, radius, region=region, grid=1.0 if dtype.is_integer else None, dtype=dtype)
    stored = (
        tf.cast(allowed.snap(allowed.project(centre + rng.normal(0, 80, centre.shape))), dtype).numpy().astype(float)
    )
    assert np.linalg.norm(stored - centre, ORDERS[norm], 1).max() <= radius + (1e-3 if dtype == tf.float32 else 1e-5)
    assert stored.min() >= 0 and stored.max() <= 255
    np.testing.assert_array_equal(stored[region == 0], centre[region == 0])


def test_rounding_keeps_an_l2_change_that_is_below_one_everywhere(rng):
    allowed = ball("2", np.full((1, 10000), 100), 30, grid=1.0)
    change = allowed.snap(allowed.project(100 + rng.normal(size=(1, 10000)).astype("f"))) - 100
    assert 29 < np.linalg.norm(change) <= 30


@pytest.mark.parametrize("norm", BALLS)
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_the_steepest_direction_gains_the_dual_norm(norm, scale, rng):
    gradient = rng.normal(size=(2, 20))
    direction = BALLS[norm](1).steepest(tf.constant(scale * gradient, tf.float32))
    expected = np.linalg.norm(gradient, 1 if norm == "inf" else 2, 1)
    np.testing.assert_allclose(np.sum(direction.numpy() * gradient, 1), expected, rtol=1e-5)


@pytest.mark.parametrize("norm", BALLS)
def test_samples_fill_the_ball_evenly(norm):
    allowed = ball(norm, np.full((2000, 2), 100), 10)
    change = allowed.sample(randomness.example_keys(allowed.clean, tf.range(2000, dtype=tf.int64))).numpy() - 100
    assert np.mean(np.linalg.norm(change, ORDERS[norm], 1) < 5) == pytest.approx(0.25, abs=0.03)
    np.testing.assert_allclose(change.mean(0), 0, atol=0.4)
