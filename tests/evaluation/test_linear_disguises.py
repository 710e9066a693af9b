"""A linear model has an exact worst case. In whatever disguise it comes, `evaluate` must find that, within the budget.

`TFADV_DRAWS=FIRST:LAST pytest tests/evaluation/test_linear_disguises.py` runs other draws.
"""

import json
import os
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from PIL import Image

import tfadv

pytestmark = pytest.mark.usefixtures("unoptimised")

DRAWS = range(*map(int, os.environ.get("TFADV_DRAWS", "0:10").split(":")))
COUNT = 40
CHOICES = {
    "shape": [(7,), (5, 3), (4, 3, 1), (3, 4, 3), (2, 3, 2, 2)],
    "values": [
        ("float32", (0, 1)),
        ("float64", (0, 1)),
        ("float32", (-1, 1)),
        ("float32", (0, 255)),
        ("uint8", (0, 255)),
        ("int32", (-300, 900)),
        ("float32", (5000, 5100)),
        ("float32", (-np.inf, np.inf)),
    ],
    "outputs": [1, 2, 3, 4],
    "labels": ["int64", "int32", "float32", "column", "one-hot", "list"],
    "activation": ["none", "probabilities", "saturated", "log"],
    "kind": ["keras", "function", "tf.function", "subclass"],
    "inputs": ["one", "dict", "list"],
    "several_outputs": [False, True],
    "preprocess": [False, True],
    "batch_size": [None, None, 1, 7],
    "norm": ["inf", "inf", 2],
    "region": ["none", "none", "shared", "each"],
    "container": ["arrays", "tensors", "lists", "dataset", "batched dataset", "generator"],
    "change": ["none", "none", "none", "weights", "statistics"],
}


def draw(seed):
    rng = np.random.default_rng(seed)
    case = types.SimpleNamespace(**{name: options[rng.integers(len(options))] for name, options in CHOICES.items()})
    case.dtype, case.value_range = case.values
    if "int" in case.dtype:  # Whole numbers in an L2 ball have no closed form.
        case.norm = "inf"
    if case.container not in ("arrays", "tensors", "lists") and case.region == "each":
        case.region = "shared"
    if case.container == "lists":  # A list of lists would be ambiguous.
        case.inputs = case.inputs.replace("list", "dict")
    return case, rng


def build(case, weights, middle, width):
    """Returns the model and its keywords. Its logits are `(x - middle) / width @ weights`, plus the other input."""
    image, side = keras.Input(case.shape, name="image"), keras.Input((case.outputs,), name="side")
    normalise, dense = layers.Normalization(axis=None), layers.Dense(case.outputs, use_bias=False)
    scores = dense(layers.Flatten()(normalise(image)))
    scores = scores if case.inputs == "one" else scores + side
    if case.activation != "none":
        scores = layers.Rescaling(1e4 if case.activation == "saturated" else 1)(scores)
        names = ("sigmoid", "sigmoid") if case.outputs == 1 else ("softmax", "log_softmax")
        scores = layers.Activation(names[case.activation == "log"])(scores)
    outputs = {"extra": layers.Flatten()(image), "scores": scores} if case.several_outputs else scores
    net = keras.Model(
        {"one": image, "dict": {"image": image, "side": side}, "list": [side, image]}[case.inputs], outputs
    )

    def load(weights, shift):
        factor = -2 if case.preprocess else 1
        normalise.adapt(
            factor
            * (middle + shift + width * np.float32([-1, 1])).reshape(2, *[1] * len(case.shape))
            * np.ones(case.shape, "f")
        )
        dense.set_weights([np.sign(factor) * weights])

    class Subclass(keras.Model):
        def call(self, inputs):
            return net([inputs["side"], inputs["image"]] if case.inputs == "list" else inputs)

    def one_input(x):
        return net(x)

    def two_inputs(side, image):
        return net([side, image] if case.inputs == "list" else {"image": image, "side": side})

    function = one_input if case.inputs == "one" else two_inputs
    # A `tf.function` of the user's freezes the statistics itself, so it is made for each evaluation.
    make = {"keras": lambda: net, "function": lambda: function, "tf.function": lambda: tf.function(function)}
    subclass = Subclass()
    keywords = {
        "input": None if case.inputs == "one" else "image",
        "output": "scores" if case.several_outputs else None,
        "preprocess": (lambda x: -2 * x) if case.preprocess else None,
    }
    return make.get(case.kind, lambda: subclass), load, keywords


def least_margins(case, x, logits, y, slopes, free, epsilon, scale=1.0):
    """Each example's lead over its nearest rival, at the worst allowed point."""
    against = (slopes[:, y].T[:, :, None] - slopes) * free.reshape(len(x), -1, 1)
    if case.norm == 2:
        drop = scale * epsilon * np.linalg.norm(against, axis=1)
    else:
        flat = x.reshape(len(x), -1, 1).astype(float)
        down, up = (
            np.minimum(scale * epsilon, room) for room in (flat - case.value_range[0], case.value_range[1] - flat)
        )
        drop = np.where(against > 0, against * down, -against * up).sum(1)
    leads = logits[np.arange(len(x)), y, None] - logits - drop
    return np.where(np.eye(logits.shape[1])[y] > 0, np.inf, leads).min(1)


