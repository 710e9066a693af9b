import itertools

import keras
import numpy as np
import pytest
import scipy.optimize
import tensorflow as tf
from sklearn.metrics.pairwise import paired_cosine_distances

import tfadv
from tfadv.tasks import Embedding

pytestmark = pytest.mark.usefixtures("unoptimised")
BUDGET = {"epsilon": 0.25, "value_range": (-2, 2)}


def cosine(first, second):
    return 1 - paired_cosine_distances(np.asarray(first), second)


def linear(rng, size=4, normalise=False):
    weights, x = rng.normal(size=(10, size)).astype("f"), rng.uniform(-1, 1, (96, 10)).astype("f")
    layers = [keras.layers.Dense(size, use_bias=False), *[keras.layers.UnitNormalization()] * normalise]
    model = keras.Sequential([keras.Input((10,)), *layers])
    model.set_weights([weights])
    return model, x, weights


def always_accepted(x, weights, enrolled, epsilon):
    """The accepted inputs are a convex set, so a box lies in it if all of its corners do."""
    corners = np.array([*itertools.product((-epsilon, epsilon), repeat=10)])
    outputs = (x + corners[:, None]) @ weights
    cosines = (outputs * enrolled).sum(-1) / np.linalg.norm(outputs, axis=-1) / np.linalg.norm(enrolled, axis=-1)
    return cosines.min(0) >= 0.6


def always_rejected(x, weights, enrolled, epsilon):
    """An impostor's problem is convex."""

    def shortfall(point, vector):
        output = point @ weights
        return 0.6 * np.linalg.norm(output) - output @ vector / np.linalg.norm(vector)

    bounds = np.stack([x - epsilon, x + epsilon], -1).astype(float)
    solve = scipy.optimize.minimize
    return np.array(
        [solve(shortfall, b.mean(1), (v,), bounds=b).fun > 0 for b, v in zip(bounds, enrolled, strict=True)]
    )


def test_the_metric_follows_scikit_learns_cosine_at_any_scale(rng):
    outputs, enrolled = rng.normal(size=(2, 200, 3))
    for task, scale in itertools.product((Embedding(0.3), Embedding(0.3, True), Embedding(-0.4)), (1e-25, 1, 1e25)):
        scaled = tf.constant(scale * outputs, tf.float32)
        labels = task.read_labels(tf.constant(enrolled * scale), scaled)
        right = (cosine(outputs, enrolled) >= task.threshold) != task.impostors
        np.testing.assert_array_equal(task.statistics(scaled, labels)[:, 0], right)
        np.testing.assert_array_equal(np.max(task.leads(scaled, labels), 1) <= 0, right)


def test_bad_settings_and_labels_are_refused():
    with pytest.raises(ValueError, match="cosine"):
        Embedding(60)
    for labels, message in ((np.ones(2), "vector of 3 values"), (np.zeros((2, 3)), "is 0, NaN")):
        with pytest.raises(ValueError, match=message):
            Embedding().read_labels(tf.constant(labels), tf.ones((2, 3)))
    with pytest.raises(ValueError, match="Pool them"):
        Embedding().run(lambda x: x, tf.ones((2, 5, 3)))
    with pytest.raises(ValueError, match="without target="):
        Embedding(impostors=True).for_target()


@pytest.mark.parametrize(
    ("size", "normalise", "noise"),
    [
        (4, False, 0.3),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in ((4, True, 0), (2, False, 0), (16, True, 0.5))),
    ],
)
def test_genuine_users_are_rejected_wherever_they_can_be(size, normalise, noise, rng):
    model, x, weights = linear(rng, size, normalise)
    enrolled = (x + noise * rng.normal(size=x.shape)) @ weights
    report = tfadv.evaluate(model, (x, enrolled), Embedding(), **BUDGET)
    np.testing.assert_array_equal(report.examples["worst_case"], always_accepted(x, weights, enrolled, 0.25))
    assert 0.1 < report.worst_case < report.clean - 0.1 and report.status == "measured"
    for point in report.results["curve"]:
        assert point["value"] == pytest.approx(
            always_accepted(x, weights, enrolled, point["epsilon"]).mean(), abs=0.011
        )


@pytest.mark.parametrize(
    ("size", "normalise"),
    [(4, False), *(pytest.param(*case, marks=pytest.mark.slow) for case in ((4, True), (16, False)))],
)
def test_impostors_are_accepted_wherever_they_can_be(size, normalise, rng):
    model, x, weights = linear(rng, size, normalise)
    enrolled = np.roll(x, 1, 0) @ weights
    report = tfadv.evaluate(model, (x, enrolled), Embedding(impostors=True), **BUDGET)
    np.testing.assert_array_equal(report.examples["worst_case"], always_rejected(x, weights, enrolled, 0.25))
    assert "impostors rejected falls" in report.verdict and report.status == "measured"
    assert report.meets(report.worst_case - 0.15) and not report.meets(report.worst_case)


@pytest.mark.slow
def test_houdini_takes_a_target_and_leaves_its_own_vector(rng):
    model, x, weights = linear(rng, normalise=True)
    attack, target = tfadv.Houdini(model, Embedding(), **BUDGET), np.roll(x, 1, 0) @ weights
    accepted = cosine(model(attack(x, target=target)), target) >= 0.6
    np.testing.assert_array_equal(accepted, ~always_rejected(x, weights, target, 0.25))
    kept = cosine(model(attack(x)), x @ weights) >= 0.6
    assert np.sum(~kept) >= 0.7 * np.sum(~always_accepted(x, weights, x @ weights, 0.25))  # One run tries one way out.
