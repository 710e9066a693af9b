import hashlib

import keras
import numpy as np
import tensorflow as tf

from tfadv.features import custom, fitted
from tfadv.objectives.distortion import Distortion, FittedDistortion

RANGE = tf.constant(0.0), tf.constant(1.0)


def read(objective, clean, x):
    return objective.read(tf.constant(x), objective.prepare(tf.constant(clean), ()), None)


def test_diagonal_pair_weights_give_the_gradient_of_single_weights(rng):
    network = custom.resolve(keras.Sequential([keras.Input((None, None, 3)), keras.layers.Conv2D(4, 3)]), None, None)
    (clean, x), weights = rng.random((2, 2, 6, 6, 3), "f"), rng.random(4, "f")
    pairs = fitted.FittedWeights(np.diag(weights), np.diag(weights), np.zeros(4, "f"))
    single = read(Distortion(network, *RANGE, tuple(weights.tolist()), 2), clean, x).gradient
    np.testing.assert_allclose(read(FittedDistortion(network, *RANGE, pairs, 2), clean, x).gradient, single, atol=1e-5)


def test_symmetric_pairs_give_the_gradient_of_the_score(rng):
    network = custom.resolve(keras.Sequential([keras.Input((None, None, 3)), keras.layers.Conv2D(256, 1)]), None, None)
    weights = fitted.pair_weights("conv3_3-pairs-1")
    objective = FittedDistortion(network, *RANGE, weights._replace(pairs=(weights.pairs + weights.pairs.T) / 2), 2)
    clean, x, direction = rng.random((3, 2, 4, 4, 3), "f")
    # A central difference is exact for a quadratic function.
    slope = (read(objective, clean, x + direction).score - read(objective, clean, x - direction).score) / 2
    np.testing.assert_allclose(np.sum(read(objective, clean, x).gradient * direction, (1, 2, 3)), slope, rtol=1e-3)


def test_the_weights_that_stored_layers_name_are_unchanged():
    arrays = (*fitted.pair_weights("conv3_3-pairs-1"), fitted.single_weights())
    assert hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16] == "3617ff170ddc6a05"
