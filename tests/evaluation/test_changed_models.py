"""No result depends on an earlier call, or on an earlier run of another model."""

import contextlib
import dataclasses
import functools
import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfadv

pytestmark = pytest.mark.usefixtures("unoptimised")

X, Y = np.float32([[0.1], [0.6]] * 10), np.array([0, 1] * 10)
BUDGET = {"epsilon": 0.05, "value_range": (0, 1)}


def threshold_model():
    """Returns a model that says yes above a threshold, and the function that moves it without assigning a weight."""
    model = keras.Sequential(
        [keras.Input((1,)), layers.Normalization(axis=None), layers.Dense(1, kernel_initializer="ones")]
    )
    return model, lambda threshold: model.layers[0].adapt(np.float32([[threshold - 1], [threshold + 1]]))


@pytest.mark.parametrize(
    "wrap", [lambda net: net, lambda net: lambda x: net(x), lambda net: tfadv.Ensemble([lambda x: net(x)])]
)
def test_everything_follows_new_statistics(wrap):
    net, move = threshold_model()
    move(0.3)
    model = wrap(net)
    attack, scorer = tfadv.FGSM(model, **BUDGET), tfadv.Scorer(model)
    for threshold, right in ((0.3, 1), (0.8, 0.5)):
        move(threshold)
        towards = X + 0.05 * np.sign(threshold - X)
        np.testing.assert_allclose(attack(X), towards, atol=1e-6)
        np.testing.assert_allclose(tf.function(lambda: attack(X))(), towards, atol=1e-6)
        assert scorer(X, Y)["top1"] == tfadv.evaluate(model, (X, Y), attacks=[attack]).worst_case == right


def test_training_and_a_saved_attack_follow_new_statistics(tmp_path):
    model, move = threshold_model()
    move(0.3)
    attack = tfadv.FGSM(model, **BUDGET)
    hardened = tfadv.AdversarialTraining(model, attack)
    hardened.compile("sgd", metrics=[keras.metrics.BinaryAccuracy(threshold=0)])
    assert hardened.evaluate(X, Y, verbose=0)[1] == 1
    move(0.8)
    assert hardened.evaluate(X, Y, verbose=0)[1] == 0.5
    keras.Sequential([keras.Input((1,)), attack]).save(tmp_path / "attack.keras")
    np.testing.assert_allclose(keras.saving.load_model(tmp_path / "attack.keras")(X), X + 0.05)


def test_saturation_zeros_and_luck_hide_no_change():
    class Model(keras.Model):
        threshold, noise = 0.3, 0.0

        def call(self, x):
            return tf.sigmoid(1e4 * (x - self.threshold + self.noise * tf.random.normal(tf.shape(x))))

    scorer = tfadv.Scorer(model := Model())
    scorer(0 * X[:1], Y[:1])
    for threshold, noise, right in ((0.8, 0.0, 0.5), (0.3, 9.0, None), (0.3, 9.0, None), (0.3, 0.0, 1)):
        model.threshold, model.noise = threshold, noise
        assert right in (scorer(X, Y)["top1"], None)


def test_an_evaluation_does_not_keep_its_model_alive():
    weight = tf.Variable(1.0)
    tfadv.evaluate(functools.partial(tf.multiply, y=weight), (X, Y), attacks="houdini", **BUDGET)
    weight = weakref.ref(weight)
    gc.collect()
    assert weight() is None


def test_a_subclass_follows_its_own_attribute():
    class Signed(tfadv.FGSM):
        def score(self, *arguments):
            return self.sign * super().score(*arguments)

    attack = Signed(lambda x: x - 0.3, **BUDGET)
    for sign in (1, -1):
        attack.sign = sign
        np.testing.assert_allclose(attack(X), X + 0.05 * attack.sign * np.sign(0.3 - X), atol=1e-6)


def test_new_weights_and_a_random_model_cause_few_traces(rng):
    traces, weight = [], tf.Variable(1.0)

    def model(x, noise):
        traces.append(not tf.executing_eagerly())
        return weight * (x - 0.3) + noise * tf.random.normal(tf.shape(x))

    for noise, most in ((0.0, 0), (0.01, 16)):
        attack = tfadv.FGSM(lambda x, noise=noise: model(x, noise), **BUDGET)
        attack(X)
        traces.clear()
        for _ in range(40):
            weight.assign(rng.uniform(0.9, 1.1))
            attack(X)
        assert sum(traces) <= most


def killed_after_one_window(model, data, **options):
    def batches():
        yield data
        raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        tfadv.evaluate(model, batches(), **options)


def step_model(threshold):
    """Its answers on the clean data are the same for any threshold between the two kinds of example."""
    return lambda x: np.where(np.asarray(x) > threshold, 9.0, -9.0)


def with_loss(sign):
    @dataclasses.dataclass(frozen=True)
    class Edited(tfadv.tasks.Classification):
        def loss(self, outputs, labels):
            return sign * super().loss(outputs, labels)

    return Edited()


def source(x):
    return 10 * (x - 0.13)


@pytest.mark.parametrize(
    "make",
    [
        lambda new: (step_model(0.13 if new else 0.3), tfadv.FGSM(source, **BUDGET)),
        lambda new: (source, tfadv.FGSM(lambda x: source(x) * (1 if new else -1), **BUDGET)),
        lambda new: (source, tfadv.FGSM(source, with_loss(1 if new else -1), **BUDGET)),
        lambda new: (source, tfadv.EOT(source, transform=lambda x: x if new else 1 - x, steps=2, **BUDGET)),
    ],
    ids=["model", "source model", "task", "transform"],
)
def test_a_run_resumes_only_with_what_answers_the_same(make, tmp_path):
    data = np.tile(X, (26, 1)), np.tile(Y, 26)
    model, attack = make(False)
    killed_after_one_window(model, data, attacks=[attack], out=tmp_path)
    assert len(list(tmp_path.rglob("record.npz"))) == 1
    model, attack = make(True)
    report = tfadv.evaluate(model, data, attacks=[attack], out=tmp_path)
    assert report.worst_case == next(iter(report.attacks.values())) == 0.5
