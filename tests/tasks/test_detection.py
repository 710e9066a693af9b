import json

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import tfadv
from tfadv.engine.tracing import Graph
from tfadv.tasks import Detection


def final(x):
    """A model whose input is its answer: box, class and score."""
    return {"boxes": x[..., :4], "classes": x[..., 4], "scores": x[..., 5]}


def candidates(x):
    return {"boxes": x[..., :4], "scores": x[..., 4:]}


@Graph
def records(found, labels):
    task = Detection()
    outputs = task.run(final, found)
    rows = task.statistics(outputs, task.read_labels(labels, outputs))
    return rows, task.example_metrics(rows)


def cocoeval(found, labels):
    """pycocotools' AP for each class that has one, at each IoU threshold."""

    def dataset(rows, last):
        coco = COCO()
        notes = [
            {"image_id": image, "category_id": int(index), "bbox": [x1, y1, x2 - x1, y2 - y1], "area": 1, last: value}
            for image, boxes in enumerate(rows.tolist())
            for x1, y1, x2, y2, index, value in boxes
            if index >= 0
        ]
        coco.dataset = {
            "images": [{"id": image} for image in range(len(rows))],
            "categories": [{"id": index} for index in range(int(labels[..., 4].max()) + 1)],
            "annotations": [{"id": number, "iscrowd": 0, **note} for number, note in enumerate(notes, 1)],
        }
        coco.createIndex()
        return coco

    run = COCOeval(dataset(labels, "iscrowd"), dataset(found, "score"), "bbox")
    run.params.areaRng, run.params.maxDets = run.params.areaRng[:1], [100]
    run.evaluate()
    run.accumulate()
    return {index: ap for index, ap in enumerate(run.eval["precision"][..., 0, 0].mean(1).T) if ap[0] >= 0}


def summary(precisions):
    table = np.array([*precisions.values()])
    return {"map": table.mean(), "ap50": table[:, 0].mean()}


def guesses(rng, labels, number, noise, classes):
    """Noisy copies of true boxes. Whole pixels and coarse scores make ties."""
    found = np.take_along_axis(labels, rng.integers(0, labels.shape[1], (len(labels), number, 1)), 1)
    found[..., :4] += np.round(rng.normal(0, noise, (len(labels), number, 4)))
    found[..., 4] = np.where(
        rng.random(found.shape[:2]) < 0.2, rng.integers(-1, classes, found.shape[:2]), found[..., 4]
    )
    found[..., 5] = rng.integers(0, 21, found.shape[:2]) / 20
    return found


def assert_equals_cocoeval(found, labels, singly):
    rows, each = records(tf.constant(found), tf.constant(labels))
    expected = cocoeval(found, labels)
    assert Detection().pool(rows.numpy()) == pytest.approx(summary(expected), abs=1e-9)
    assert Detection().per_class(rows.numpy()) == pytest.approx({index: ap.mean() for index, ap in expected.items()})
    assert Detection("ap50").per_class(rows.numpy()) == pytest.approx({index: ap[0] for index, ap in expected.items()})
    for image in range(singly):
        if ((labels[image, :, 4] >= 0) & (labels[image, :, 5] == 0)).any():
            alone = summary(cocoeval(found[[image]], labels[[image]]))
            assert {name: float(values[image]) for name, values in each.items()} == pytest.approx(alone, abs=1e-6)


@hypothesis.given(*(hypothesis.strategies.sampled_from(values) for values in (range(999), (1, 7, 20), (1, 12, 260))))
def test_metrics_equal_pycocotools(seed, truths, detections):
    rng = np.random.default_rng(seed)
    corners = rng.integers(1, 8, (4, truths, 2))
    kinds = np.stack([rng.integers(-1, 2, (4, truths)), rng.random((4, truths)) < 0.2], -1)
    labels = np.concatenate([corners, corners + rng.integers(2, 12, corners.shape), kinds], -1).astype("f")
    labels[0, 0, 4:] = 0
    assert_equals_cocoeval(guesses(rng, labels, detections, 0.7, 3), labels, singly=4)


def test_metrics_equal_pycocotools_on_coco(data, rng):
    coco = json.loads((data / "coco/instances.json").read_text())
    labels = np.full((len(coco["images"]), 100, 6), -1, "f")
    for rows, image in zip(labels, coco["images"], strict=True):
        for row, note in zip(
            rows, (note for note in coco["annotations"] if note["image_id"] == image["id"]), strict=False
        ):
            x, y, width, height = note["bbox"]
            row[:] = x, y, x + width, y + height, note["category_id"], note["iscrowd"]
    assert_equals_cocoeval(guesses(rng, labels, 250, 4, 91), labels, singly=10)


BOX = [10, 20, 30, 60]


