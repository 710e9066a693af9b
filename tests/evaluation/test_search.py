"""The adaptive search, against closed forms, exhaustive searches and a solver's answers."""

import collections
import csv
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfadv
from tests import known
from tfadv.engine.hardware import Device
from tfadv.victims.graph.operations import recorded
from tfadv.victims.graph.softening import soften

UNIT = {"value_range": (0, 1)}


def exact_distances(x, weights, y, dual=1):
    logits = (x.reshape(len(x), -1) - 0.5) @ weights
    reach = np.linalg.norm(weights[:, None, :] - weights[:, y, None], dual, axis=0)
    gaps = logits[np.arange(len(x)), y, None] - logits
    return np.where(reach > 0, gaps / np.maximum(reach, 1e-30), np.inf).min(1).clip(0)


@pytest.mark.parametrize(
    ("effort", "calls", "norm", "epsilon", "excess"),
    [("quick", 30, "inf", 0.016, None), ("standard", 150, "inf", 0.016, 1.05), ("thorough", 1000, 2, 0.08, 1.01)],
)
def test_distances_the_curve_and_the_count_of_calls(linear, unoptimised, effort, calls, norm, epsilon, excess):
    sizes = collections.Counter()

    def counted(x):
        with tf.control_dependencies([tf.numpy_function(lambda size: sizes.update([size]), [tf.shape(x)[0]], [])]):
            return linear.model(tf.identity(x))

    report = tfadv.evaluate(counted, linear.data, epsilon=epsilon, norm=norm, effort=effort, **UNIT)
    exact, found = (
        exact_distances(linear.x, linear.weights, linear.y, 1 if norm == "inf" else 2),
        report.examples["distance"],
    )
    assert report.results["model_calls"] == sum(size * count for size, count in sizes.items()) <= calls * 96
    assert len(sizes) <= 12 and (found >= exact * 0.9999).all() and report.meets(0.1) == (effort != "quick")
    np.testing.assert_array_equal(report.examples["worst_case"], np.isinf(found))
    np.testing.assert_array_equal(report.examples["clean"], exact > 0)
    for point in report.results["curve"]:
        assert point["value"] == np.mean(found > point["epsilon"])
        assert point["value"] == pytest.approx(np.mean(exact > point["epsilon"]), abs=0 if excess else 0.03)
    broken = (exact > 0) & (exact < epsilon)
    assert not excess or np.median(found[broken] / exact[broken]) < excess


@pytest.mark.parametrize("classes", [10, 100])
def test_a_far_class_that_moves_fastest_is_found(rng, unoptimised, classes):
    weights = rng.choice(np.float32([-1, 1]), (20, classes)) * np.float32([0.1] * (classes - 1) + [5])
    x, biases = rng.uniform(0.49, 0.51, (40, 20)).astype("f"), np.float32([3, *[1] * (classes - 2), -3.5])
    report = tfadv.evaluate(lambda x: (x - 0.5) @ weights + biases, (x, np.zeros(40)), epsilon=0.12, curve=[], **UNIT)
    assert (report.clean, report.worst_case) == (1, 0)


def test_an_error_of_either_sign_is_found_on_the_side_that_the_gradient_does_not_show(rng, unoptimised):
    class Within(tfadv.tasks.Task):
        def predict(self, outputs):
            return outputs

        def statistics(self, outputs, labels):
            return tf.concat([tf.cast(tf.abs(outputs - labels) < 1, tf.float32), tf.ones_like(outputs)], 1)

        def loss(self, outputs, labels):
            return tf.abs(outputs - labels)[:, 0]

        def terms(self, outputs, labels, targeted):
            return tfadv.tasks.Terms(tf.abs(outputs - labels) - 1, tf.ones_like(outputs))

    def model(x):  # Only the first input's steep side can move the output by 1.
        return tf.nn.leaky_relu(30 * (x[:, :1] - 0.5), 0.1) + tf.reduce_mean(x[:, 1:], 1, keepdims=True)

    x = np.full((80, 200), 0.2, "f") + rng.uniform(0, 0.01, (80, 200)).astype("f")
    x[::10, 0] = 0.47
    report = tfadv.evaluate(model, (x, model(x) + 0.2), Within(), epsilon=0.1, curve=[], **UNIT)
    assert report.worst_case == 0.9 and report.results["model_calls"] <= 150 * 80
    assert all(check["passed"] for check in report.results["checks"])


def test_a_worst_point_inside_the_budget_is_found(rng, unoptimised):
    x = rng.uniform(0.3, 0.7, (40, 4)).astype("f")
    report = tfadv.evaluate(
        lambda x: 0.002 - tf.reduce_sum((x - 0.5) ** 2, 1), (x, np.zeros(40)), epsilon=0.12, curve=[], **UNIT
    )
    assert 0 < report.worst_case == np.mean(np.sum(np.maximum(np.abs(x - 0.5) - 0.12, 0) ** 2, 1) >= 0.002) < 1


