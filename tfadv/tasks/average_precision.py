"""COCO's average precision for boxes of all areas, as pycocotools computes it.

An image's record is `(size, 4)`. Three columns describe its detections, the best first: the class, the score, and the
verdicts, as one base-3 digit for each IoU threshold. The last column lists the classes of its true boxes.
"""

import numpy as np
import tensorflow as tf

from tfadv.tasks.boxes import Detections, Truths, front, overlap, pick, resized

THRESHOLDS = np.linspace(0.5, 0.95, 10)
PER_CLASS = 100  # COCO counts this many detections for each image and class.

_RECALLS = np.linspace(0, 1, 101)
_DIGITS = 3 ** np.arange(len(THRESHOLDS), dtype=np.int32)
_HIT, _EXCUSED = 1, 2  # The verdict 0 is a false box.


def record(found: Detections, truths: Truths, size: int) -> tf.Tensor:
    """`(batch, size, 4)`: each image's record."""
    own, true = (tf.cast(part.boxes, tf.float64) for part in (found, truths))
    same = (found.classes[..., None] == truths.classes[:, None]) & (found.classes[..., None] >= 0)
    iou = tf.where(same, overlap(own[:, :, None], true[:, None], truths.crowd[:, None]), 0)
    excused = tf.reduce_max(tf.where(truths.crowd[:, None], iou, 0), -1)[..., None] >= THRESHOLDS
    hits = _match(tf.where(truths.crowd[:, None], tf.zeros_like(iou), iou))
    verdicts = tf.reduce_sum(tf.where(hits, _HIT, tf.where(excused, _EXCUSED, 0)) * _DIGITS, -1)
    columns = found.classes, found.scores, verdicts, tf.where(truths.counted, truths.classes, -1)
    return tf.stack([resized(tf.cast(column, tf.float32), size, -1) for column in columns], -1)


def _match(iou: tf.Tensor) -> tf.Tensor:
    """Lets each detection in turn claim the free true box that it fits best. Returns `(batch, found, thresholds)`."""
    batch, found, truths = tf.unstack(tf.shape(iou))
    order = front(tf.reduce_max(iou, -1) >= THRESHOLDS[0])  # Only detections that overlap a true box need matching.
    iou = tf.gather(iou, order, batch_dims=1)[..., ::-1]  # Among equals, the last box wins.

    def claim(turn: tf.Tensor, owners: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        free = tf.where(owners < 0, iou[:, turn, None], 0)
        best = tf.range(truths) == tf.argmax(free, -1, tf.int32)[..., None]
        claimed = tf.where(best & (free >= THRESHOLDS[:, None]), order[:, turn, None, None], owners)
        return turn + 1, tf.ensure_shape(claimed, owners.shape)

    start = tf.constant(0), tf.fill([batch, len(THRESHOLDS), truths], -1)
    _, owners = tf.while_loop(lambda turn, _: turn < tf.shape(order)[1], claim, start)
    return tf.reduce_any(owners[:, None] == tf.range(found)[:, None, None], -1)


def of_each(records: tf.Tensor) -> tf.Tensor:
    """`(batch, thresholds)`: each image's own AP, as a mean over its true classes.

    An image with no true box gets 1 less its highest score: its false boxes do lower the AP of a data set.
    """
    classes, scores, codes, true = tf.unstack(tf.cast(records, tf.float64), 4, -1)
    verdicts = tf.cast(tf.maximum(codes, 0), tf.int32)[..., None] // _DIGITS % 3
    hits, ranked = (tf.cast(flags, tf.float64) for flags in (verdicts == _HIT, verdicts != _EXCUSED))
    places = front(tf.reduce_any(verdicts == _HIT, -1))  # Precision matters only at a hit.
    own, hit = pick((classes, hits), places)
    ahead = (own[..., None] == classes[:, None]) & (places[..., None] >= tf.range(tf.shape(classes)[1]))
    right, tried = (tf.cast(ahead, tf.float64) @ flags for flags in (hits, ranked))
    later = (own[..., None] == own[:, None]) & (places[..., None] <= places[:, None])
    precision = tf.reduce_max(tf.where(later[..., None], (hit * right / tf.maximum(tried, 1))[:, None], 0), 2)

    (true,) = pick((true,), front(true >= 0))

    def boxes_of(wanted: tf.Tensor) -> tf.Tensor:
        return tf.maximum(tf.reduce_sum(tf.cast(wanted[..., None] == true[:, None], tf.float64), -1), 1)

    def recalls_reached(number: tf.Tensor) -> tf.Tensor:
        reached = ((number / boxes_of(own)[..., None])[..., None] >= _RECALLS) & (number[..., None] > 0)
        return tf.reduce_mean(tf.cast(reached, tf.float64), -1)

    total = tf.reduce_sum(hit * precision * (recalls_reached(right) - recalls_reached(right - 1)), 1)
    present = tf.round(tf.reduce_sum(tf.where(true >= 0, 1 / boxes_of(true), 0), 1, keepdims=True))
    return tf.cast(tf.where(present > 0, total / present, 1 - tf.nn.relu(scores[:, :1])), records.dtype)


def of_all(records: np.ndarray) -> dict[int, np.ndarray]:
    """The AP over all images at each threshold, for each class that has a true box."""
    classes, scores, codes, true = records.reshape(-1, 4).T
    result = {}
    for index, boxes in zip(*np.unique(true[true >= 0], return_counts=True), strict=True):
        own = np.flatnonzero(classes == index)
        ranked = codes[own[np.argsort(-scores[own], kind="stable")]].astype(np.int32)
        places = np.flatnonzero(ranked)  # Most boxes are false at every threshold, and only push the others down.
        verdicts = ranked[places] // _DIGITS[:, None] % 3
        right, tried = np.cumsum(verdicts == _HIT, 1), places + 1 - np.cumsum(verdicts == _EXCUSED, 1)
        precision = np.zeros((len(THRESHOLDS), len(places) + 1))
        precision[:, :-1] = right / np.maximum(tried, 1)
        best = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        reached = [np.searchsorted(recall, _RECALLS) for recall in right / boxes]
        result[int(index)] = np.take_along_axis(best, np.array(reached), 1).mean(1)
    return result
