"""Tiny versions of the files, names and networks that the manual's examples assume."""

import functools
import string
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from PIL import Image

import tfadv
from tfadv.features import vgg16_weights

SIDE = 16
SPEECH = tfadv.tasks.Speech(["<pad>", " ", *string.ascii_uppercase])


def network(shape, *parts):
    inputs = keras.Input(shape)
    model = keras.Model(inputs, functools.reduce(lambda x, layer: layer(x), parts, inputs))
    rng = np.random.default_rng(0)
    weights = [rng.normal(0, 0.3, weight.shape) for weight in model.weights]
    model.set_weights([weight - weight.mean(0) for weight in weights])  # A flat input then leaves all scores level.
    return model


def pictures(rng, *shape):
    """So faint that the first attack breaks every answer, and `evaluate` has little to trace."""
    return rng.integers(127, 130, (*shape, SIDE, SIDE, 3), np.uint8)


def classifier():
    return network((SIDE, SIDE, 3), layers.Flatten(), layers.Dense(2, use_bias=False))


def classifier_of_any_size(classes):
    return network((None, None, 3), layers.Dense(4, "relu"), layers.GlobalAveragePooling2D(), layers.Dense(classes))


def fraud_model():
    inputs = {name: keras.Input((1,), name=name) for name in ("amount", "visits")}
    country = keras.Input((1,), name="country", dtype="string")
    encoded = layers.StringLookup(vocabulary=["DE", "FR"], output_mode="one_hot")(country)
    joined = layers.Concatenate()([*inputs.values(), keras.ops.cast(encoded, "float32")])
    return keras.Model({**inputs, "country": country}, layers.Dense(2)(joined))


def segmenter():
    return network((SIDE, SIDE, 3), layers.Dense(11, use_bias=False))


def recogniser():
    return network((None,), layers.Reshape((-1, 50)), layers.Dense(len(SPEECH.vocabulary)))


def narrow_vgg16(layer, path=None):
    """Three channels wide up to its last layer, which compiles several times faster than the real widths."""
    rng, depth = np.random.default_rng(0), len(vgg16_weights.up_to(layer))
    widths = [3] * (depth - 1) + [min(32 * 2 ** int(layer[4]), 512)]
    arrays = [array for width in widths for array in (rng.normal(0, 0.3, (3, 3, 3, width)), np.ones(width))]
    return [array.astype("f") for array in (np.full(3, 0.5), *arrays)]


def replace_networks(monkeypatch):
    monkeypatch.setattr("tfadv.training.generator._network", lambda *_: network((None, None, 3), layers.Dense(3)))
    monkeypatch.setattr(vgg16_weights, "from_checkpoint", narrow_vgg16)
    monkeypatch.setattr(tfadv.zoo, "load", zoo_model)
    monkeypatch.setattr("tfadv.zoo.wav2vec2.task", lambda: SPEECH)
    monkeypatch.setattr("tfadv.io.hub.imagenet_classes", lambda: list(map(str, range(1000))))
    monkeypatch.setattr(keras.applications, "ResNet50", functools.partial(keras.applications.ResNet50, weights=None))


def zoo_model(name):
    assert name in tfadv.zoo.names()
    return recogniser() if name == "wav2vec2" else classifier_of_any_size(1000)


def write_files(folder):
    rng = np.random.default_rng(0)

    def path(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    pets = [f"pets/test/breed{index}/a.png" for index in range(37)]
    for name in ("photos/cat/a.jpg", "photos/dog/b.jpg", "more/one.jpg", "camvid/test/images/a.png", *pets):
        Image.fromarray(pictures(rng)).save(path(name))
    Image.fromarray(rng.integers(0, 12, (SIDE, SIDE), np.uint8)).save(path("camvid/test/masks/a.png"))
    path("rows.csv").write_text("amount,visits,country,label\n0.5,1,DE,0\n-0.5,0,FR,1\n")
    fraud_model().save(path("fraud.keras"))
    np.savez(path("digits.npz"), x=pictures(rng, 4), y=[0, 1, 0, 1])
    path("labels.csv").write_text("file,label\ncat/a.jpg,0\ndog/b.jpg,1\n")
    for name in ("a.flac", "b.wav", "librispeech/dev-clean/1/2/1-2-0.flac"):
        tfadv.audio.write_audio(path(name), rng.uniform(-0.01, 0.01, 1600))
    path("librispeech/dev-clean/1/2/1-2.trans.txt").write_text("1-2-0 HELLO THERE\n")
    for name, model in {"model": classifier(), "classifier": classifier(), "camvid": segmenter()}.items():
        model.save(path(f"{name}.keras"))


def names(page):
    """What a page's first block finds defined. Call it in the page's folder."""
    rng, model = np.random.default_rng(0), classifier()
    images = pictures(rng, 2).astype("f")
    x = images / 255
    y = np.argmax(model(x), 1)
    found = {"__name__": "__main__", "keras": keras, "np": np, "tf": tf, "tfadv": tfadv}
    found |= {"images": images, "other_images": images, "labels": y, "data": (images, y)}
    found |= {"x": x, "y": y, "x_test": x, "y_test": y, "dataset": tf.data.Dataset.from_tensors((images, y))}
    found |= dict.fromkeys(("model", "vgg16", "resnet", "resnet18"), model)
    found |= {
        "nrdm": tfadv.NRDM(epsilon=16, value_range=(0, 255)),
        "pgd": tfadv.PGD(model, epsilon=0.3, value_range=(0, 1)),
        "my_function": lambda batch: batch,
    }
    if Path(page).stem == "houdini":
        masks = rng.integers(0, 12, (2, SIDE, SIDE))
        found |= {"model": segmenter(), "masks": masks, "other_masks": masks[::-1]}
    if Path(page).stem == "tables":
        found |= {
            "fraud_model": fraud_model(),
            "columns": {"amount": [0.5, 1], "visits": [1, 0], "country": ["DE"] * 2},
        }
    if Path(page).stem == "threats":
        found |= {"photos": pictures(rng, 4), "classes": [0, 1, 0, 1]}
    if Path(page).stem == "serving":
        tfadv.Generator(epsilon=16, value_range=(0, 255)).save("generator.keras")
    if Path(page).stem == "hardening":
        tfadv.evaluate(model, (x, y), attacks=["noise"], epsilon=0.3, value_range=(0, 1), out="report-before")
    return found
