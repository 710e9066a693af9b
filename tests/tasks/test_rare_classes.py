"""Recall, balanced accuracy and Dice."""

import keras
import numpy as np
import pytest
import sklearn.metrics
import tensorflow as tf

import tfadv
from tfadv.tasks import Classification, Segmentation

pytestmark = pytest.mark.usefixtures("unoptimised")
BUDGET = {"epsilon": 0.02, "value_range": (0, 1)}


def rows(task, outputs, labels):
    outputs = task.run(lambda x: x, tf.constant(outputs, tf.float32))
    return task.statistics(outputs, task.read_labels(tf.constant(labels), outputs)).numpy()


def test_recall_and_balanced_accuracy_equal_scikit_learns(rng):
    logits, y, task = (
        rng.normal(size=(80, 3)),
        rng.choice(3, 80, p=(0.7, 0.2, 0.1)),
        Classification("recall", positive=2),
    )
    statistics, answers = rows(task, logits, y), logits.argmax(1)
    metrics = task.pool(statistics)
    assert next(iter(metrics)) == "recall" and task.per_class(statistics) == {2: metrics["recall"]}
    assert metrics["recall"] == pytest.approx(sklearn.metrics.recall_score(y == 2, answers == 2))
    assert metrics["balanced_accuracy"] == pytest.approx(sklearn.metrics.balanced_accuracy_score(y, answers))
    assert task.constant_answer(statistics) == pytest.approx(np.mean(answers[y != 2] == 2))
    with pytest.raises(ValueError, match="positive=2 is not one"):
        rows(task, logits[:, :2], y % 2)


def test_a_rare_class_keeps_the_intervals_wide():
    y, task = np.arange(2000) < 3, Classification("balanced_accuracy")
    intervals = task.intervals(rows(task, 10.0 * y - 5, y))
    assert intervals["top1"][0] > 0.99 and intervals["recall"][0] < 0.45 and intervals["balanced_accuracy"][0] < 0.73
    masks, task = np.broadcast_to(y[:200, None, None], (200, 2, 2)), Segmentation(metric="dice")
    intervals = task.intervals(rows(task, 10.0 * masks[..., None] - 5, masks))
    assert intervals["pixel_accuracy"][0] > 0.95 and intervals["dice"][0] < 0.45


@pytest.mark.parametrize(("channels", "background", "counted"), [(1, 0, [1]), (3, 0, [1, 2]), (3, None, [0, 1, 2])])
def test_dice_equals_scikit_learns_f1(channels, background, counted, rng):
    logits, masks = rng.normal(size=(4, 5, 5, channels)), rng.integers(0, max(channels, 2), (4, 5, 5))
    task, answers = (
        Segmentation(9, "dice", background=background),
        logits.argmax(-1) if channels > 1 else logits[..., 0] > 0,
    )
    masks[:, 0] = 9
    each = sklearn.metrics.f1_score(masks[masks != 9], answers[masks != 9], labels=counted, average=None)
    statistics = rows(task, logits, masks)
    assert task.pool(statistics)["dice"] == pytest.approx(each.mean())
    assert task.per_class(statistics) == pytest.approx(dict(zip(counted, each, strict=True)))
    constants = [
        sklearn.metrics.f1_score(masks[masks != 9], [c] * 80, labels=counted, average="macro") for c in counted
    ]
    assert task.constant_answer(statistics) == pytest.approx(max(constants))


def test_new_settings_are_saved_only_if_they_are_used():
    assert [*Classification().get_config()] == ["metric", "multi_label", "from_logits"]
    assert [*Segmentation().get_config()] == ["ignore_class", "metric", "from_logits"]
    for task in (Classification("recall", positive=0), Segmentation(metric="dice", background=None)):
        assert keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(task)) == task


def test_the_loss_weighs_the_classes_equally():
    y, loss = np.arange(10) < 1, tfadv.HoudiniLoss(Classification("recall", from_logits=True), sigma=1)
    assert [float(loss(y, np.full((10, 1), logit))) for logit in (-9.0, 9.0)] == pytest.approx([0.5, 0.5])


def test_recall_is_exact_though_a_window_has_no_positive(linear, monkeypatch):
    monkeypatch.setattr("tfadv.evaluation.windows._MOST", 48)
    order = np.argsort(linear.y != 1, kind="stable")
    report = tfadv.evaluate(linear.model, (linear.x[order], linear.y[order]), Classification("recall"), **BUDGET)
    assert report.worst_case == pytest.approx(linear.survivors(0.02)[linear.y == 1].mean())
    assert (
        0 < report.worst_case < report.clean
        and report.status == "measured"
        and [*report.results["clean"]] == ["recall"]
    )
    np.testing.assert_array_equal(np.isnan(report.examples["clean"]), linear.y[order] != 1)
    assert report.meets(0.05) and not report.meets(report.worst_case - 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["top1", "recall", "balanced_accuracy"])
def test_each_reported_metric_is_exact(linear, metric):
    left, y = linear.survivors(0.02), linear.y
    expected = {"top1": left.mean(), "recall": left[y == 1].mean()}
    expected["balanced_accuracy"] = np.mean([left[y == one].mean() for one in np.unique(y)])
    report = tfadv.evaluate(linear.model, linear.data, Classification(metric), metrics=[*expected], **BUDGET)
    assert {name: one["value"] for name, one in report.results["worst_case"].items()} == pytest.approx(expected)


@pytest.mark.slow
def test_recall_flatters_neither_a_model_that_says_yes_nor_one_that_hides_its_scores(rng):
    x = rng.random((500, 4), "f")
    y, task = x[:, 0] > 0.97, Classification("recall")
    report = tfadv.evaluate(lambda x: x[:, :1] + 5, (x, y), task, **BUDGET)
    assert report.status == "inconclusive" and not report.meets(0.1)
    x[y, 0] = 1
    report = tfadv.evaluate(lambda x: np.asarray(x)[:, :1] > 0.97, (x, y), task, **BUDGET)
    assert report.status == "inconclusive"
    with pytest.raises(ValueError, match="none is positive"):
        tfadv.evaluate(lambda x: x[:, :1] + 5, (x, 0 * y), task, **BUDGET)


@pytest.mark.slow
def test_an_attack_on_recall_leaves_other_classes_but_takes_any_target(linear):
    attack = tfadv.Houdini(linear.model, Classification("recall"), epsilon=0.3, value_range=(0, 1))
    np.testing.assert_array_equal((attack(linear.x, linear.y) != linear.x).numpy().any((1, 2, 3)), linear.y == 1)
    assert (np.argmax(linear.model(attack(linear.x, target=0)), 1) == 0).all()


@pytest.mark.parametrize("metric", ["dice", pytest.param("miou", marks=pytest.mark.slow)])
def test_dice_is_exact_and_empty_masks_are_attacked_too(metric, rng):
    x = rng.random((12, 8, 8, 1), "f")
    x[:4] *= 0.7
    masks, task = x[..., 0] > 0.7, Segmentation(metric=metric, from_logits=True)
    asked = {} if metric == "dice" else {"metrics": ["dice"]}
    report = tfadv.evaluate(lambda x: x - 0.7, (x, masks), task, epsilon=0.1, value_range=(0, 1), **asked)
    worst = sklearn.metrics.f1_score(masks.ravel(), np.where(masks, x[..., 0] > 0.8, x[..., 0] > 0.6).ravel())
    assert report.results["worst_case"]["dice"]["value"] == pytest.approx(worst) and report.status == "measured"
