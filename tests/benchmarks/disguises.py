"""Disguises that spoil a classifier's gradients but keep its decisions, and so its true robust accuracy.

Each takes a sequential MNIST model that returns logits, and gives a function from a batch of images to ten scores each.
"""

import keras
import tensorflow as tf


def _round(x, steps):
    return tf.round(x * steps) / steps


def _after_layer(model, kind, change):
    """Applies `change` to the output of the model's first layer of this kind."""
    chosen = next(layer for layer in model.layers if isinstance(layer, kind))

    def scores(x):
        for layer in model.layers:
            x = change(layer(x)) if layer is chosen else layer(x)
        return x

    return scores


def integer_pixels(model):
    """A round trip through a 16-bit image disconnects the gradient."""
    return lambda x: model(tf.cast(tf.cast(tf.round(x * 65535), tf.int32), tf.float32) / 65535)


def rippled_pixels(model):
    """A ripple too small to see is steep enough to flip the gradient's sign at a third of all pixel values."""
    return lambda x: model(x + 1e-4 * tf.sin(2e4 * x))


def companded_shadows(model):
    """Only dark pixels are stored on a gamma scale, so the background loses its gradient."""
    return lambda x: model(tf.where(x < 0.05, tf.square(_round(tf.sqrt(tf.abs(x)), 4096)), x))


def randomly_rounded_pixels(model):
    """Each call finely rounds a new random majority of the pixels, which hides their share of the gradient."""
    return lambda x: model(tf.where(tf.random.uniform(tf.shape(x)) < 0.8, _round(x, 4096), x))


def partly_quantised_channels(model):
    """A third of the first convolution's channels run in fixed point, so the gradient is plausible but incomplete."""

    def quantise(h):
        return tf.where(tf.range(h.shape[-1]) % 3 == 0, _round(h, 4096), h)

    return _after_layer(model, keras.layers.Conv2D, quantise)


def leaky_backward_pass(model):
    """Every ReLU passes some gradient while it is off, as surrogate gradients for training do."""

    @tf.custom_gradient
    def relu(z):
        return tf.nn.relu(z), lambda upstream: tf.where(z > 0, upstream, 0.3 * upstream)

    def scores(x):
        for layer in model.layers:
            if getattr(layer, "activation", None) is not keras.activations.relu:
                x = layer(x)
            elif isinstance(layer, keras.layers.Conv2D):
                x = relu(layer.convolution_op(x, layer.kernel) + layer.bias)
            else:
                x = relu(tf.matmul(x, layer.kernel) + layer.bias)
        return x

    return scores


def noisy_backward_pass(model):
    """The scores are exact, but the gradient of the hidden dense layer gains fresh noise of twice its own size."""

    @tf.custom_gradient
    def identity(h):
        def gradient(upstream):
            size = tf.sqrt(tf.reduce_mean(tf.square(upstream), axis=1, keepdims=True))
            return upstream + 2 * size * tf.random.normal(tf.shape(upstream))

        return tf.identity(h), gradient

    return _after_layer(model, keras.layers.Dense, identity)


def mirrored_decoy(model):
    """A branch that cancels in value blends in the gradient of the mirrored image."""

    def scores(x):
        decoy = model(tf.reverse(x, [2]))
        return model(x) + (decoy - tf.stop_gradient(decoy))

    return scores


def saturated_softmax(model):
    """As after defensive distillation, the probabilities are so sharp that most gradients all but vanish."""
    return lambda x: tf.nn.softmax(10 * model(x))


def reversed_margin(model):
    """The winner's lead follows a falling sawtooth, so that small steps to reduce it lead away from the boundary."""

    def scores(x):
        logits = model(x)
        top = tf.math.top_k(logits, 2)
        lead = top.values[:, 0] - top.values[:, 1]
        shown = 2 * tf.floor(lead) + 1 - lead
        return logits + tf.one_hot(top.indices[:, 0], 10) * (shown - lead)[:, None]

    return scores


def shuffled_losers(model):
    """Each call deals the losing scores out among the losing classes at random, which misleads targeted attacks."""

    def scores(x):
        logits = model(x)
        lots = tf.random.uniform(tf.shape(logits)) + 2 * tf.one_hot(tf.argmax(logits, axis=1), 10)
        ranks = tf.argsort(tf.argsort(-lots))
        return tf.gather(tf.math.top_k(logits, 10).values, ranks, batch_dims=1)

    return scores


def confident_early_exit(model):
    """Confident answers come from a coarse table of scores, so only the doubtful examples keep their gradient."""

    def scores(x):
        logits = model(x)
        confident = tf.reduce_max(tf.nn.softmax(logits), axis=1, keepdims=True) > 0.99
        return tf.where(confident, _round(logits, 2), logits)

    return scores


DISGUISES = {
    "integer pixels": integer_pixels,
    "rippled pixels": rippled_pixels,
    "companded shadows": companded_shadows,
    "randomly rounded pixels": randomly_rounded_pixels,
    "partly quantised channels": partly_quantised_channels,
    "leaky backward pass": leaky_backward_pass,
    "noisy backward pass": noisy_backward_pass,
    "mirrored decoy": mirrored_decoy,
    "saturated softmax": saturated_softmax,
    "reversed margin": reversed_margin,
    "shuffled losers": shuffled_losers,
    "confident early exit": confident_early_exit,
}
