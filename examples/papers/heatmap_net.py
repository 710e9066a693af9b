"""The small dense-prediction network and the training schedule that the CamVid and LSP victims share."""

import argparse
from pathlib import Path

import keras
import tensorflow as tf
from keras import layers

from tfadv.io import hub
from tfadv.zoo.classifiers import normalise
from tfadv.zoo.resnet import resnet


def start(description: str | None) -> argparse.Namespace:
    """Reads a training script's arguments, and seeds it."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=1200)
    args = parser.parse_args()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    keras.utils.set_random_seed(0)
    return args


def build(shape: tuple[int, int], channels: int, widths: tuple[int, ...]) -> keras.Model:
    """A pretrained ResNet-18 under a U-shaped decoder: RGB 0..255 in, `channels` maps at stride 4 out.

    `widths` gives the decoder's filters at strides 4, 8 and so on; the backbone ends one stage deeper.
    """
    images = keras.Input((*shape, 3))
    stages = resnet(normalise(images), hub.RESNET18.load())
    x = stages[len(widths)]
    for skip, width in reversed(list(zip(stages, widths, strict=False))):
        x = layers.Resizing(*skip.shape[1:3])(layers.Conv2D(width, 1, use_bias=False)(x))
        x = layers.Add()([x, layers.Conv2D(width, 1, use_bias=False)(skip)])
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
        x = layers.Conv2D(width, 3, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
    return keras.Model(images, layers.Conv2D(channels, 1, kernel_initializer="zeros")(x))


def train(model: keras.Model, batches: tf.data.Dataset, loss: object, steps: int, rate: float) -> keras.Model:
    """Fits `model` for `steps` batches, and returns it without the optimiser, so that it loads anywhere."""
    schedule = keras.optimizers.schedules.CosineDecay(0.0, steps - 50, warmup_target=rate, warmup_steps=50)
    model.compile(keras.optimizers.Adam(schedule), loss, jit_compile=False)
    model.fit(batches.prefetch(2), epochs=10, steps_per_epoch=steps // 10, verbose=2)
    return keras.Model(model.input, model.output)