def contain(case, x, side, y):
    classes = max(case.outputs, 2)
    y = {"column": y[:, None], "one-hot": np.eye(classes)[y], "list": y}.get(case.labels, y)
    y = y.astype(case.labels) if case.labels in ("int32", "float32") else y
    as_list = case.inputs == "list" and case.kind != "subclass"

    def inputs(x, side):
        return x if case.inputs == "one" else (side, x) if as_list else {"image": x, "side": side}

    if case.container == "generator":
        return ((inputs(x[at : at + 9], side[at : at + 9]), y[at : at + 9]) for at in range(0, len(x), 9))
    if "dataset" in case.container:
        examples = tf.data.Dataset.from_tensor_slices((inputs(x, side), y))
        return examples.batch(6) if case.container == "batched dataset" else examples
    convert = {"arrays": np.asarray, "tensors": tf.constant, "lists": list}[case.container]
    return inputs(convert(x), convert(side)), y.tolist() if case.labels == "list" else convert(y)


@pytest.mark.parametrize("seed", DRAWS)
def test_the_figure_is_exact_and_the_budget_is_kept(seed, tmp_path):
    case, rng = draw(seed)
    low, high = np.nan_to_num(case.value_range, posinf=40, neginf=-10)
    middle, width, size = (low + high) / 2, high - low, int(np.prod(case.shape))
    epsilon = width * rng.uniform(0.02, 0.1) * (size**0.5 / 2 if case.norm == 2 else 1)
    epsilon = round(epsilon) if "int" in case.dtype else epsilon
    # The closed form for L2 needs the whole ball inside the range. For L-inf, many values lie on its ends.
    spread = 0.2 if case.norm == 2 else 0.6
    x = (middle + width * rng.uniform(-spread, spread, (COUNT, *case.shape))).clip(low, high).astype(case.dtype)
    side = rng.normal(0, 0.3, (COUNT, case.outputs)).astype("f") * (case.inputs != "one")
    weights = rng.normal(size=(size, case.outputs)).astype("f")
    region = {"none": None, "shared": rng.random(case.shape) < 0.7, "each": rng.random(x.shape) < 0.7}[case.region]
    if region is not None:
        region.flat[::size] = True
    free = np.broadcast_to(True if region is None else region, x.shape)

    logits, slopes = (x.reshape(COUNT, -1) - middle) / width @ weights + side, weights / width
    if case.outputs == 1:
        logits, slopes = np.c_[0 * logits, logits], np.c_[0 * slopes, slopes]
    y = logits.argmax(1)
    y[:3] = (y[:3] + 1) % logits.shape[1]
    # An example within a hundredth of the budget from the boundary could fall either way, so it is left out.
    inner, outer = (least_margins(case, x, logits, y, slopes, free, epsilon, scale) for scale in (0.99, 1.01))
    kept = ((inner < -1e-4) | (outer > 1e-4)) & (np.abs(least_margins(case, x, logits, y, slopes, free, 0)) > 1e-4)
    x, side, y, free, survives = x[kept], side[kept], y[kept], free[kept], outer[kept] > 0

    make, load, keywords = build(case, weights, middle, width)
    keywords |= {"epsilon": epsilon, "norm": case.norm, "value_range": case.value_range, "batch_size": case.batch_size}
    keywords |= {"region": region[kept] if case.region == "each" else region, "curve": []}
    if case.change != "none":
        load(*((-weights, 0) if case.change == "weights" else (weights, width / 3)))
        tfadv.evaluate(make(), contain(case, x, side, y), attacks="noise", **keywords)
    load(weights, 0)
    report = tfadv.evaluate(make(), contain(case, x, side, y), out=tmp_path, save_examples=True, **keywords)

    assert report.worst_case == pytest.approx(survives.mean()), case
    assert all(check["passed"] for check in report.results["checks"]), (case, report.verdict)
    for item in json.loads((tmp_path / "examples/index.json").read_text())["examples"]:
        path, row = tmp_path / "examples" / item["file"], item["example"]
        attacked = (np.load(path) if path.suffix == ".npy" else np.asarray(Image.open(path))).reshape(case.shape)
        change = attacked.astype(float) - x[row]
        assert np.linalg.norm(change.ravel(), np.inf if case.norm == "inf" else 2) <= epsilon * 1.001, case
        assert not change[~free[row]].any() and attacked.dtype == case.dtype, case
        assert case.value_range[0] <= attacked.min() and attacked.max() <= case.value_range[1], case
