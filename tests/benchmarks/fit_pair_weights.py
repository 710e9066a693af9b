"""Fits the default preset's weights for pairs of conv3_3's channels. It needs PyTorch, timm and transformers.

Each round attacks a random crop of a tuning image with the present weights. After some of the steps, a judge says by
its gradient which change of the pixels would lower the true class. That change is carried forward to conv3_3, and the
weights move so that the objective's slope points more that way. The vectors are fitted first, and then all weights.

Fits differ much in strength, so compare several with `nrdm_transfer --tuning`.
"""

import argparse
import itertools
import time

import numpy as np
import tensorflow as tf
import torch
from PIL import Image

from tests.benchmarks import common, panel
from tfadv.engine import views
from tfadv.features import custom, fitted, winograd
from tfadv.objectives.distortion import FittedDistortion

SIZES, STEPS, JUDGED_STEPS = (128, 160, 192), np.linspace(1.25, 0.4, 9), (4, 6, 8)
EPSILON, AMPLIFICATION, MOMENTUM, DESATURATION = 16, 2, 0.7, 0.3
JUDGES = ("DeiT-S", "ResNet-50", "DeiT-S")
RIVALS = 100  # An owner's model has few classes, so the true class is set against so many random ones.
CURTAINS = [794, 854, 905]  # They are no rivals, or the fit would draw curtains, which such a model does not know.
# These are the learning rates of the diagonal weights' logarithms, of the other vectors, and of the matrices.
RATES = {"log_weights": 0.02, "amplifications": 0.02, "offset": 0.03, "pairs": 0.0015, "with_clean": 0.0015}


class Parameter:
    """An array that Adam raises. A matrix's entries share one scale, so that those with little signal stay small."""

    def __init__(self, value):
        self.value, self.mean, self.square, self.count = value.astype(float), 0, 0, 0

    def ascend(self, gradient, rate):
        self.count += 1
        self.mean = 0.9 * self.mean + 0.1 * gradient
        self.square = 0.99 * self.square + 0.01 * (gradient**2 if gradient.ndim == 1 else np.mean(gradient**2))
        self.value += rate * self.mean / (np.sqrt(self.square / (1 - 0.99**self.count)) + 1e-12)


def terms(parameters):
    """The parameters hold the diagonals apart, since those need much larger steps."""
    weights = tf.exp(parameters["log_weights"])
    pairs = tf.linalg.diag(weights) + parameters["pairs"]
    with_clean = tf.linalg.diag(weights * parameters["amplifications"]) + parameters["with_clean"]
    return fitted.FittedWeights(pairs, with_clean / AMPLIFICATION, parameters["offset"] + 0)


def judge(name, image, label, rng):
    """The true class's margin over random rivals, and the change of pixels that lowers it."""
    x = torch.tensor(image, requires_grad=True)
    logits = panel.classifier(name)(x)[0]
    logits = logits / logits.std().detach()
    rivals = rng.choice(np.delete(np.arange(1000), [label, *CURTAINS]), RIVALS, replace=False)
    margin = logits[label] - torch.logsumexp(logits[rivals], 0)
    margin.backward()
    return margin.item(), -x.grad.numpy()


