import keras
import numpy as np
import pytest
import sklearn.metrics
import tensorflow as tf

from tfadv.tasks import Classification, Pose, Segmentation, Speech, Task

NAMES = ["cat", "dog", "bird"]


def rows(task, outputs, labels):
    outputs = task.run(lambda x: x, tf.constant(outputs, tf.float32))
    return task.statistics(outputs, task.read_labels(tf.constant(labels), outputs)).numpy()


def test_accuracy_by_class_is_recall_and_skips_absent_classes(rng):
    logits, labels = rng.normal(size=(60, 1000)), rng.choice([0, 3, 999], 60)
    logits[:30, [0, 3, 999]] += 5
    statistics = rows(Classification(), logits, labels)
    recall = sklearn.metrics.recall_score(labels, logits.argmax(1), labels=[0, 3, 999], average=None)
    assert Classification().per_class(statistics) == pytest.approx(dict(zip([0, 3, 999], recall, strict=True)))
    assert Classification().pool(statistics)["top1"] == pytest.approx(np.mean(logits.argmax(1) == labels))
    assert statistics.shape == (60, 6)
    in_five = (np.argsort(-logits)[:, :5] == labels[:, None]).any(1)
    assert Classification("top5").per_class(statistics)[3] == pytest.approx(in_five[labels == 3].mean())


def test_accuracy_by_label(rng):
    logits, labels = rng.normal(size=(30, 4)), rng.integers(0, 2, (30, 4))
    task = Classification(multi_label=True, from_logits=True)
    assert task.per_class(rows(task, logits, labels)) == pytest.approx(
        dict(enumerate(((logits > 0) == labels).mean(0)))
    )


def test_iou_by_class_equals_scikit_learns(rng):
    logits, masks, task = rng.normal(size=(3, 6, 5, 4)), rng.integers(0, 4, (3, 6, 5)), Segmentation(ignore_class=3)
    iou = sklearn.metrics.jaccard_score(masks[masks != 3], logits.argmax(-1)[masks != 3], labels=range(3), average=None)
    statistics = rows(task, logits, masks)
    assert task.per_class(statistics) == pytest.approx(dict(enumerate(iou)))
    assert task.pool(statistics)["miou"] == pytest.approx(iou.mean())


def test_pckh_by_joint():
    heatmaps = np.zeros((2, 8, 8, 3))
    heatmaps[:, 2, 2] = 1
    joints = [[[2, 2, 1, 4], [2, 2, 1, 4], [2, 2, 0, 4]], [[2, 2, 1, 4], [7, 7, 1, 4], [2, 2, 0, 4]]]
    statistics = rows(Pose(), heatmaps, joints)
    assert (Pose().per_class(statistics), Pose().pool(statistics)) == ({0: 1, 1: 0.5}, {"pckh": 0.75})


@pytest.mark.parametrize(
    ("task", "answer", "expected"),
    [
        *((Classification(), answer, "dog") for answer in (1, np.float32(1), np.array([1]), np.eye(3)[1])),
        (Classification(), 7, "7"),
        (Classification(multi_label=True), np.array([True, False, True]), "cat, bird"),
        (Classification(multi_label=True), np.zeros(3), "nothing"),
        (Classification(multi_label=True), np.ones(8), "cat, dog, bird, 3, 4, 5 and 2 more"),
        (Segmentation(255), np.array([[2, 2, 0], [255, 255, 255]], np.uint8), "bird, cat"),
        (Pose(), np.array([[3, 4, 1], [np.nan, np.nan, 0]]), "1 joint"),
        *((Speech("_é"), answer, "é") for answer in ("é", "é".encode(), np.array(["é".encode()], object))),
    ],
)
def test_captions(task, answer, expected):
    assert task.caption(answer, NAMES) == expected


def test_a_task_has_defaults():
    image = np.zeros((2, 2, 3), np.uint8)
    assert Task.caption(None, np.array([0.12345, 2.5]), None) == "[0.123, 2.5  ]"
    assert Task.draw(None, image, 1, None) is image
    assert Speech("_a").per_class(np.ones((2, 4))) == {}


def test_every_form_of_a_mask_is_drawn_alike_and_ignored_pixels_stay(rng):
    image, mask = rng.integers(0, 256, (8, 12, 3), np.uint8), rng.integers(0, 4, (4, 6), np.uint8)
    task, large = Segmentation(ignore_class=3), mask.repeat(2, 0).repeat(2, 1)
    drawn = task.draw(image, large, None)
    np.testing.assert_array_equal((drawn == image).all(-1), large == 3)
    for form in (mask, mask[..., None].astype("f"), np.eye(4)[mask], np.eye(4)[mask][..., :3]):
        np.testing.assert_array_equal(task.draw(image, form, None), drawn)
    np.testing.assert_array_equal(task.draw(image, np.full((8, 12), 3), None), image)


@pytest.mark.parametrize(
    ("joints", "skeleton", "joined"), [(14, None, 1), (16, None, 1), (17, None, 1), (5, None, 0), (5, [[1, 0]], 1)]
)
def test_limbs_join_visible_joints(joints, skeleton, joined):
    image, answer = np.zeros((20, 40, 3), np.uint8), np.tile([np.nan, np.nan, 0], (joints, 1))
    answer[:2] = [5, 8, 1], [35, 8, 2]
    drawn = Pose(skeleton=skeleton).draw(image, answer, None).any(-1)
    assert (drawn[8, 5], drawn[8, 20], drawn[12:].any(), image.any()) == (True, joined, False, False)


def test_a_skeleton_is_saved_and_checked():
    task = Pose(skeleton=np.array([[1, 2]]))
    assert keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(task)) == task
    with pytest.raises(ValueError, match="counted from 0"):
        rows(task, np.zeros((1, 4, 4, 2)), np.full((1, 2, 4), 2))
    with pytest.raises(ValueError, match="pairs"):
        Pose(skeleton=[0, 1])
