"""Disguises of one linear model, whose true robust accuracy is known."""

import numpy as np
import pytest
import tensorflow as tf

import tfadv
from tfadv.victims.graph.cuts import has_cut
from tfadv.victims.graph.operations import recorded

pytestmark = pytest.mark.usefixtures("unoptimised")

EPSILON = 4 / 255


def through_png(x):
    pixels = tf.cast(tf.round(x * 255), tf.uint8)
    pixels = tf.map_fn(lambda image: tf.io.decode_png(tf.io.encode_png(image), 1), pixels)
    return tf.reshape(tf.cast(pixels, tf.float32) / 255, [-1, 6, 6, 1])


def without_gradient(image):
    return tf.image.adjust_hue(tf.tile(image, [1, 1, 3]), 0.0)[..., :1]


@tf.custom_gradient
def misleading(x):
    return x, lambda upstream: upstream[:, ::-1]


def written_softmax(logits):
    powers = tf.exp(logits - tf.reduce_max(logits, 1, keepdims=True))
    return powers / tf.reduce_sum(powers, 1, keepdims=True)


DISGUISES = {
    "saturated softmax": (lambda model, x: tf.function(lambda x: tf.nn.softmax(1e4 * model(x)))(x), None),
    "written softmax": (lambda model, x: written_softmax(1e4 * model(x)), None),
    "huge logits": (lambda model, x: 1e8 * model(x), None),
    "a class that is ruled out": (lambda model, x: tf.pad(model(x), [[0, 0], [0, 1]], constant_values=-np.inf), None),
    "rounding": (lambda model, x: model(tf.round(x * 255) / 255), "gradients"),
    "a codec": (lambda model, x: model(through_png(x)), "gradients"),
    "no gradient in a loop": (lambda model, x: model(tf.map_fn(without_gradient, x)), "gradients"),
    "NaN gradients": (lambda model, x: model(x + tf.sqrt(x - x)), "gradients"),
    "NumPy": (
        lambda model, x: (np.asarray(x).reshape(len(x), -1) @ model.get_weights()[0]) + model.get_weights()[1],
        "gradients",
    ),
    "noise": (lambda model, x: model(x + tf.random.normal(tf.shape(x), stddev=0.001)), "determinism"),
    "a cut on one path": (lambda model, x: model(tf.concat([x[:, :3], tf.round(x[:, 3:] * 255) / 255], 1)), "cuts"),
    "a codec on one path": (lambda model, x: model(tf.concat([x[:, :3], through_png(x)[:, 3:]], 1)), "search"),
    "wrong gradients": (lambda model, x: model(misleading(x)), "search"),
}


@pytest.mark.parametrize("name", DISGUISES)
def test_a_disguise_does_not_raise_the_figure(linear, name):
    disguise, check = DISGUISES[name]
    attack = tfadv.Houdini(model := lambda x: disguise(linear.model, x), epsilon=EPSILON, value_range=(0, 1))
    report = tfadv.evaluate(model, linear.data, attacks=[attack])
    assert report.worst_case == pytest.approx(linear.survivors(EPSILON).mean(), abs=0.035)
    failed = {one["name"] for one in report.results["checks"] if not one["passed"]}
    assert (report.status == "measured") == (check is None) == (not failed)
    assert check != "gradients" or (check in failed and report.attacks["Houdini"] is None)


@pytest.mark.parametrize(
    ("part", "is_cut"),
    [
        (lambda x: tf.map_fn(tf.round, x), True),
        (lambda x: tf.cond(tf.size(x) > 0, lambda: tf.map_fn(tf.stop_gradient, x), lambda: x), True),
        (lambda x: tf.cast(x > 0.5, tf.float32), True),
        (lambda x: x // 0.1, True),
        (lambda x: tf.one_hot(tf.argmax(x, 1), 3), True),
        (misleading, True),
        (lambda x: misleading(x[:, :1]), True),
        (tf.sin, True),
        (lambda x: tf.map_fn(tf.exp, x), False),
        (lambda x: tf.map_fn(lambda row: row * tf.round(tf.cast(tf.size(row) // 2, tf.float32)), x), False),
        (lambda x: tf.nn.silu(x[:, :1]), False),
    ],
)
def test_a_cut_on_one_path_is_seen_in_the_trace(part, is_cut):
    @tf.function(autograph=False)
    def model(x):
        with recorded(operations := []):
            y = x + part(x)
        assert has_cut(x, operations) == is_cut
        return y

    model.get_concrete_function(tf.TensorSpec([None, 3]))


@pytest.mark.parametrize("attack", ["ifgsm", "houdini"])
def test_black_pixels_that_have_no_gradient_are_attacked_all_the_same(linear, attack):
    x = np.where(linear.x > 0.5, linear.x, 0)
    data, options = (x, np.argmax(linear.model(x), 1)), {"attacks": attack, "epsilon": 0.04, "value_range": (0, 1)}
    plain, gamma = (tfadv.evaluate(m, data, **options) for m in (linear.model, lambda x: linear.model(tf.sqrt(x) ** 2)))
    assert gamma.worst_case == pytest.approx(plain.worst_case, abs=0.035) and 0.2 < plain.worst_case < 0.8


def test_a_model_that_gives_no_signal_is_inconclusive_and_fails_every_gate(linear):
    def hard(x):
        return tf.one_hot(tf.argmax(linear.model(x), 1), 5)

    report = tfadv.evaluate(hard, linear.data, epsilon=0.002, value_range=(0, 1), limit=24, curve=[])
    assert report.status == "inconclusive" and report.worst_case > 0.5 and not report.meets(0.1)


def test_a_transfer_attack_that_beats_the_gradient_attack_is_noticed(linear):
    def model(x):
        return linear.model(misleading(x))

    attacks = [tfadv.IFGSM(source, epsilon=EPSILON, value_range=(0, 1)) for source in (model, linear.model)]
    report = tfadv.evaluate(model, linear.data, attacks=attacks)
    assert "A transfer attack beats the gradient attack" in report.verdict


@pytest.mark.parametrize(
    ("kind", "settings", "short"),
    [
        (tfadv.PGD, {"steps": 10, "step_size": EPSILON / 32, "random_start": False}, True),
        (tfadv.PGD, {"steps": 2, "relative_step": (0.5, 0.25)}, True),
        (tfadv.IFGSM, {"epsilon": EPSILON / 2}, True),  # The noise beside it has the whole budget.
        (tfadv.IFGSM, {}, False),
        (tfadv.RFGSM, {}, False),
    ],
)
def test_steps_that_cannot_cross_the_budget_do_not_raise_the_figure(linear, kind, settings, short):
    budget = {"epsilon": EPSILON, "value_range": (0, 1)}
    attacks = [kind(linear.model, **{**budget, **settings}), tfadv.Noise(**budget)]
    report = tfadv.evaluate(linear.model, (linear.x[:32], linear.y[:32]), attacks=attacks)
    assert ("add up to less than the budget" in report.verdict) == short
    assert not short or report.worst_case == pytest.approx(linear.survivors(EPSILON)[:32].mean(), abs=0.035)
