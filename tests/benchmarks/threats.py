"""The threats beyond L-inf and L2, beside Foolbox, ART and exhaustive baselines, on published MNIST and CIFAR-10 nets.

python -m tests.benchmarks.threats sparse | patch | sticker | spatial [MODEL ...]

The searches were tuned on `madry_tiny`, and the one for a place also on the first 64 examples of the other two.
"""

import functools
import itertools
import sys
import time

import foolbox
import numpy as np
import skimage
import tensorflow as tf

import tfadv
from tests import known
from tests.benchmarks import common, peers

# Foolbox's eagerpy calls this function, which NumPy 2 has dropped.
vars(np)["find_common_type"] = lambda types, _: np.result_type(*types)

UNIT = {"value_range": (0, 1)}


def timed(function):
    started = time.perf_counter()
    return function(), time.perf_counter() - started


def right_ones(name, count, first=0):
    model, x, y = known.load(common.data_folder(), name)
    x, y = x[first : first + count], y[first : first + count].astype("int32")
    is_right = model.predict(x, verbose=0).argmax(1) == y
    return model, x[is_right], y[is_right]


class L0FMN(foolbox.attacks.L0FMNAttack):
    """Foolbox's own class fails once its budget has grown to all the values of an example."""

    def project(self, x, x0, epsilon):
        return super().project(x, x0, epsilon.minimum(np.prod(x.shape[1:]) - 1.0))


def sparse(name, count=200):
    """The median size of the smallest breaking change. An unbroken example counts as infinite."""
    model, x, y = right_ones(name, count)
    wrapped = foolbox.TensorFlowModel(peers.compiled(model, x.shape[1:]), bounds=(0, 1))
    for norm, fmn in ((1, foolbox.attacks.L1FMNAttack), (0, L0FMN)):

        def show(title, found, seconds, norm=norm):
            change = np.abs(found - x)
            sizes = (change if norm else change.max(3, keepdims=True) > 0).sum((1, 2, 3))
            sizes = np.where(np.argmax(model(found), 1) != y, sizes, np.inf)
            print(
                f"{name} L{norm}, {len(x)} examples, {title}: median {np.median(sizes):.3g}, {seconds:.1f} s",
                flush=True,
            )

        for steps in (100, 300):
            attack = fmn(steps=steps)
            show(f"FMN, {steps} steps", *timed(lambda a=attack: a.run(wrapped, tf.constant(x), tf.constant(y)).numpy()))
        for steps in (40, 100):
            layer = tfadv.Houdini(model, epsilon=60, norm=norm, steps=steps, **UNIT)
            show(f"Houdini, {steps} steps", *timed(lambda a=layer: a(x, y, level=0).numpy()))


def sweep(model, x, y, side, stride):
    """Whether each example survives PGD in a patch at each of a grid of fixed places."""
    attack, survives = tfadv.PGD(model, epsilon=1, steps=40, keep_best=True, **UNIT), np.ones(len(x), bool)
    for top, left in itertools.product(range(0, x.shape[1] - side + 1, stride), repeat=2):
        region = np.zeros(x.shape[1:3])
        region[top : top + side, left : left + side] = 1
        if survives.any():
            survives[survives] = np.argmax(model(attack(x[survives], y[survives], region=region)), 1) == y[survives]
    return survives.mean()


def patch(name, count=64, side=4):
    model, x, y = right_ones(name, count, first=100)
    report = tfadv.evaluate(model, (x, y), threat=tfadv.threats.Patch(side), **UNIT)
    print(name, len(x), report.attacks, report.results["model_calls"] // len(x), f"{report.results['seconds']:.1f} s")
    print("  PGD at every second place leaves {:.1%}, {:.1f} s".format(*timed(lambda: sweep(model, x, y, side, 2))))


def sticker(name, count=800):
    """A sticker for class 3, with a third of the image's side. ART's is round, and gets the same area."""
    from art.attacks.evasion import AdversarialPatchTensorFlowV2

    model, x, y = known.load(common.data_folder(), name)
    x, y, side = x[:count], y[:count], x.shape[1] // 3
    (seen, unseen), (labels, truth) = (np.split(part, [len(x) * 3 // 4]) for part in (x, y))
    unseen = np.resize(unseen[truth != 3], (400, *x.shape[1:]))
    scale = side / x.shape[1] * 2 / np.pi**0.5

    def show(title, pasted, seconds):
        hits, area = np.argmax(model(pasted), 1) == 3, np.any(np.abs(pasted - unseen) > 0.02, 3).sum((1, 2)).mean()
        print(f"{name}, {title}: {hits.mean():.1%} of {len(hits)} become class 3, {area:.0f} px, {seconds:.1f} s")

    # ART 1.20 fills by reflection, which tiles its patch over the whole image. This gives it a single one.
    warp = tf.raw_ops.ImageProjectiveTransformV3
    tf.raw_ops.ImageProjectiveTransformV3 = lambda **given: warp(**{**given, "fill_mode": "CONSTANT"})
    settings = {"rotation_max": 20.0, "scale_min": 0.8 * scale, "scale_max": 1.2 * scale, "verbose": False}
    for rate, epochs in ((0.03, 4), (0.03, 16), (0.1, 16)):
        classifier = peers.art_classifier(model, x.shape[1:], 1)
        attack = AdversarialPatchTensorFlowV2(classifier, learning_rate=rate, max_iter=epochs, **settings)
        _, seconds = timed(lambda a=attack: a.generate(seen, np.eye(10, dtype="f")[[3] * len(seen)]))
        show(
            f"ART, rate {rate}, {epochs} epochs",
            attack.apply_patch(unseen, scale=None),
            seconds,
        )
    train = functools.partial(tfadv.train_sticker, model, (seen, labels), size=side, target=3, light=0, **UNIT)
    (trained, _), seconds = timed(train)
    show("train_sticker", trained(unseen, seed=np.arange(400)).numpy(), seconds)


def spatial(name, count=300):
    model, x, y = right_ones(name, count)
    predict, centre = peers.compiled(model, x.shape[1:]), np.full(2, (x.shape[1] - 1) / 2)
    similar = skimage.transform.SimilarityTransform
    for rotation, shift in ((10, 1), (20, 2)):
        grid = [*itertools.product(np.linspace(-rotation, rotation, 31), *[np.linspace(-shift, shift, 5)] * 2)]
        survives = np.ones(len(x), bool)
        for degrees, *offset in grid:
            move = similar(translation=-centre) + similar(rotation=np.radians(degrees), translation=centre + offset)
            sheets = np.moveaxis(x[survives], 0, 2).reshape(*x.shape[1:3], -1)
            moved = skimage.transform.warp(sheets, move.inverse, order=1, clip=False)
            moved = np.moveaxis(moved.reshape(*x.shape[1:3], -1, x.shape[3]), 2, 0)
            survives[survives] = np.argmax(predict(moved), 1) == y[survives]
        report = tfadv.evaluate(model, (x, y), threat=tfadv.threats.Spatial(rotation, shift), **UNIT)
        calls = report.results["model_calls"] // len(x)
        print(
            f"{name} {rotation}°, {shift} px, {len(x)} examples: a grid of {len(grid)} leaves {survives.mean():.1%}; "
            f"tfadv {report.worst_case:.1%} with {calls}, {report.results['seconds']:.1f} s"
        )


if __name__ == "__main__":
    for model_name in sys.argv[2:] or ("wong_kolter", "cifar_cnn_a_adv"):
        {"sparse": sparse, "patch": patch, "sticker": sticker, "spatial": spatial}[sys.argv[1]](model_name)