def test_a_lookup_table_gives_the_exhaustive_answer(rng, unoptimised):
    x, table = rng.integers(2, 28, (64, 4)).astype("int32"), rng.normal(size=(30, 1)).astype("f").cumsum(0)
    table -= table.mean()
    parts = layers.Embedding(30, 1, weights=[table]), layers.GlobalAveragePooling1D(), layers.Activation("sigmoid")
    y = table[x, 0].sum(1) > 0
    versions = x[:, None] + np.array(list(itertools.product(range(-2, 3), repeat=4)))
    exact = np.mean(((table[versions, 0].sum(2) > 0) == y[:, None]).all(1))
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *parts])
    assert 0 < tfadv.evaluate(model, (x, y), epsilon=2, value_range=(0, 29), curve=[]).worst_case == exact


def test_both_metrics_of_several_labels_are_near_the_exhaustive_answer(rng, unoptimised):
    weights, x = rng.normal(size=(8, 6)).astype("f"), rng.uniform(0.2, 0.8, (64, 8)).astype("f")
    y = (x - 0.5) @ weights > 0
    corners = x[:, None] + 0.03 * np.array(list(itertools.product((-1, 1), repeat=8)))
    right = ((corners - 0.5) @ weights > 0) == y[:, None]
    task = tfadv.tasks.Classification(multi_label=True, from_logits=True)
    worst = tfadv.evaluate(lambda x: (x - 0.5) @ weights, (x, y), task, epsilon=0.03, curve=[], **UNIT).results[
        "worst_case"
    ]
    assert worst["exact_match"]["value"] == right.all((1, 2)).mean() > 0
    assert worst["accuracy"]["value"] <= right.mean(2).min(1).mean() + 0.006


def test_the_table_is_saved_as_text_and_read_back(tmp_path):
    old = tfadv.Report.load(__file__.replace("evaluation/test_search.py", "stored/v1/report"))
    names = np.array(["=1+1", "'quoted", 'a,"b"\nc', "猫"])
    examples = {
        "name": names,
        "clean": np.ones(4),
        "worst_case": np.zeros(4),
        "distance": np.array([0, 0.1, 1 / 3, np.inf]),
    }
    tfadv.Report({**old.results, "effort": None}, examples=examples).save(tmp_path)
    with (tmp_path / "examples.csv").open(encoding="utf-8", newline="") as file:
        assert next(csv.DictReader(file))["name"] == "'=1+1"
    np.testing.assert_equal(tfadv.Report.load(tmp_path).examples, examples)
    old.save(tmp_path)
    assert not old.examples and not (tmp_path / "examples.csv").exists()
    (tmp_path / "examples.csv").write_text("file,label\n")
    with pytest.raises(ValueError, match="would be lost"):
        old.save(tmp_path)


@pytest.mark.parametrize("activation", [tf.nn.relu, tf.nn.relu6, tf.nn.leaky_relu, tf.sigmoid, tf.tanh])
def test_softening_keeps_the_outputs_and_a_width_of_0_is_exact(activation, rng):
    x = tf.constant(np.tile(rng.normal(0, 5, (1, 50)), (2, 1)), tf.float32)

    @tf.function
    def softened(x):
        with recorded(operations := []):
            y = activation(x)
        soften(operations, tf.constant([0.0, 0.3]), saturated_too=True)
        return y, tf.gradients(y, x)[0]

    with tf.GradientTape() as tape:
        tape.watch(x)
        y = activation(x)
    outputs, slopes = softened(x)
    np.testing.assert_array_equal(outputs, y)
    np.testing.assert_allclose(slopes[0], tape.gradient(y, x)[0], atol=1e-6)
    assert np.min(slopes[1]) > 0


@pytest.mark.parametrize("device", [Device.CPU, Device.GPU])
def test_batches_cover_all_examples_with_few_sizes(device):
    batches = {count: device.batches(tf.constant(count), 64).numpy() for count in range(1, 200)}
    assert all(sizes[:-1].sum() < count <= sizes.sum() for count, sizes in batches.items())
    assert len(set(np.concatenate(list(batches.values())))) == (7 if device is Device.GPU else 11)


def test_a_solvers_answers_on_a_published_model(data):
    """Tjeng, Xiao and Tedrake proved all other digits among the first 500 robust, or found them wrong when clean."""
    exact = {8: 940, 92: 365, 115: 937, 149: 443, 241: 394, 320: 885, 359: 478, 444: 420, 445: 422, 448: 762, 479: 947}
    exact |= {492: 493, 495: 631}
    model, x, y = known.load(data, "wong_kolter")
    distance = tfadv.evaluate(model, (x[:500], y[:500]), epsilon=0.1, effort="thorough", **UNIT).examples["distance"]
    broken = set(np.flatnonzero((distance > 0) & (distance < np.inf)))
    assert broken <= {*exact, 62, 211, 290} and len(broken) >= 15
    ratios = distance[list(exact)] / (np.array(list(exact.values())) / 1e4)
    assert ratios.min() > 0.998 and np.median(ratios) < 1.02  # The solver's figures are rounded to three digits.
