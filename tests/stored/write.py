"""Writes one small file of each kind that users store, with the answers that it gives: python write.py FOLDER

Run it with the commit that introduces a format version. `v1` was written by 565ca68, and is never written again.
`v2` has the two attacked folders in their second format, made from the files of `v1` by the last two lines here. Its
`attacked-by-default` is from `tfadv attack photos --steps 2` at b6a9166, with the tests' `vgg_file` as `--weights`.
"""

import os
import sys

import keras
import numpy as np
import safetensors.numpy
from keras import layers
from PIL import Image

import tfadv
from tfadv.cli import main

os.makedirs(sys.argv[1])
os.chdir(sys.argv[1])
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x = rng.integers(0, 256, (6, 8, 8, 3)).astype("float32")
BUDGET = {"epsilon": 8, "value_range": (0, 255)}


def network(*head):
    return keras.Sequential([keras.Input((8, 8, 3)), layers.Rescaling(1 / 64, -2), layers.Conv2D(4, 1), *head])


def classifier():
    return network(layers.ReLU(), layers.Flatten(), layers.Dense(5))


first_convolution = {"features.0.weight": rng.normal(size=(64, 3, 3, 3)), "features.0.bias": rng.normal(size=64)}
safetensors.numpy.save_file({key: part.astype("f") for key, part in first_convolution.items()}, "conv1_1.weights")
model, short = classifier(), {"steps": 3, **BUDGET}
y = np.argmax(model(x), 1)
speech = tfadv.tasks.Speech(["-", "A", "B", " "])
attacks = {
    "nrdm": tfadv.NRDM(features="conv1_1", weights="conv1_1.weights", sizes=(8, 16), **short),
    "nrdm-paper": tfadv.NRDM(preset="paper", features=network(layers.ReLU()), norm=2, **short),
    "houdini": tfadv.Houdini(tfadv.Ensemble([model, classifier()], [1, 2]), **short),
    "houdini-segmentation": tfadv.Houdini(network(), tfadv.tasks.Segmentation(ignore_class=9), **short),
    "houdini-pose": tfadv.Houdini(network(), tfadv.tasks.Pose(head=(0, 1)), **short),
    "houdini-speech": tfadv.Houdini(network(layers.Reshape((64, 4))), speech, **short),
    "pgd": tfadv.PGD(model, restarts=2, step_size=3, **short),
    "probit": tfadv.Probit(model, samples=2, **short),
    "eot": tfadv.EOT(model, transform=layers.Rescaling(0.5), samples=2, **short),
    "apgd": tfadv.APGD(model, loss="targeted-dlr", **short),
    "square": tfadv.Square(model, **short),
    "rfgsm": tfadv.RFGSM(model, **BUDGET),
    "dim": tfadv.DIM(model, **short),
    "tap": tfadv.TAP(model, **short),
    "fff": tfadv.FFF(model, **short).fit(),
    "noise": tfadv.Noise(seed=3, **BUDGET),
}
answers = {"x": x, "y": y}
os.mkdir("attacks")
for name, attack in attacks.items():
    keras.Sequential([keras.Input((8, 8, 3)), attack]).save(f"attacks/{name}.keras")
    answers[name] = attack(x)

generator = tfadv.Generator(attack=attacks["nrdm-paper"], size=8, width=4, **BUDGET)
trained = classifier()
hardened = tfadv.AdversarialTraining(trained, tfadv.IFGSM(trained, **short), warmup=10)
hardened.compile("adam")
for name, learner in (("generator", generator), ("hardened", hardened)):
    learner.fit(x, y, epochs=3, shuffle=False, verbose=0)
    learner.save(f"{name}.keras")
    answers[name] = learner(x)
    learner.fit(x, y, shuffle=False, verbose=0)
    answers[f"{name} after one more step"] = learner(x)
np.savez_compressed("answers.npz", **answers)

model.save("model.keras")
tfadv.evaluate(model, (x.astype("uint8"), y), out="report", save_examples=True, **BUDGET)
os.remove("report/index.html")
os.mkdir("photos")
for index in range(2):
    Image.fromarray(x[index].astype("uint8")).save(f"photos/{index}.png")
main(["attack", "photos", "--attack", "attacks/nrdm-paper.keras", "--out", "attacked-by-nrdm"])
main(["attack", "photos", "--model", "model.keras", "--steps", "2", "--out", "attacked-by-houdini"])