def alignment_gradient(network):
    """Returns the gradient, for the parameters, of the cosine between the objective's slope and a change of pixels."""
    mean, *arrays = network.get_weights()
    first = lambda x: tf.nn.conv2d(x, arrays[0], 1, "SAME")  # noqa: E731
    convolutions = [first, *map(winograd.Convolution, arrays[2::2])]

    @tf.function(jit_compile=True, autograph=False)
    def gradient(x, change, clean, parameters):
        x = x / 255 - mean
        for index, (convolve, bias) in enumerate(zip(convolutions, arrays[1::2], strict=True)):
            x = tf.nn.relu(convolve(x) + bias)
            change = tf.where(x > 0, convolve(change), 0.0)
            if index in (1, 3):  # The attack gives max pooling the gradient of average pooling.
                cells = [1, x.shape[1] // 2, 2, x.shape[2] // 2, 2, x.shape[3]]
                x, change = (
                    tf.reduce_max(tf.reshape(x, cells), (2, 4)),
                    tf.reduce_mean(tf.reshape(change, cells), (2, 4)),
                )
        with tf.GradientTape() as tape:
            tape.watch(parameters)
            objective = FittedDistortion(network, 0.0, 255.0, terms(parameters), AMPLIFICATION)
            (slope,), _ = objective.measure((x,), objective.reference(clean), objective.weights(x, clean))
            cosine = tf.reduce_sum(tf.math.l2_normalize(slope) * tf.math.l2_normalize(change))
        return tape.gradient(cosine, parameters)

    return gradient


def random_crop(photo, rng):
    size = rng.uniform(0.77, 1, 2) * len(photo)
    corner = rng.random(2) * (len(photo) - size)
    crop = Image.fromarray(photo).resize((224, 224), Image.Resampling.BILINEAR, (*corner, *(corner + size)))
    return np.array(np.asarray(crop)[None, :, :: rng.choice([-1, 1])], np.float32)


def desaturated(change):
    return (1 - DESATURATION) * change + DESATURATION * change.mean(-1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", help="an .npz file")
    parser.add_argument("--rounds", type=int, default=150, help="the crops in each of the two phases (default: 150)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, started = np.random.default_rng(args.seed), time.perf_counter()
    photos = [pair for pair in zip(*common.imagenet(common.TUNING), strict=True) if pair[1] not in CURTAINS]
    network = custom.resolve("conv3_3", None, None)
    network.smooth_pooling = True
    low, high = tf.constant(0.0), tf.constant(255.0)
    features = tf.function(lambda x: network(x, low, high), jit_compile=True, autograph=False)
    gradient_of = alignment_gradient(network)

    start = {"log_weights": np.log(fitted.single_weights()) / 2, "amplifications": np.full(256, AMPLIFICATION)}
    start |= {"offset": np.zeros(256), "pairs": np.zeros((256, 256)), "with_clean": np.zeros((256, 256))}
    parameters = {name: Parameter(array) for name, array in start.items()}
    margins = []
    for phase, number in itertools.product(range(2), range(args.rounds)):
        photo, label = photos[rng.integers(len(photos))]
        clean = random_crop(photo, rng)
        values = {key: tf.constant(parameter.value, tf.float32) for key, parameter in parameters.items()}
        objective = FittedDistortion(network, low, high, terms(values), AMPLIFICATION)
        clean_features = {size: features(views.resize(clean, size, size)) for size in SIZES}
        bounds = np.maximum(clean - EPSILON, 0), np.minimum(clean + EPSILON, 255)
        x, past = np.clip(clean + EPSILON * rng.uniform(-1, 1, clean.shape), *bounds).astype("f"), 0
        for step, size in zip(range(len(STEPS)), itertools.cycle(SIZES)):
            with tf.GradientTape() as tape:
                tape.watch(pixels := tf.constant(x))
                seen = views.resize(pixels, size, size)
            reading = objective.read(tf.constant(seen.numpy()), objective.reference(clean_features[size]), None)
            direction = desaturated(tape.gradient(seen, pixels, reading.gradient).numpy())
            past = MOMENTUM * past + direction / np.abs(direction).mean()
            x = np.clip(x + EPSILON * STEPS[step] * np.sign(past), *bounds).astype("f")
            if step not in JUDGED_STEPS:
                continue
            margin, change = judge(JUDGES[JUDGED_STEPS.index(step)], x, label, rng)
            margins.append(margin)
            # A small change of the weights flips the sign only where the past gradients nearly cancel.
            change = np.clip(change / np.abs(change).mean(), -4, 4) * np.exp(-np.abs(past) / np.abs(past).mean())
            change = views.resize(desaturated(change).astype("f"), size, size)
            need = 1 / (1 + np.exp(-(margin + 4) / 1.5))  # An image that is far past the boundary counts for little.
            for key, gradient in gradient_of(seen, change, clean_features[size], values).items():
                if phase or gradient.ndim == 1:
                    parameters[key].ascend(need * gradient.numpy(), RATES[key] * min(1, 2 * (1 - number / args.rounds)))
        if (number + 1) % 50 == 0:
            print(
                f"{number + 1} rounds, {time.perf_counter() - started:.0f} s: margin {np.mean(margins[-150:]):.2f}",
                flush=True,
            )
    np.savez_compressed(
        args.out, **{key: np.asarray(term, np.float16) for key, term in terms(values)._asdict().items()}
    )


if __name__ == "__main__":
    main()