def test_images_without_boxes_are_valid_and_their_false_boxes_count():
    scorer, found = tfadv.Scorer(final, Detection()), np.array([[[*BOX, 0, 0.5]], [[*BOX, 0, 0.75]]])
    labels = [[[*BOX, 0]], [[np.nan] * 4 + [-1]]]
    assert scorer(found, labels) == {"map": 0.5, "ap50": 0.5}
    assert scorer.each(found, labels)["map"].tolist() == [1, 0.25]
    assert scorer(found[:, :0], labels)["map"] == 0
    for nothing in (np.zeros((2, 0, 5)), [[], []]):
        assert np.isnan(scorer(found, nothing)["map"])


def test_a_detector_in_plain_python_is_scored():
    def model(x):
        return [final(rows[rows[:, 5] > 0.5]) for rows in np.asarray(x)]

    found = np.array([[[*BOX, 0, score]] for score in (0.9, 0.1, 0.2)])
    scores = tfadv.Scorer(model, Detection(), batch_size=2)(found, found[..., :5])
    assert scores["map"] == pytest.approx(34 / 101)  # The recall points up to a third.


def test_candidates_are_suppressed_class_by_class():
    x = np.array([[[*BOX, 0.9, 0.1], [10, 20, 30, 56, 0.8, 0.7], [50, 50, 60, 60, 0.6, 0]]])
    kept = [[*BOX, 0], [10, 20, 30, 56, 1], [50, 50, 60, 60, 0]]
    scorer = tfadv.Scorer(candidates, Detection(max_boxes=5))
    assert scorer.predict(x).tolist() == [kept + [[-1] * 5] * 2]
    assert scorer(x, scorer.predict(x))["map"] == 1
    everything = tfadv.Scorer(candidates, Detection(nms_iou=None)).predict(x)
    assert everything[0, :5, 4].tolist() == [0, 0, 1, 0, -1]


@pytest.mark.parametrize(
    ("box_format", "box"),
    [("xywh", [10, 20, 20, 40]), ("rel_yxyx", [0.25, 0.2, 0.75, 0.6]), ("rel_center_xywh", [0.4, 0.5, 0.4, 0.5])],
)
def test_box_formats(box_format, box):
    scorer = tfadv.Scorer(lambda x: candidates(tf.constant([[[*box, 1.0]]])), Detection(box_format=box_format))
    np.testing.assert_allclose(scorer.predict(np.zeros((1, 80, 50, 1)))[0, 0], [*BOX, 0], 1e-6)


@pytest.mark.parametrize(
    ("model", "x", "label", "message"),
    [
        (candidates, [*BOX, 1, 0], [*BOX, 2], "not one of the model's 2 classes"),
        (final, [*BOX, 1, 0], [*BOX, 0.5], "not a class"),
        (final, [*BOX, 1, 0], [0.1, 0.2, 0.5, 1, 0], "input pixels"),
        (final, [*BOX, 1, 0], [30, 30, 10, 10, 0], "not sizes"),
        (final, [*BOX, 1, 0], [0, 0, 0, 0, 0], "padding"),
        (final, [*BOX, 1, 0], [*BOX, 0, 0.9], "crowds"),
        (final, [*BOX, 1, 0], BOX, r"\(batch, boxes, 5\)"),
        (final, [0.1, 0.2, 0.5, 1, 0, 1], [*BOX, 0], "rel_xyxy"),
        (candidates, [*BOX, -3, 2], [*BOX, 0], "probabilities"),
        (candidates, [*BOX, np.nan, 1], [*BOX, 0], "NaN"),
        (lambda x: x, [*BOX, 1, 0], [*BOX, 0], "needs a dict"),
    ],
)
def test_mistakes_are_named(model, x, label, message):
    with pytest.raises(ValueError, match=message):
        tfadv.Scorer(model, Detection())(np.array([[x]], "f"), np.array([[label]], "f"))


def test_no_box_is_dropped_in_silence():
    one, two = (np.array([[[*BOX, 0, 1]] * number], "f") for number in (1, 2))
    scorer = tfadv.Scorer(final, Detection(max_boxes=1))
    for found, labels in ((two, one), (one, two)):
        with pytest.raises(ValueError, match="max_boxes"):
            scorer(found, labels[..., :5])


def test_boxes_are_drawn_and_counted():
    task, image, answer = Detection(), np.zeros((80, 50, 3), np.uint8), np.array([[*BOX, 1, 0], [0, 0, 9, 9, -1, 0]])
    outline = np.zeros((80, 50), bool)
    outline[20:61, 10:31], outline[21:60, 11:30] = True, False
    np.testing.assert_array_equal(task.draw(image, answer, None).any(-1), outline)
    assert [task.caption(answer, ["cat", "dog"]), task.caption([], None)] == ["1 box: dog", "0 boxes"]


def test_the_task_is_saved():
    task = Detection("ap50", nms_iou=None)
    assert keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(task)) == task
