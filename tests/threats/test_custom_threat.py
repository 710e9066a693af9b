"""A new threat is one class, and a subclass of an attack runs as it was written."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfadv
from tfadv.threats import L2, Linf

pytestmark = pytest.mark.usefixtures("unoptimised")

UNIT = {"value_range": (0, 1)}


@keras.saving.register_keras_serializable("tests")
@dataclasses.dataclass(frozen=True)
class Brighter(tfadv.threats.Threat):
    """Each value may only rise."""

    def size(self, change):
        return tf.reduce_max(tf.abs(tf.reshape(change, [tf.shape(change)[0], -1])), 1)

    def project(self, change, epsilon):
        return tf.clip_by_value(change, 0, tf.reshape(epsilon, [-1, *[1] * (change.shape.rank - 1)]))

    def steepest(self, gradient):
        return tf.sign(gradient)


def test_a_new_threat_is_evaluated_exactly_described_and_not_compared_with_another(linear):
    report = tfadv.evaluate(linear.model, linear.data, threat=Brighter(0.03), **UNIT)
    logits, weights = linear.model(linear.x).numpy(), linear.weights
    gain = np.maximum(weights[:, None, :] - weights[:, linear.y, None], 0).sum(0)
    assert report.worst_case == np.mean((logits - logits[np.arange(96), linear.y, None] + 0.03 * gain).max(1) <= 0)
    assert report.verdict.startswith("Within Brighter 0.03,") and report.status == "measured"
    with pytest.raises(ValueError, match="differ in threat"):
        tfadv.compare(report, tfadv.evaluate(linear.model, linear.data, attacks="noise", epsilon=0.03, **UNIT))


def test_a_new_threat_is_saved_exported_and_trained_against(linear, tmp_path):
    attack = tfadv.PGD(linear.model, threat=Brighter(0.03), steps=3, **UNIT)
    expected = attack(*linear.data).numpy()
    assert (expected >= linear.x).all() and np.abs(expected - linear.x).max() == pytest.approx(0.03, abs=1e-6)
    keras.Sequential([keras.Input((6, 6, 1)), attack]).save(tmp_path / "attack.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "attack.keras").layers[0](*linear.data), expected)
    attack.export(tmp_path / "1", verbose=False)
    served = tf.saved_model.load(tmp_path / "1").signatures["serving_default"](
        images=linear.x, labels=linear.y.astype("i")
    )
    np.testing.assert_allclose(served["adversarial"], expected, atol=1e-6)
    hardened = tfadv.AdversarialTraining(linear.model, attack)
    hardened.compile("sgd", metrics=["sparse_categorical_accuracy"])
    assert hardened.evaluate(*linear.data, verbose=0)[1] == pytest.approx(
        tfadv.Scorer(linear.model)(expected, linear.y)["top1"]
    )


def test_a_threats_settings_are_saved_once_it_is_registered(linear, tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Weighted(Brighter):
        weights: np.ndarray

        def project(self, change, epsilon):
            return super().project(change, epsilon) * self.weights

    attack = tfadv.Noise(threat=Weighted(0.1, np.linspace(0, 1, 36, dtype="f").reshape(6, 6, 1)), **UNIT)
    with pytest.raises(ValueError, match="register_keras_serializable"):
        attack.save(tmp_path / "attack.keras")
    keras.saving.register_keras_serializable("tests")(Weighted)
    attack.save(tmp_path / "attack.keras")
    (loaded,) = keras.saving.load_model(tmp_path / "attack.keras").layers
    np.testing.assert_array_equal(loaded(linear.x), attack(linear.x))
    assert loaded.norm == attack.norm and len(attack.norm) < 40


@pytest.mark.parametrize(("threat", "norm"), [(Linf(0.03), "inf"), (L2(0.03), 2)])
def test_epsilon_and_norm_are_the_short_form(linear, threat, norm):
    long, short = tfadv.Noise(threat=threat, **UNIT), tfadv.Noise(epsilon=0.03, norm=norm, **UNIT)
    np.testing.assert_array_equal(long(linear.x), short(linear.x))
    assert short.threat == threat and "threat" not in long.get_config()
    with pytest.raises(ValueError, match="not both"):
        tfadv.Noise(threat=threat, epsilon=0.03, **UNIT)


def test_an_overridden_call_is_evaluated_and_held_to_its_budget(linear):
    class Scaled(tfadv.FGSM):
        def call(self, inputs, labels=None):
            return inputs + self.factor * (super().call(inputs, labels) - inputs)

    attack = Scaled(linear.model, epsilon=0.02, **UNIT)
    attack.factor = 0.5
    expected = tfadv.Scorer(linear.model)(tfadv.FGSM(linear.model, epsilon=0.01, **UNIT)(*linear.data), linear.y)[
        "top1"
    ]
    assert tfadv.evaluate(linear.model, linear.data, attacks=[attack]).attacks["Scaled"] == expected
    attack.factor = 2
    with pytest.raises(ValueError, match="outside its budget"):
        tfadv.evaluate(linear.model, linear.data, attacks=[attack])
