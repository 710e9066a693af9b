import keras
import numpy as np
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tfadv
from tfadv.engine.gradients import differentiate


def gradient(gap, loss, *args, **kwargs):
    return differentiate(lambda gap: tfadv.houdini(gap, loss, *args, **kwargs), tf.constant(gap))[1](None).numpy()


@given(st.integers(0, 1000), st.floats(0.5, 5))
def test_value_and_gradient_follow_equations_6_and_9_and_finite_differences(seed, sigma):
    rng = np.random.default_rng(seed)
    gap, loss, sigma = rng.normal(0, 2, (2, 5)), rng.uniform(0, 1, (2, 5)) * [0, 1, 1, 1, 1], np.float64(sigma)
    np.testing.assert_allclose(tfadv.houdini(gap, loss, sigma), (scipy.stats.norm.cdf(gap / sigma) * loss).sum(1), 1e-6)
    analytic = gradient(gap, loss, sigma)
    np.testing.assert_allclose(analytic, scipy.stats.norm.pdf(gap, scale=sigma) * loss, 1e-5)
    for unit, step in enumerate(1e-5 * np.eye(5)):
        slope = (tfadv.houdini(gap + step, loss, sigma) - tfadv.houdini(gap - step, loss, sigma)) / 2e-5
        np.testing.assert_allclose(analytic[:, unit], slope, atol=1e-7)


def test_the_direction_survives_gaps_in_the_hundreds():
    gap, loss = np.float32([[-300, -300.01, -400], [-1, -2, 5]]), np.float32([[1, 2, 1], [0, 0, 0]])
    assert not gradient(gap, loss).any()
    exact = scipy.stats.norm.logpdf(gap[0].astype(float)) + np.log(loss[0])
    np.testing.assert_allclose(gradient(gap, loss, rescale=True), [np.exp(exact - exact.max()), [0, 0, 0]], atol=2e-3)


def test_the_keras_loss_is_equation_6():
    value = tfadv.HoudiniLoss(sigma=1)(np.array([0, 2]), np.array([[3.0, 1, 2], [4, 0, 2]]))
    assert float(value) == pytest.approx(scipy.stats.norm.cdf([-1, 2]).mean(), 1e-5)


@pytest.mark.parametrize(("scale", "activation"), [(1, "softmax"), (500, "linear")])
def test_the_keras_loss_trains_a_model_and_is_saved_with_it(scale, activation, rng, tmp_path):
    keras.utils.set_random_seed(0)
    y = rng.integers(0, 3, 300)
    x = 3 * np.eye(3)[y] + rng.normal(0, 0.5, (300, 3))
    layers = [keras.layers.Dense(3), keras.layers.Rescaling(scale), keras.layers.Activation(activation)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(keras.optimizers.Adam(0.1), tfadv.HoudiniLoss())
    model.fit(x, y, epochs=8, verbose=0)
    assert np.mean(model.predict(x, verbose=0).argmax(1) == y) > 0.95
    model.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").evaluate(x, y, verbose=0) == model.evaluate(
        x, y, verbose=0
    )
