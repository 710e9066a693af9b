"""What goes wrong only on a GPU, forced on a CPU."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfadv
from tfadv.engine import hardware
from tfadv.victims.graph import saved_models
from tfadv.zoo import classifiers

UNIT = {"epsilon": 0.1, "value_range": (0, 1)}


def with_memory_for(most, model, sizes):
    """The model, on a device that runs out of memory beyond `most` examples. `sizes` gets each batch's size."""

    def allocate(size):
        sizes.append(int(size))
        if size > most:
            raise MemoryError  # TensorFlow turns this into its ResourceExhaustedError.
        return np.float32(0)

    return lambda x: model(x + tf.reshape(tf.numpy_function(allocate, [tf.shape(x)[0]], tf.float32), []))


@pytest.mark.parametrize("kind", [layers.LSTM, pytest.param(layers.GRU, marks=pytest.mark.slow)])
def test_a_recurrent_model_is_exported_without_cudnn(kind, rng, tmp_path, monkeypatch):
    model = keras.Sequential([keras.Input((5, 2)), kind(4), layers.Dense(3)])
    x, y = rng.random((2, 5, 2), "f"), np.int32([0, 1])
    expected = tfadv.FGSM(model, **UNIT)(x, y)
    monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)
    frozen = tf.function(model).get_concrete_function(tf.TensorSpec([None, 5, 2]))
    assert "CudnnRNNV3" in str(frozen.graph.as_graph_def())

    tfadv.FGSM(model, **UNIT).export(tmp_path / "1", verbose=False)
    assert b"Cudnn" not in (tmp_path / "1/saved_model.pb").read_bytes()
    (name,) = set(tf.saved_model.load(tmp_path / "1").signatures["serving_default"].structured_input_signature[1]) - {
        "labels"
    }
    served = saved_models.run_in_session(tmp_path / "1", "serving_default", {name: x, "labels": y})
    np.testing.assert_allclose(served["adversarial"], expected, atol=1e-6)
    tf.saved_model.save(model, tmp_path / "2", frozen)
    with pytest.raises(ValueError, match="use_cudnn=False"):
        saved_models.check_servable(tmp_path / "2", xla=False)


def test_a_saved_zoo_classifier_still_rules_out_xla(rng, tmp_path):
    resized = classifiers._resized_input(4)
    keras.Model(keras.utils.get_source_inputs(resized)[0], resized).save(tmp_path / "model.keras")
    loaded, x = keras.saving.load_model(tmp_path / "model.keras"), rng.random((1, 9, 9, 3), "f")
    with pytest.warns(UserWarning, match="jit_compile"):
        loaded.compile(jit_compile=True)
    np.testing.assert_allclose(loaded.predict_on_batch(x), tf.image.resize(x, (4, 4), antialias=True), atol=1e-6)
    np.testing.assert_allclose(loaded(x, training=True), loaded(x), atol=1e-6)


def test_nrdm_shrinks_its_chunk_when_memory_runs_out(rng):
    network, sizes = keras.Sequential([keras.Input((None, None, 3)), layers.Conv2D(2, 3)]), []
    x = rng.random((13, 56, 56, 3), "f")
    with hardware.tracing_for(hardware.Device.GPU):
        layer = tfadv.NRDM(**UNIT, steps=2, features=with_memory_for(4, network, sizes))
        np.testing.assert_allclose(layer(x), tfadv.NRDM(**UNIT, steps=2, features=network)(x), atol=1e-6)
        assert {16, 8, 4} <= set(sizes)
        sizes.clear()
        layer(x)
        assert max(sizes) == 4
        with pytest.raises(tf.errors.ResourceExhaustedError):
            tfadv.NRDM(**UNIT, features=with_memory_for(0, network, sizes))(x)


def test_evaluate_goes_on_when_memory_runs_out(linear):
    with hardware.tracing_for(hardware.Device.GPU):
        model = with_memory_for(16, linear.model, [])
        report = tfadv.evaluate(model, linear.data, epsilon=0.03, value_range=(0, 1), effort="quick", curve=[])
    assert report.worst_case == pytest.approx(linear.survivors(0.03).mean())


@pytest.mark.parametrize(
    ("device", "settings", "options"),
    [
        (hardware.Device.GPU, {}, {}),
        (hardware.Device.CPU, {}, {"max_queries": 10_000}),
        (hardware.Device.CPU, {"restarts": 3}, {}),
    ],
)
def test_a_broken_example_stays_broken_in_a_batch_of_another_size(device, settings, options, rng):
    def model(x):
        """Class 1 wins above a mean of 0.5. As under TF32, the answer moves a little with the batch's size."""
        lead = tf.reduce_mean(x, 1) - 0.5 + 1e-3 * tf.cast(tf.shape(x)[0] != 64, tf.float32)
        return tf.stack([-lead, lead], 1)

    data = np.repeat(rng.uniform(0.45, 0.49, (64, 1)), 4, 1).astype("f"), np.zeros(64, int)
    attack = tfadv.PGD(model, **UNIT, steps=40, step_size=0.003, random_start=False, **settings)
    with hardware.tracing_for(device):
        report = tfadv.evaluate(model, data, attacks=[attack], **options)
    assert report.results["attacks"][0]["metrics"]["top1"]["value"] == 0


def test_a_break_that_the_next_step_undoes_is_kept():
    def model(x):
        """Class 1 wins only in a narrow band, which every step of 0.02 enters or leaves."""
        lead = 0.005 - tf.abs(tf.reduce_mean(x, 1) - 0.501)
        return tf.stack([-lead, lead], 1)

    data = np.full((4, 4), 0.46, "f"), np.zeros(4, int)
    attack = tfadv.PGD(model, **UNIT, steps=3, step_size=0.02, random_start=False, keep_best=False)
    with hardware.tracing_for(hardware.Device.GPU):
        assert tfadv.evaluate(model, data, attacks=[attack]).results["attacks"][0]["metrics"]["top1"]["value"] == 0
