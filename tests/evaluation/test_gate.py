"""A gate passes only on a figure that can be believed."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfadv

pytestmark = pytest.mark.usefixtures("unoptimised")

BUDGET = {"epsilon": 4 / 255, "value_range": (0, 1), "curve": []}


@pytest.fixture(scope="module")
def report(linear):
    return tfadv.evaluate(linear.model, linear.data, **BUDGET)


def test_the_whole_interval_must_meet_the_level(report, caplog):
    low = report.results["worst_case"]["top1"]["low"]
    assert report.meets(low) and report.why_not(low) is None and not caplog.text
    assert not report.meets(low + 0.01) and "too few to tell" in caplog.text
    assert "misses 99.0%" in report.why_not(0.99)
    with pytest.raises(ValueError, match="fraction"):
        report.meets(40)


def test_a_few_examples_pass_nothing(linear):
    rows = np.flatnonzero(linear.survivors(0.02))[:8]
    report = tfadv.evaluate(linear.model, (linear.x[rows], linear.y[rows]), **BUDGET)
    assert report.worst_case == 1 and not report.meets(0.1)


def test_named_attacks_pass_only_beside_the_default_set(linear, report):
    alone, beside = (
        tfadv.evaluate(linear.model, linear.data, attacks=a, **BUDGET) for a in ("fgsm", ["default", "fgsm"])
    )
    assert "weaker than the default set" in alone.why_not(0.1)
    assert beside.meets(0.1) and beside.worst_case == report.worst_case and "FGSM" in beside.attacks


def test_a_model_that_scales_its_input_itself_is_inconclusive_and_the_range_is_named(linear):
    model = keras.Sequential([keras.Input((6, 6, 1)), layers.Rescaling(1 / 255), linear.model])
    commonest = np.argmax(model(linear.x[:1]))
    rows = np.r_[np.repeat(np.flatnonzero(linear.y == commonest), 5), np.arange(6, 30)]
    report = tfadv.evaluate(model, (linear.x[rows], linear.y[rows]), **BUDGET)
    assert report.worst_case == np.mean(linear.y[rows] == commonest) > 0.6 and report.status == "inconclusive"
    assert "value_range=(0, 255)" in report.why_not(0.1) and "value_range=(0, 255)" in report.verdict


def test_a_segmenter_that_ignores_its_input_is_inconclusive(rng):
    mask = np.arange(16).reshape(4, 4) // 8
    x, scores = rng.random((12, 4, 4, 1), "f"), 9 * np.eye(2, dtype="f")[mask]
    report = tfadv.evaluate(
        lambda x: scores + x * [0, 0.01], (x, np.tile(mask, (12, 1, 1))), tfadv.tasks.Segmentation(), **BUDGET
    )
    assert (report.worst_case, report.status) == (1, "inconclusive") and not report.meets(0.1)


def with_a_decoy(model, x):
    """The gradient is that of the mirrored image, and NumPy adds what is missing from the scores."""
    rest = tf.numpy_function(lambda x: (x - x[:, ::-1]).reshape(len(x), -1) @ model.get_weights()[0], [x], tf.float32)
    return model(x[:, ::-1]) + tf.ensure_shape(rest, [None, 5])


@pytest.mark.parametrize(
    ("disguise", "reason"),
    [
        (lambda model, x: model(tf.round(x * 255) / 255), None),
        (lambda model, x: model(x + tf.random.normal(tf.shape(x), stddev=0.001)), "turn off its dropout"),
        (lambda model, x: model(tf.custom_gradient(lambda x: (x, lambda upstream: upstream[:, ::-1]))(x)), None),
        (with_a_decoy, "no sound gradient"),
    ],
)
def test_a_failed_check_must_be_resolved(linear, disguise, reason):
    report = tfadv.evaluate(lambda x: disguise(linear.model, x), linear.data, **BUDGET)
    assert report.status == "masked" and (reason in report.why_not(0.1) if reason else report.meets(0.1))


def test_a_budget_in_the_wrong_units_passes_nothing(linear):
    with pytest.warns(UserWarning, match="tiny share"):
        report = tfadv.evaluate(
            lambda x: linear.model(x / 255), (255 * linear.x, linear.y), epsilon=0.03, value_range=(0, 255)
        )
    assert "such as 7.65" in report.why_not(0.1)


def test_missing_classes_and_copies_pass_nothing(linear):
    robust = np.flatnonzero(linear.survivors(4 / 255))
    two_classes = robust[np.isin(linear.y[robust], np.argsort(np.bincount(linear.y[robust]))[-2:])]
    one_of_each = robust[np.unique(linear.y[robust], return_index=True)[1]]
    for rows, reason in ((two_classes, "hold 2 of the model's 5 classes"), (np.tile(one_of_each, 20), "5 distinct")):
        report = tfadv.evaluate(linear.model, (linear.x[rows], linear.y[rows]), **BUDGET)
        assert report.worst_case == 1 and reason in report.why_not(0.5)


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x) // 8

    def __getitem__(self, index):
        return self.x[8 * index : 8 * index + 8], self.y[8 * index : 8 * index + 8]


def test_limit_takes_a_fair_sample_wherever_the_length_is_known(linear, tmp_path):
    order = np.argsort(linear.y, kind="stable")
    x, y = linear.x[order], linear.y[order]
    np.savez(tmp_path / "data.npz", x=x, y=y)
    dataset, batches = tf.data.Dataset.from_tensor_slices((x, y)), [Batches(x, y)[index] for index in range(12)]
    options = {"attacks": "noise", "limit": 30, **BUDGET}
    for data in ((x, y), tmp_path / "data.npz", dataset, dataset.batch(7), Batches(x, y), list(map(list, batches))):
        results = tfadv.evaluate(linear.model, data, **options).results
        assert (len(results["classes"]), results["examples"], results["fair_sample"]) == (5, 30, True)
    digests = [
        tfadv.evaluate(linear.model, (x, y), seed=s, **options).results["settings"]["data_sha256"] for s in (0, 0, 1)
    ]
    assert digests[0] == digests[1] != digests[2]


def test_the_start_of_a_stream_passes_nothing(linear):
    report = tfadv.evaluate(linear.model, iter([linear.data] * 2), limit=96, **BUDGET)
    assert "first of a stream" in report.why_not(0.1) and "first of a stream" in report.verdict
    assert tfadv.evaluate(linear.model, iter([linear.data]), limit=96, **BUDGET).meets(0.1)


def test_endless_data_is_refused(linear):
    for data in (tf.data.Dataset.from_tensors(linear.data).repeat(), itertools.repeat(linear.data)):
        with pytest.raises(ValueError, match="has no end"):
            tfadv.evaluate(linear.model, data, attacks="noise", **BUDGET)
