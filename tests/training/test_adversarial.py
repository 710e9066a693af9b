"""Each step against the same step written by hand."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfadv

BUDGET = {"epsilon": 0.2, "value_range": (0, 1)}
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def network(*more, **options):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((6,)), layers.Dense(8, "tanh", **options), *more, layers.Dense(3, **options)])


@pytest.fixture
def data(rng):
    return rng.uniform(0, 1, (16, 6)).astype("f"), rng.integers(0, 3, 16)


def fgsm(model, x, y, epsilon=0.2):
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(x))
        loss = LOSS(y, model(x))
    return tf.clip_by_value(x + epsilon * tf.sign(tape.gradient(loss, x)), 0, 1)


def assert_same_weights(first, second):
    for a, b in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


@pytest.mark.parametrize("loss", [LOSS, None])
def test_steps_with_weights_batch_norm_and_warm_up_before_and_after_a_reload(data, loss, tmp_path):
    (x, y), weights = data, np.linspace(0, 2, 16, dtype="f")
    model, twin = (network(layers.BatchNormalization(), kernel_regularizer="l2") for _ in range(2))
    hardened = tfadv.AdversarialTraining(model, tfadv.FGSM(model, **BUDGET), warmup=2)
    hardened.compile(keras.optimizers.SGD(0.5, momentum=0.5), loss)
    twin.compile(keras.optimizers.SGD(0.5, momentum=0.5), LOSS)

    hardened.fit(x, y, sample_weight=weights, verbose=0)
    hardened.save(tmp_path / "state.keras")
    loaded = keras.saving.load_model(tmp_path / "state.keras")
    loaded.fit(x, y, sample_weight=weights, epochs=3, verbose=0)
    for epsilon in (0.1, 0.2, 0.2, 0.2):
        twin.train_on_batch(fgsm(twin, x, y, epsilon), y, weights)
    assert_same_weights(loaded.model, twin)
    assert loaded.evaluate(x, y, verbose=0) == pytest.approx(twin.evaluate(fgsm(twin, x, y), y, verbose=0), 1e-4)


def test_trades(data):
    (x, y), model, twin = data, network(layers.Dense(3), layers.Activation("tanh")), None
    twin = keras.models.clone_model(model)
    twin.set_weights(model.get_weights())
    noise = tfadv.FFF(twin, steps=3, **BUDGET)
    hardened = tfadv.AdversarialTraining(model, noise, trades=6)
    hardened.compile(keras.optimizers.SGD(1.0), LOSS)
    attacked = noise(x)
    hardened.train_on_batch(x, y)
    with tf.GradientTape() as tape:
        loss = LOSS(y, twin(x)) + 6 * keras.losses.KLDivergence()(tf.nn.softmax(twin(x)), tf.nn.softmax(twin(attacked)))
    keras.optimizers.SGD(1.0).apply(tape.gradient(loss, twin.weights), twin.weights)
    assert_same_weights(model, twin)


def test_trades_logs_metrics_under_attack(data):
    x, model = data[0], network()
    y = np.argmax(model(x), 1)
    hardened = tfadv.AdversarialTraining(model, attack := tfadv.APGD(model, steps=5, **BUDGET), trades=1)
    hardened.compile(keras.optimizers.SGD(0.0), LOSS, metrics=["accuracy"])
    left = np.mean(np.argmax(model(attack(x, y)), 1) == y)
    assert hardened.train_on_batch(x, y, return_dict=True)["accuracy"] == pytest.approx(left, abs=0.07) and left < 0.8


def test_trades_attacks_the_divergence(data):
    (x, y), model = data, network()
    hardened = tfadv.AdversarialTraining(model, tfadv.PGD(model, steps=10, **BUDGET), trades=1)
    hardened.compile(keras.optimizers.SGD(0.0), LOSS)
    divergence = hardened.train_on_batch(x, y) - LOSS(y, model(x))
    corners = np.array(np.meshgrid(*[[-0.2, 0.2]] * 6), "f").reshape(6, -1).T
    reached = [keras.losses.kl_divergence(*(tf.nn.softmax(model(z)) for z in (x, (x + c).clip(0, 1)))) for c in corners]
    assert 0.7 < divergence / np.max(reached, 0).mean() < 1.02


def test_hardening_under_mixed_precision_gives_a_plain_robust_model(rng, tmp_path):
    # The first feature predicts perfectly but is within reach. The second is out of reach, and sometimes wrong.
    y = rng.integers(0, 2, 512)
    x = np.c_[0.45 + 0.1 * y, np.where(rng.random(512) < 0.9, y, 1 - y)].astype("f")
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1, "sigmoid", dtype="mixed_float16")])
    model.set_weights([np.float32([[10], [0]]), np.float32([-5])])
    assert tfadv.evaluate(model, (x, y), attacks="fgsm", **BUDGET).worst_case == 0
    hardened = tfadv.AdversarialTraining(model, tfadv.PGD(model, steps=3, **BUDGET))
    hardened.compile(
        keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.2)), "binary_crossentropy", metrics=["accuracy"]
    )
    stop = keras.callbacks.EarlyStopping("val_accuracy", patience=3, restore_best_weights=True)
    history = hardened.fit(x, y, epochs=6, validation_data=(x, y), callbacks=[stop], verbose=0).history
    assert tfadv.evaluate(hardened, (x, y), attacks="fgsm", **BUDGET).worst_case == max(history["val_accuracy"]) > 0.85

    model.save(tmp_path / "plain.keras")
    code = (
        f"import keras, sys; keras.saving.load_model(r'{tmp_path / 'plain.keras'}'); assert 'tfadv' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_another_task_with_preprocessing_and_a_generator_that_stays_as_it_is(rng, tmp_path):
    x, masks = rng.integers(0, 256, (8, 8, 8, 3), np.uint8), rng.integers(0, 3, (8, 8, 8))
    budget, task = {"epsilon": 4, "value_range": (0, 255)}, tfadv.tasks.Segmentation(ignore_class=2)
    model = keras.Sequential([keras.Input((8, 8, 3)), layers.Conv2D(2, 1)])
    houdini = tfadv.Houdini(model, task, steps=2, preprocess=layers.Rescaling(1 / 255), **budget)
    hardened = tfadv.AdversarialTraining(model, houdini)
    hardened.compile(keras.optimizers.SGD(0.3))
    losses = hardened.fit(x, masks, epochs=8, verbose=0).history["loss"]
    assert losses[-1] < min(losses[0], 0.75)

    generator = tfadv.Generator(size=8, width=4, seed=1, **budget)
    generator.set_weights([1.5 * array for array in generator.get_weights()])
    before, hardened = generator(x), tfadv.AdversarialTraining(model, generator)
    hardened.compile("sgd", LOSS)
    hardened.fit(x, masks % 2, verbose=0)
    hardened.save(tmp_path / "state.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "state.keras").attack(x), before)


def test_named_inputs_and_outputs_and_an_epsilon_that_changes(data):
    (x, y), inputs = data, {name: keras.Input((6,), name=name) for name in ("x", "side")}
    model = keras.Model(inputs, [layers.Dense(3, name=name)(inputs["x"] + inputs["side"]) for name in "ab"])
    both, labels = {"x": tf.constant(x), "side": tf.constant(0 * x)}, {"a": y, "b": y}
    noise = tfadv.Noise(**BUDGET)
    for attack, options in ((tfadv.FGSM(model, input="x", output="b", **BUDGET), {}), (noise, {"input": "x"})):
        hardened = tfadv.AdversarialTraining(model, attack, **options)
        hardened.compile(keras.optimizers.SGD(0.0), {"a": LOSS, "b": LOSS}, metrics={"b": "accuracy"})
        attacked = noise(x) if attack is noise else fgsm(lambda x: model({**both, "x": x})[1], x, y)
        logs = hardened.evaluate(both, labels, verbose=0, return_dict=True)
        assert (
            logs["b_loss"] == pytest.approx(float(LOSS(y, model({**both, "x": attacked})[1])), 1e-4)
            and "b_accuracy" in logs
        )
    losses = [hardened.train_on_batch(both, labels, return_dict=True)["b_loss"]]
    noise.epsilon = 0
    hardened.reset_metrics()
    losses.append(hardened.train_on_batch(both, labels, return_dict=True)["b_loss"])
    assert losses[0] != losses[1] == pytest.approx(float(LOSS(y, model(both)[1])), 1e-4)


def test_preprocessing_is_saved_and_exported(data, tmp_path):
    (x, y), model, preprocess = data, network(), layers.Rescaling(1 / 127.5, -1)
    hardened = tfadv.AdversarialTraining(model, tfadv.FGSM(model, preprocess=preprocess, **BUDGET))
    hardened.compile("sgd", LOSS)
    hardened.fit(x, y, verbose=0)
    hardened.save(tmp_path / "state.keras")
    hardened.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    for copy in (keras.saving.load_model(tmp_path / "state.keras"), served.serve):
        np.testing.assert_allclose(copy(x), model(x / 127.5 - 1), atol=1e-5)


def test_a_clips_padding_is_not_attacked(rng):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((None,)), layers.Reshape((-1, 4)), layers.Dense(3)])
    attack = tfadv.FGSM(model, tfadv.tasks.Speech(["<blank>", "A", "B"]), epsilon=0.25, value_range=(-1, 1))
    x, lengths = tfadv.audio.pad([rng.uniform(-0.5, 0.5, length).astype("f") for length in (32, 12)])
    x[:, 5], words = 0, tf.constant(["AB", "B"])
    hardened = tfadv.AdversarialTraining(model, attack)
    attacked, _ = hardened._perturb(attack, tf.constant(x), words)
    np.testing.assert_array_equal(attacked != x, np.arange(32) < lengths[:, None])
    hardened.compile("sgd")
    assert np.isfinite(hardened.fit(tf.data.Dataset.from_tensors((x, words)), shuffle=False, verbose=0).history["loss"])


def test_an_attack_on_something_else_is_pointed_out():
    with pytest.warns(UserWarning, match="another model"):
        tfadv.AdversarialTraining(network(), tfadv.FGSM(network(), **BUDGET))
    with pytest.raises(ValueError, match="preprocess="):
        tfadv.AdversarialTraining(model := network(), tfadv.FGSM(lambda x: model(x), preprocess=tf.abs, **BUDGET))
