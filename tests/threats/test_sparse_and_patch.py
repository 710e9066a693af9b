"""L1, L0 and patches, against closed forms on a linear model."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

import tfadv
from tfadv.threats import L0, L1, Patch
from tfadv.threats.allowed import AllowedSet

SHAPE = (6, 7, 3)
THREATS = [L1(1.7), L0(1), Patch((1, 2))]
slow = pytest.mark.slow


def linear(classes):
    random = np.random.default_rng(0)
    weights = random.normal(size=(*SHAPE, classes))
    model = keras.Sequential([keras.Input(SHAPE), keras.layers.Flatten(), keras.layers.Dense(classes)])
    model.set_weights([weights.reshape(-1, classes), -weights.sum((0, 1, 2)) / 2])
    x = random.integers(0, 256, (96, *SHAPE)).astype("f") / 255
    return model, weights, x, model(x).numpy().argmax(1)


def most_gain(threat, gradient, x):
    """The most that a linear score can rise, by a solver or by trying everything."""
    if isinstance(threat, L1):
        room = np.where(gradient > 0, 1 - x, x).ravel()
        found = linprog(-np.abs(gradient).ravel(), [np.ones(x.size)], [threat.epsilon], bounds=np.c_[0 * room, room])
        return -found.fun
    gains = np.maximum(gradient * (1 - x), -gradient * x).sum(2)
    if isinstance(threat, L0):
        return np.sort(gains.ravel())[-int(threat.epsilon) :].sum()
    return np.lib.stride_tricks.sliding_window_view(gains, threat.sides).sum((2, 3)).max()


def exact(threat, model, weights, x, y):
    scores = model(x).numpy()
    return np.mean(
        [
            all(
                row[rival] - row[label] + most_gain(threat, weights[..., rival] - weights[..., label], image) < 0
                for rival in range(len(row))
                if rival != label
            )
            for image, label, row in zip(x, y, scores, strict=True)
        ]
    )


def size(threat, change):
    if isinstance(threat, L1):
        return np.abs(change).sum()
    places = np.argwhere(np.any(change != 0, 2))
    return (
        len(places) if isinstance(threat, L0) else np.max((np.ptp(places, 0) + 1) / threat.sides) if len(places) else 0
    )


@pytest.mark.parametrize(
    "threat", [pytest.param(THREATS[0], marks=slow), pytest.param(THREATS[1], marks=slow), THREATS[2]]
)
def test_evaluate_is_exact_on_a_linear_model(threat):
    model, weights, x, y = linear(3)
    report = tfadv.evaluate(model, (x, y), threat=threat, value_range=(0, 1))
    assert 0.05 < report.worst_case == pytest.approx(exact(threat, model, weights, x, y))
    assert report.status == "measured"
    assert "says nothing about other threats" in report.verdict


@pytest.mark.parametrize("threat", THREATS)
def test_a_layer_is_exact_on_a_linear_model(threat):
    model, weights, x, y = linear(2)
    found = tfadv.Houdini(model, threat=threat, value_range=(0, 1), steps=3)(x, y).numpy()
    assert 0.05 < np.mean(model(found).numpy().argmax(1) == y) == pytest.approx(exact(threat, model, weights, x, y))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from([L1(300), L0(3), Patch((2, 3))]), st.integers(0, 99), st.sampled_from([0.3, 1, 20]))
def test_any_step_leads_to_stored_pixels_within_the_threat_and_the_region(threat, seed, share):
    random = np.random.default_rng(seed)
    clean, region = random.integers(0, 256, (4, *SHAPE)).astype("f"), random.random((4, *SHAPE)) < 0.8
    allowed = AllowedSet(
        threat,
        tf.constant(clean),
        tf.fill([4], threat.epsilon),
        (0, 255),
        tf.constant(region, "float32"),
        1.0,
        tf.uint8,
    )
    x = allowed.clean
    for _ in range(3):
        gradient = allowed.restrict(tf.constant(random.normal(size=clean.shape), "float32"))
        x = allowed.project(x + allowed.step(x, gradient, share * allowed.epsilon))
        stored = allowed.snap(x).numpy()
        assert np.array_equal(stored, stored.astype(np.uint8))
        assert np.array_equal(stored[~region], clean[~region])
        sizes = [size(threat, change) for change in stored - clean]
        assert 0 < min(sizes) <= max(sizes) <= threat.epsilon
        np.testing.assert_allclose(allowed.distance(stored), sizes, rtol=1e-5)


@slow
@pytest.mark.parametrize("threat", THREATS)
@pytest.mark.parametrize("disguise", ["rounding", "numpy"])
def test_hidden_gradients_do_not_raise_the_figure_by_much(threat, disguise):
    model, weights, x, y = linear(3)
    hidden = {"rounding": lambda x: model(tf.round(255 * x) / 255), "numpy": lambda x: model(np.asarray(x)).numpy()}
    report = tfadv.evaluate(hidden[disguise], (x[:48], y[:48]), threat=threat, value_range=(0, 1), max_queries=1500)
    assert report.worst_case <= exact(threat, model, weights, x[:48], y[:48]) + (0.1 if disguise == "numpy" else 1e-9)
    assert report.status == ("upper bound" if disguise == "numpy" else "masked")


@pytest.mark.parametrize(
    ("budget", "shape", "message"),
    [
        ({"epsilon": 2.5, "norm": 0}, SHAPE, "whole number"),
        ({"threat": Patch(7)}, SHAPE, "larger than the image"),
        ({"threat": Patch(1)}, (30,), "audio or a table"),
        ({"threat": tfadv.threats.Spatial(5)}, (400, 1), "audio or a table"),
        ({"threat": tfadv.threats.Corruptions()}, (8, 8, 2), "1 or 3 channels"),
    ],
)
def test_a_threat_that_does_not_fit_is_refused(budget, shape, message):
    with pytest.raises(ValueError, match=message):
        tfadv.evaluate(lambda x: 1 / 0, (np.zeros((2, *shape), "f"), [0, 1]), value_range=(0, 1), **budget)


def _with_a_trigger(side):
    """A model of an image's brightness, whose answer a white spot at one place reverses. No gradient leads there."""

    def model(x):
        trigger = tf.nn.relu(tf.reduce_mean(x[:, 5:7, 5:7], [1, 2, 3]) - 0.8)
        score = (tf.reduce_mean(x, [1, 2, 3]) - 0.2) * (1 - 100 * trigger)
        return tf.stack([-score, score], 1)

    return model, (np.full((1, side, side, 1), 0.3, "f"), np.ones(1, int))


