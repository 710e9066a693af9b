import numpy as np
import pytest
import sklearn.metrics
import tensorflow as tf

import tfadv
from tfadv.tasks import Classification


def same(x):
    return x


def test_metrics_and_loss_equal_scikit_learns(rng):
    logits, labels = rng.normal(size=(50, 9)).astype("f"), rng.integers(0, 9, 50)
    expected = {f"top{k}": sklearn.metrics.top_k_accuracy_score(labels, logits, k=k, labels=range(9)) for k in (1, 5)}
    assert tfadv.Scorer(same)(logits, labels) == pytest.approx(expected)
    loss = Classification().loss(tf.constant(logits[:, None]), tf.constant(labels[:, None], tf.int32))
    assert np.mean(loss) == pytest.approx(
        sklearn.metrics.log_loss(labels, tf.nn.softmax(logits), labels=range(9)), 1e-5
    )


def test_multi_label_metrics_equal_scikit_learns(rng):
    logits, labels = rng.normal(size=(50, 3)), rng.integers(0, 2, (50, 3))
    assert tfadv.Scorer(tf.sigmoid, Classification(multi_label=True))(logits, labels) == pytest.approx(
        {
            "accuracy": 1 - sklearn.metrics.hamming_loss(labels, logits > 0),
            "exact_match": sklearn.metrics.accuracy_score(labels, logits > 0),
        }
    )


@pytest.mark.parametrize("kind", [tfadv.Houdini, tfadv.PGD])
def test_every_label_within_reach_is_flipped(kind, rng):
    logits = rng.normal(size=(6, 10)).astype("f")
    attacked = kind(same, Classification(multi_label=True), epsilon=0.7, value_range=(-9, 9))(logits, logits > 0)
    np.testing.assert_array_equal(np.sign(attacked) != np.sign(logits), np.abs(logits) < 0.7)


def test_the_truth_leaves_the_top_five_wherever_it_can(rng):
    logits = rng.normal(size=(40, 12)).astype("f")
    ranked, task = np.sort(logits)[:, ::-1], Classification("top5")
    attacked = tfadv.Houdini(same, task, epsilon=0.75, value_range=(-9, 9))(logits)
    kept = tfadv.Scorer(same, task).each(attacked, logits.argmax(1))["top5"]
    np.testing.assert_array_equal(kept, ranked[:, 0] - ranked[:, 5] > 1.5)


def test_ties_and_nan_never_flatter_a_model():
    saturated = np.eye(8, dtype="f")
    assert tfadv.Scorer(same)(saturated, np.roll(np.arange(8), 1))["top5"] == 0
    with pytest.raises(ValueError, match="NaN"):
        tfadv.Scorer(same)(saturated * np.nan, np.zeros(8))
