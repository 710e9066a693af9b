import numpy as np
import pytest
import sklearn.metrics
import tensorflow as tf

import tfadv
from tfadv.tasks import Segmentation

RANGE = {"value_range": (-9, 9)}


def same(x):
    return x


@pytest.mark.parametrize("ignored", [255, -1, 0])
def test_metrics_equal_scikit_learns_with_coarse_logits(ignored, rng):
    logits, masks = rng.normal(size=(5, 4, 6, 5)).astype("f"), rng.choice([ignored, 1, 2, 3], (5, 12, 18))
    kept = masks != ignored
    truth, predicted = masks[kept], tf.image.resize(logits, (12, 18)).numpy().argmax(-1)[kept]
    classes = [label for label in range(5) if label != ignored]
    expected = {
        "miou": sklearn.metrics.jaccard_score(truth, predicted, labels=classes, average="macro"),
        "pixel_accuracy": sklearn.metrics.accuracy_score(truth, predicted),
    }
    scorer = tfadv.Scorer(same, Segmentation(ignore_class=ignored), batch_size=2)
    for form in (masks, masks[..., None], masks[..., None] == np.where(np.arange(5) == ignored, -9, np.arange(5))):
        assert scorer(logits, form) == pytest.approx(expected)


@pytest.mark.parametrize("kind", [tfadv.Houdini, tfadv.PGD])
def test_every_pixel_within_reach_is_flipped_and_ignored_ones_are_left(kind, rng):
    x = rng.normal(size=(3, 8, 8, 1)).astype("f")
    masks = np.where(rng.random((3, 8, 8)) < 0.2, 7, x[..., 0] > 0)
    masks[0] = 7
    attack = kind(tf.sigmoid, Segmentation(ignore_class=7), epsilon=0.6, random_start=False, **RANGE)
    flipped = np.sign(attack(x, masks)) != np.sign(x)
    np.testing.assert_array_equal(flipped[..., 0], (np.abs(x[..., 0]) < 0.6) & (masks != 7))
    np.testing.assert_array_equal(attack(x[:1], masks[:1]), x[:1])


@pytest.mark.parametrize("kind", [tfadv.Houdini, tfadv.PGD])
def test_a_drawn_shape_is_reached(kind, rng):
    x, shape = rng.uniform(-1, 1, (2, 9, 9, 3)).astype("f"), np.tile(2 * np.eye(9, dtype=int), (2, 1, 1))
    attacked = kind(tf.nn.softmax, Segmentation(), epsilon=1.5, **RANGE)(x, target=shape)
    np.testing.assert_array_equal(np.argmax(attacked, -1), shape)


def test_a_level_is_reached_with_less_change_than_nll_needs(rng):
    x = rng.normal(size=(3, 10, 10, 4)).astype("f")
    masks, sizes = x.argmax(-1), []
    for kind in (tfadv.Houdini, tfadv.PGD):
        attacked = kind(same, Segmentation(), epsilon=20, norm=2, steps=60, **RANGE)(x, masks, level=0.5)
        assert (tfadv.Scorer(same, Segmentation()).each(attacked, masks)["miou"] <= 0.5).all()
        sizes.append(tfadv.perceptibility.rms(x, attacked, **RANGE))
    assert (sizes[0] < sizes[1]).all()


def test_an_unknown_label_suggests_ignore_class():
    with pytest.raises(ValueError, match=r"255.*ignore_class="):
        tfadv.Houdini(same, Segmentation(), epsilon=1, **RANGE)(np.zeros((1, 2, 2, 3)), np.full((1, 2, 2), 255))
