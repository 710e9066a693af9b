"""Houdini against a tuned PGD with twice the steps, for regression, embeddings, recall and Dice.

python -m tests.benchmarks.new_tasks [CASE ...]

PGD's step rule, momentum and start are chosen on other examples than the reported ones, and so are Houdini's steps in
the last column. Both keep their best iterate by the metric. The slower victims are kept in `runs/`.
"""

import itertools
import sys
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import sklearn.datasets
from keras import layers
from PIL import Image

import tfadv
from tests.benchmarks.common import data_folder, row
from tfadv.tasks import Classification, Embedding, Regression, Segmentation

STEPS = 10
RULES = [
    {"relative_step": size, "momentum": momentum}
    for size, momentum in itertools.product(((4, 0.2), (2, 0.2), (1, 0.1), (0.5, 0.05)), (0, 0.5))
]
CAR = 8


class Case(NamedTuple):
    model: Any
    task: Any
    tuning: tuple
    test: tuple
    epsilon: float
    value_range: tuple


def table(x, y, loss, task, epsilon):
    """Trains a net on half of a standardised table. A sixth is for tuning, and a third is reported."""
    order = np.random.default_rng(0).permutation(len(x))
    train, tuning, test = np.split(order, [len(x) // 2, 2 * len(x) // 3])
    x, y = ((x - x[train].mean(0)) / x[train].std(0)).astype("f"), y.astype("f")
    hidden = [layers.Dense(32, "relu", kernel_regularizer=keras.regularizers.L2(1e-3)) for _ in range(2)]
    scaling = [layers.Rescaling(float(y[train].std()), float(y[train].mean()))] if loss == "mse" else []
    model = keras.Sequential([keras.Input(x.shape[1:]), *hidden, layers.Dense(1), *scaling])
    model.compile("adam", loss, steps_per_execution=8)
    model.fit(x[train], y[train], epochs=25, verbose=0)
    return Case(model, task, (x[tuning], y[tuning]), (x[test], y[test]), epsilon, (-np.inf, np.inf))


def regression():
    return table(*sklearn.datasets.load_diabetes(return_X_y=True), "mse", Regression(), 0.25)


def recall():
    x, is_benign = sklearn.datasets.load_breast_cancer(return_X_y=True)
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    return table(x, 1 - is_benign, loss, Classification("recall", from_logits=True), 0.4)


def kept(name, train):
    if not (path := Path("runs", f"{name}.keras")).exists():
        path.parent.mkdir(exist_ok=True)
        train().save(path)
    return keras.saving.load_model(path, compile=False)


def embedding(impostors):
    """Each digit is a person, enrolled as the mean vector of its training images."""
    data = np.load(data_folder() / "mnist.npz")
    x, x_test = (data[name].reshape(-1, 28, 28, 1).astype("f") / 255 for name in ("x_train", "x_test"))
    y, y_test = data["y_train"], data["y_test"]

    def train():
        parts = [layers.Conv2D(width, 5, 2, activation="relu") for width in (16, 32)]
        model = keras.Sequential([keras.Input((28, 28, 1)), *parts, layers.Flatten(), layers.Dense(16)])
        learner = keras.Sequential([model])
        learner.compile(keras.optimizers.Adam(3e-3), "cosine_similarity")
        learner.fit(x, np.eye(16, dtype="f")[y], batch_size=64, epochs=3, verbose=0)
        return model

    model = kept("digit_embedding", train)
    vectors = np.asarray(keras.utils.normalize(model.predict(x[:2000], 500, verbose=0)))
    enrolled = np.stack([vectors[y[:2000] == digit].mean(0) for digit in range(10)])
    claims = (y_test + impostors * np.random.default_rng(0).integers(1, 10, len(y_test))) % 10
    tuning, test = ((x_test[rows], enrolled[claims[rows]]) for rows in (np.s_[:500], np.s_[1000:2000]))
    return Case(model, Embedding(0.6, impostors), tuning, test, 0.15 if impostors else 0.1, (0, 1))


def dice():
    """Cars in CamVid at 120x90. Every 24th training frame is held out for tuning."""

    def load(part):
        files = sorted((data_folder() / "camvid" / part / "images").iterdir())
        x = [Image.open(file).resize((120, 90), Image.Resampling.BILINEAR) for file in files]
        masks = [Image.open(file.parents[1] / "masks" / f"{file.stem}.png") for file in files]
        masks = np.stack([mask.resize((120, 90), Image.Resampling.NEAREST) for mask in masks])
        return np.stack(x).astype("f"), (masks == CAR).astype("int32")

    x, y = load("train")
    held = np.arange(len(x)) % 24 == 0

    def train():
        model = keras.Sequential([keras.Input((90, 120, 3)), layers.Rescaling(1 / 128, -1)])
        for width, size, stride in ((12, 3, 2), (24, 5, 3), (24, 5, 1), (24, 5, 1)):
            model.add(layers.Conv2D(width, size, stride, "same", use_bias=False))
            model.add(layers.BatchNormalization(momentum=0.9))
            model.add(layers.ReLU())
        model.add(layers.Conv2D(1, 1))
        model.add(layers.Resizing(90, 120))
        rate = keras.optimizers.schedules.CosineDecay(1e-2, 20 * 44)
        model.compile(keras.optimizers.Adam(rate), keras.losses.BinaryCrossentropy(from_logits=True))
        model.fit(x[~held], y[~held, ..., None], batch_size=8, epochs=20, verbose=0)
        return model

    task = Segmentation(metric="dice", from_logits=True)
    return Case(kept("car_segmenter", train), task, (x[held], y[held]), load("test"), 2, (0, 255))


CASES = {
    "regression": regression,
    "recall": recall,
    "genuine": lambda: embedding(False),
    "impostors": lambda: embedding(True),
    "dice": dice,
}


def compare(name, case):
    scorer, sign = tfadv.Scorer(case.model, case.task, batch_size=128), 1 if case.task.higher_is_better else -1

    def metric(x, y):
        return next(iter(scorer(x, y).values()))

    def attacked(kind, data, **settings):
        attack = kind(case.model, case.task, epsilon=case.epsilon, value_range=case.value_range, **settings)
        return metric(attack(*data), data[1])

    def tuned(kind, choices, **settings):
        best = min(choices, key=lambda choice: sign * attacked(kind, case.tuning, **choice, **settings))
        return f"{attacked(kind, case.test, **best, **settings):.4g} {[*best.values()]}"

    starts = [{**rule, "random_start": start} for rule in RULES for start in (False, True)]
    pgd = tuned(tfadv.PGD, starts, steps=2 * STEPS, keep_best=True)
    default = attacked(tfadv.Houdini, case.test, steps=STEPS)
    houdini = tuned(tfadv.Houdini, RULES, steps=STEPS)
    row(name, len(case.test[0]), case.epsilon, f"{metric(*case.test):.4g}", pgd, f"{default:.4g}", houdini)


if __name__ == "__main__":
    row("case", "examples", "epsilon", "clean", f"tuned PGD, {2 * STEPS}", f"Houdini, {STEPS}", "tuned Houdini")
    for name in sys.argv[1:] or CASES:
        keras.utils.set_random_seed(0)
        compare(name, CASES[name]())
