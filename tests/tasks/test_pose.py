import numpy as np
import pytest
import scipy.spatial
import tensorflow as tf

import tfadv
from tfadv.tasks import Pose

RANGE = {"value_range": (-9, 9)}


def heatmaps(x):
    """Stride 2 down and 4 across."""
    return tf.nn.avg_pool2d(x, (2, 4), (2, 4), "VALID")


@pytest.fixture
def x(rng):
    return rng.uniform(0, 1, (12, 8, 6, 4)).astype("f").repeat(2, 1).repeat(4, 2)


def peaks(x):
    rows, columns = np.unravel_index(heatmaps(x).numpy().reshape(len(x), -1, 4).argmax(1), (8, 6))
    return np.stack([4 * columns + 2, 2 * rows + 1], -1)


def with_head_size(places, size):
    return np.concatenate([places, np.ones((*places.shape[:2], 1)), np.full((*places.shape[:2], 1), size)], -1)


def test_pckh_equals_a_count_with_scipys_distances(x, rng):
    places, visible = peaks(x) + rng.normal(0, 4, (12, 4, 2)), rng.random((12, 4)) < 0.8
    right = []
    for truth, found, seen in zip(places, peaks(x), visible, strict=True):
        if seen[2] and seen[3]:
            limit = scipy.spatial.distance.euclidean(truth[2], truth[3]) / 2
            right += list(scipy.spatial.distance.cdist(truth, found).diagonal()[seen] < limit)
    labels = np.concatenate([np.where(visible[..., None], places, np.nan), 2 * visible[..., None]], -1)
    assert 0.1 < np.mean(right) < 0.9
    assert tfadv.Scorer(heatmaps, Pose(head=(2, 3)))(x, labels) == pytest.approx({"pckh": np.mean(right)})


def test_exactly_the_joints_within_reach_of_equation_11s_rival_break(x):
    labels, scores = with_head_size(peaks(x), 2), np.sort(heatmaps(x).numpy().reshape(12, -1, 4), 1)
    attacked = tfadv.Houdini(heatmaps, Pose(), epsilon=0.01, **RANGE)(x, labels)
    np.testing.assert_array_equal((peaks(attacked) != peaks(x)).any(-1), scores[:, -1] - scores[:, -2] < 0.02)


@pytest.mark.parametrize("kind", [tfadv.Houdini, tfadv.PGD])
def test_both_directions_and_invisible_joints(kind, x):
    attack, scorer = (
        kind(heatmaps, Pose(), epsilon=1, steps=40, random_start=False, **RANGE),
        tfadv.Scorer(heatmaps, Pose()),
    )
    labels = with_head_size(peaks(x), 9)
    labels[:, 0, 2] = 0
    target = np.roll(labels, 1, 0)
    assert scorer(attack(x, target=target), target)["pckh"] == 1
    attacked = attack(x, labels).numpy()
    assert scorer(attacked, labels)["pckh"] < (0.01 if kind is tfadv.Houdini else 0.2)
    np.testing.assert_array_equal(attacked[..., 0], x[..., 0])


def test_without_labels_the_prediction_is_attacked(x):
    attacked = tfadv.Houdini(heatmaps, Pose(head=(0, 1)), epsilon=1, **RANGE)(x)
    assert (peaks(attacked) != peaks(x)).any(-1).all()


@pytest.mark.parametrize(
    ("task", "labels", "message"),
    [
        (Pose(), np.full((12, 4, 3), 5), "head size"),
        (Pose(head=(0, 1)), np.full((12, 3, 3), 5), "3 joints"),
        (Pose(head=(0, 1)), np.full((12, 4, 3), 0.5), "input pixels"),
    ],
)
def test_misuse_is_explained(task, labels, message, x):
    with pytest.raises(ValueError, match=message):
        tfadv.Houdini(heatmaps, task, epsilon=1, **RANGE)(x, labels)


def test_a_saturated_sigmoid_is_attacked_like_its_logits(x):
    labels = with_head_size(peaks(x), 9)
    models = (heatmaps, lambda x: tf.sigmoid(512 * heatmaps(x)))
    plain, saturated = (tfadv.Houdini(model, Pose(), epsilon=0.05, **RANGE)(x, labels) for model in models)
    np.testing.assert_array_equal(peaks(saturated), peaks(plain))
