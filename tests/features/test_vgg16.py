import keras
import numpy as np
import pytest
import tensorflow as tf

import tfadv
from tfadv.engine import hardware
from tfadv.engine.gradients import differentiate
from tfadv.features import custom
from tfadv.objectives.distortion import Distortion

LOW, HIGH = tf.constant(0.0), tf.constant(255.0)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("where", "full_size"), [("cpu", False), ("cpu", True), ("gpu", True)])
def test_keras_vgg16_takes_the_fast_path_with_the_same_gradient(where, full_size, rng, monkeypatch):
    monkeypatch.setattr(hardware, "current", lambda: hardware.Device(where))
    keras.utils.set_random_seed(0)
    model = keras.applications.VGG16(weights=None, include_top=False)
    head = keras.Model(model.input, model.get_layer("block3_conv3").output)
    clean, x = tf.constant(rng.uniform(0, 255, (2, 2, 21, 30, 3)), tf.float32)
    weights = rng.uniform(0, 2, 256).astype("f")

    def score(x):
        difference = [head(keras.applications.vgg16.preprocess_input(images)) for images in (x, clean)]
        return tf.reduce_sum(weights * (difference[0] - difference[1]) ** 2)

    features = custom.resolve(model, None, None)
    features.full_size = full_size
    objective = Distortion(features, LOW, HIGH, tuple(weights.tolist()))
    assert features.fusable
    assert (
        relative_error(objective.read(x, objective.prepare(clean, ()), 0).gradient, differentiate(score, x)[1](None))
        < 1e-2
    )


def test_the_built_in_network_equals_the_zoos_vgg16(data, rng):
    model = tfadv.zoo.load("vgg16")
    x = tf.constant(rng.uniform(0, 255, (1, 224, 224, 3)), tf.float32)
    expected = keras.Model(model.inputs[0], model.get_layer("block3_conv3").output).predict_on_batch(x)
    assert relative_error(custom.resolve("conv3_3", None, None)(x / 127.5 - 1, -1.0, 1.0)[0], expected) < 1e-4


@pytest.mark.parametrize("where", ["cpu", "server"])
def test_several_layers_with_smooth_pooling_match_a_plain_network(where, vgg_file, rng, monkeypatch):
    monkeypatch.setattr(hardware, "current", lambda: hardware.Device(where))
    features = custom.resolve(["conv1_2", "conv2_1"], None, vgg_file)
    features.smooth_pooling = True
    mean, *arrays = features.get_weights()
    clean, x = tf.constant(rng.uniform(0, 255, (2, 2, 13, 18, 3)), tf.float32)
    weights = [rng.uniform(0, 2, channels).astype("f") for channels in (64, 128)]

    def layers(x):
        def layer(x, index):
            return tf.nn.relu(tf.nn.conv2d(x, arrays[2 * index], 1, "SAME") + arrays[2 * index + 1])

        first = layer(layer(x / 255 - mean, 0), 1)
        average = tf.nn.avg_pool2d(first, 2, 2, "VALID")
        return first, layer(average + tf.stop_gradient(tf.nn.max_pool2d(first, 2, 2, "VALID") - average), 2)

    def score(x):
        parts = zip(weights, layers(x), layers(clean), strict=True)
        return sum(w.mean() * tf.math.log(tf.reduce_sum(w * (a - 2 * b) ** 2, [1, 2, 3])) for w, a, b in parts)

    objective = Distortion(features, LOW, HIGH, tuple(np.concatenate(weights).tolist()), amplification=2)
    reading, (expected, backward) = objective.read(x, objective.prepare(clean, ()), 0), differentiate(score, x)
    np.testing.assert_allclose(reading.score, expected, rtol=1e-4)
    assert relative_error(reading.gradient, backward(None)) < 1e-2


def test_a_view_beyond_the_weighted_size_gets_equal_weights(rng):
    objective = Distortion(custom.resolve(lambda x: x, None, None), LOW, HIGH, (1.0, 3.0), weighted_up_to=4)
    for side, expected in ((4, [2, 6]), (5, [2, 2])):
        x = tf.ones((1, side, side, 2))
        assert objective.read(x, objective.prepare(0 * x, ()), 0).gradient[0, 0, 0].numpy().tolist() == expected
