"""Tables, int8 files and endpoints beside ART. Every time includes the first call.

python -m tests.benchmarks.shipped table | memory ROWS | int8 | endpoint
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from art.attacks import evasion
from art.estimators.classification import BlackBoxClassifierNeuralNetwork
from sklearn.datasets import load_breast_cancer

import tfadv
from tests import known
from tests.benchmarks import common, peers
from tests.victims.quantise import export, to_int8
from tests.victims.stand_in_server import StandIn


def timed(title, run):
    started = time.perf_counter()
    left = run()
    print(f"  {title}: {left:.1%} left, {time.perf_counter() - started:.1f} s", flush=True)


def tumours(count):
    """A net on scikit-learn's breast cancer table, and held-out rows. Beyond those 269, they repeat with noise."""
    x, y = load_breast_cancer(return_X_y=True)
    random = np.random.default_rng(0)
    order = random.permutation(len(x))
    x, y = x[order].astype("f"), y[order]
    keras.utils.set_random_seed(0)
    layers = keras.layers
    scaling = layers.Normalization(mean=x.mean(0), variance=x.var(0))
    model = keras.Sequential([keras.Input((30,)), scaling, *(layers.Dense(64, "relu") for _ in "12"), layers.Dense(2)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x[:300], y[:300], epochs=20, verbose=0)
    rows = 300 + np.arange(count) % 269
    noise = random.normal(0, 0.05, (count, 30)) * x.std(0) * (np.arange(count) >= 269)[:, None]
    return model, (x[rows] + noise).astype("f"), y[rows], 0.2 * x.std(0)


def on_table(model, x, y, reach):
    return tfadv.evaluate(model, (x, y), threat=tfadv.threats.Columns(dict(enumerate(reach.tolist()))))


def table():
    for count in (269, 100_000):
        model, x, y, reach = tumours(count)
        print(f"{count:,} rows")
        classifier = peers.art_classifier(model, (30,), 1)
        classifier.set_params(clip_values=None)

        def art(steps, classifier=classifier, x=x, y=y, reach=reach):
            settings = {"eps": reach, "eps_step": reach / 4, "max_iter": steps, "batch_size": 4096, "verbose": False}
            found = evasion.ProjectedGradientDescent(classifier, **settings).generate(x, np.eye(2, dtype="f")[y])
            return np.mean(classifier.predict(found, batch_size=4096).argmax(1) == y)

        for steps in (10, 20):
            timed(f"ART's PGD, {steps} steps", lambda steps=steps: art(steps))
        threat = tfadv.threats.Columns(dict(enumerate(reach.tolist())))
        layer = tfadv.Houdini(model, threat=threat, steps=10)
        timed("Houdini, 10 steps", lambda m=model, a=layer, x=x, y=y: np.mean(np.argmax(m(a(x, y)), 1) == y))
        timed("evaluate", lambda case=(model, x, y, reach): on_table(*case).worst_case)


def memory(count):
    on_table(*tumours(int(count)))
    print(f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


def square(predict, x, y, epsilon, queries):
    classifier = BlackBoxClassifierNeuralNetwork(predict, x.shape[1:], 10, channels_first=False, clip_values=(0, 1))
    attack = evasion.SquareAttack(classifier, max_iter=queries, eps=epsilon, batch_size=256, verbose=False)
    return np.mean(predict(attack.generate(x, np.eye(10, dtype="f")[y])).argmax(1) == y)


def int8():
    for name, epsilon, count in (("cifar_cnn_a_adv", 4 / 255, 200), ("wong_kolter", 0.2, 1000)):
        model, x, y = known.load(common.data_folder(), name)
        x, y, budget = x[:count], y[:count], {"epsilon": epsilon, "value_range": (0, 1)}
        with tempfile.TemporaryDirectory() as folder:
            compare(model, tfadv.load_model(to_int8(model, x, Path(folder, "int8.tflite"))), x, y, budget, name)


def compare(model, shipped, x, y, budget, name):
    print(f"{name}, {len(x)} examples")
    timed("float", lambda: tfadv.evaluate(model, (x, y), **budget).worst_case)
    timed("int8 with surrogate", lambda: tfadv.evaluate(shipped, (x, y), surrogate=model, **budget).worst_case)
    classifier = peers.art_classifier(model, x.shape[1:], 1)

    def transfer():
        settings = {"eps": budget["epsilon"], "eps_step": 2 * budget["epsilon"], "batch_size": 256, "verbose": False}
        survives = shipped(x).argmax(1) == y
        for loss in ("cross_entropy", "difference_logits_ratio"):
            attack = evasion.AutoProjectedGradientDescent(classifier, nb_random_init=1, loss_type=loss, **settings)
            found = attack.generate(x[survives], np.eye(10, dtype="f")[y[survives]])
            survives[survives] = shipped(found).argmax(1) == y[survives]
        return survives.mean()

    timed("ART's two APGDs on the float model, scored on int8", transfer)
    on_scores(shipped, x[:100], y[:100], budget)


def on_scores(predict, x, y, budget, queries=500):
    timed(f"ART's Square, {len(x)} examples", lambda: square(predict, x, y, budget["epsilon"], queries))
    timed("search on scores", lambda: tfadv.evaluate(predict, (x, y), max_queries=queries, **budget).worst_case)


def endpoint():
    model, x, y = known.load(common.data_folder(), "wong_kolter")
    with (
        tempfile.TemporaryDirectory() as folder,
        StandIn(export(model, [tf.TensorSpec(model.input_shape, name="x")], folder)) as server,
    ):
        for count in (16, 100):
            on_scores(tfadv.Endpoint(server.url), x[:count], y[:count], {"epsilon": 0.2, "value_range": (0, 1)}, 200)


if __name__ == "__main__":
    {"table": table, "memory": memory, "int8": int8, "endpoint": endpoint}[sys.argv[1]](*sys.argv[2:])