@pytest.mark.slow
def test_a_white_patch_that_no_gradient_leads_to_is_found():
    report = tfadv.evaluate(*_with_a_trigger(12), threat=tfadv.threats.Patch(3), value_range=(0, 1), curve=[])
    assert (report.clean, report.worst_case) == (1, 0)
    assert "has gaps" not in str(report)


@pytest.mark.slow
def test_the_report_says_if_the_places_do_not_cover_the_image():
    (model, (x, _)), task = _with_a_trigger(12), tfadv.tasks.Regression()
    report = tfadv.evaluate(model, (x, model(x)), task, threat=tfadv.threats.Patch(1), value_range=(0, 1), curve=[])
    assert report.results["places_have_gaps"]
    assert "has gaps" in " ".join(str(report).split())


@pytest.mark.slow
def test_a_grid_with_gaps_passes_no_gate():
    model, _ = _with_a_trigger(96)
    y = np.arange(12) % 2
    x = (np.where(y, 0.3, 0.1) + np.arange(12) / 4000).astype("f")[:, None, None, None] * np.ones((96, 96, 1), "f")
    report = tfadv.evaluate(model, (x, y), threat=Patch(3), value_range=(0, 1), curve=[])
    assert report.worst_case >= 0.5
    assert "has gaps" in report.why_not(0.1)


@pytest.mark.slow
def test_a_subclass_may_change_its_pixels_by_little_but_no_more_pixels():
    class Faint(tfadv.Houdini):
        extra = 0.0

        def call(self, inputs, labels=None, **keywords):
            return inputs + (super().call(inputs, labels, **keywords) - inputs) / 4 + self.extra * (0.5 - inputs)

    model, _, x, y = linear(3)
    attack = Faint(model, epsilon=2, norm=0, value_range=(0, 1), steps=2)
    assert tfadv.evaluate(model, (x[:8], y[:8]), attacks=[attack], effort="quick").clean == 1
    attack.extra = 0.1
    with pytest.raises(ValueError, match="outside its budget"):
        tfadv.evaluate(model, (x[:8], y[:8]), attacks=[attack], effort="quick")
