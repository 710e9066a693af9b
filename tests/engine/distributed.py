"""Runs in a process of its own, since devices and clusters are fixed when TensorFlow starts. Prints what it found."""

import json
import os
import sys

import numpy as np
import tensorflow as tf

if "TF_CONFIG" in os.environ:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
else:
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

import keras
from PIL import Image

import tfadv
import tfadv.cli.attack
from tfadv.evaluation import evaluate as runner
from tfadv.evaluation import windows

windows._MOST = 16
BUDGET = {"epsilon": 3, "value_range": (0, 255)}
rng = np.random.default_rng(0)
x, weights = rng.integers(0, 256, (41, 8, 8, 3), np.uint8), rng.normal(size=(192, 4)) / 100
y = ((x.reshape(41, -1) - 128.0) @ weights).argmax(1)
places, attack_window = [], runner.schedule.attack_window
runner.schedule.attack_window = lambda findings, others: (
    places.append([findings.window.start, tf.zeros(1).device[-5:]]) or attack_window(findings, others)
)


def model():
    made = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Flatten(), keras.layers.Dense(4)], name="model")
    made.set_weights([weights, -128 * weights.sum(0)])
    return made


def evaluation(out):
    results = tfadv.evaluate(model(), (x, y), attacks="pgd", out=out, save_examples=True, **BUDGET).results
    for part in (results, *results["attacks"]):
        del part["seconds"]
    return results


def generator(out):
    nrdm = tfadv.NRDM(weights=sys.argv[2], features="conv1_2", **BUDGET)
    made = tfadv.Generator(attack=nrdm, size=8, width=4, **BUDGET)
    made.compile(keras.optimizers.SGD(10.0))
    history = made.fit(x[:17], batch_size=8, shuffle=False, verbose=0).history  # The last batch leaves a replica empty.
    return [*np.concatenate([array.ravel() for array in made.get_weights()]).tolist(), np.log(history["score"][0])]


def hardening(out):
    """Batches of 8 go to the replicas as 4 and 4, a batch of 5 unevenly, and a batch of 1 to the first alone."""
    found = []
    mean, summed = (keras.losses.SparseCategoricalCrossentropy(True, reduction=how) for how in ("mean", "sum"))
    shared = {"synchronized": True}
    for norm, loss, size in (({}, mean, 1), (shared, None, 9), (shared, mean, 13), (shared, summed, 9)):
        keras.utils.set_random_seed(0)
        parts = [keras.layers.Conv2D(2, 3), keras.layers.BatchNormalization(momentum=0.5, **norm)]
        head = keras.layers.Dense(4, kernel_regularizer=None if loss is summed else "l2")
        net = keras.Sequential([keras.Input((8, 8, 3)), *parts, keras.layers.Flatten(), head])
        made = tfadv.AdversarialTraining(net, tfadv.FGSM(net, epsilon=0.01, value_range=(0, 1)))
        made.compile(keras.optimizers.SGD(0.01), loss, metrics=["accuracy"], weighted_metrics=["accuracy"])
        data = tf.data.Dataset.from_tensor_slices((x[:size] / 255, y[:size], np.linspace(1, 2, size))).batch(8)
        history = made.fit(data, epochs=2, shuffle=False, verbose=0).history
        logs = made.evaluate(x[:17] / 255, y[:17], batch_size=8, verbose=0, return_dict=True)
        found += [np.ravel(part) for part in (*net.get_weights(), *history.values(), *logs.values())]
    return np.concatenate(found).tolist()


def bulk(out):
    photos = f"{sys.argv[1]}/photos"
    os.makedirs(photos, exist_ok=True)
    for index in range(5):
        Image.fromarray(x[index, index:]).save(f"{photos}/{index}.png")
    model().save(f"{out}.keras")
    tfadv.cli.attack.all_devices = lambda: strategy if out.endswith("many") else tf.distribute.get_strategy()
    assert tfadv.cli.main(["attack", photos, "--model", f"{out}.keras", "--attack", "pgd", "--out", out]) == 0
    return [np.asarray(Image.open(f"{out}/{index}.png")).tolist() for index in range(5)]


found = {}
for job in (generator, hardening, bulk) if len(sys.argv) > 2 else (evaluation,):
    one = job(f"{sys.argv[1]}/{job.__name__}-{os.getpid()}-one")
    with strategy.scope():
        found[job.__name__] = one, job(f"{sys.argv[1]}/{job.__name__}-many")
print(json.dumps({**found, "places": places[3:]}))
