"""What attacks on a detector raise: a training loss for PGD, and Houdini's terms."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfadv.core.tensors import count, divide_by
from tfadv.tasks import choices
from tfadv.tasks.average_precision import THRESHOLDS
from tfadv.tasks.base import Terms
from tfadv.tasks.boxes import Candidates, Truths, closeness, overlap
from tfadv.tasks.choices import IMPOSSIBLE

# mAP ranks boxes at any score, so each score is compared with several bars. These are logits relative to the threshold.
_BARS = (-6.0, -3.0, 0.0, 3.0)
_IOU_LOGITS = 20.0  # An IoU that goes from 0 to 1 counts as this many logits.
_FALSE_BOXES = 16  # This many of each class's best false boxes get terms.
_SIZE_WEIGHT = 0.25  # In choosing an anchor, an error of size has this weight, and one of place has 1.


class _Pairing(NamedTuple):
    """How true boxes relate to candidates. The lead is the one candidate that stands for a true box."""

    logits: tf.Tensor  # (batch, truths, n), for the true box's class
    matches: tf.Tensor  # (batch, truths, n): of that class, with an IoU of at least 0.5
    answers: tf.Tensor  # (batch, truths, n): the matches and the lead
    lead: tf.Tensor  # (batch, truths)
    fit: tf.Tensor  # (batch, truths): the lead's IoU
    answered: tf.Tensor  # (batch, truths): whether the box counts and has a lead


def anchored(clean: Candidates, labels: Truths, threshold: float) -> Truths:
    """Gives each true box the candidate that finds it, or else the nearest.

    A candidate can learn to answer for a box only if it stays the same one from step to step.
    """
    if clean.classes is not None:  # Final detections are sorted by score, so none can be anchored.
        return labels
    pairs = _pair(clean, labels, use_anchors=False)
    found = tf.reduce_any(pairs.matches & (tf.sigmoid(pairs.logits) >= threshold), -1)
    start, end = tf.split(clean.boxes[:, None] - labels.boxes[:, :, None], 2, -1)
    distance = tf.reduce_sum(((start + end) / 2) ** 2 + (_SIZE_WEIGHT * (end - start)) ** 2, -1)
    return labels._replace(anchors=tf.where(found, pairs.lead, tf.argmin(distance, -1, tf.int32)))


def training_loss(outputs: Candidates, labels: Truths) -> tf.Tensor:
    """The binary cross-entropy of all scores, for each one that should be 1, plus the mean of 1 less the IoU."""
    pairs = _pair(outputs, labels, use_anchors=True)
    wanted = _mark(pairs.answers & labels.counted[..., None], outputs, labels)
    ignored = _mark(pairs.matches, outputs, labels) | (outputs.logits == IMPOSSIBLE)
    flat = [tf.shape(wanted)[0], -1]
    truth = tf.reshape(tf.where(wanted, 1, tf.where(ignored, -1, 0)), flat)
    scores = tf.reduce_sum(choices.cross_entropy(choices.two_classes(tf.reshape(outputs.logits, flat)), truth), 1)
    places = tf.reduce_sum(tf.where(pairs.answered, 1 - pairs.fit, 0.0), 1)
    return divide_by(scores, count(truth == 1, 1)) + divide_by(places, count(pairs.answered, 1))


def terms(outputs: Candidates, labels: Truths, targeted: bool, threshold: float, ious: np.ndarray) -> Terms:
    """A true box is lost if its matches score low, or if its lead slips off. A false box counts if it scores high."""
    pairs = _pair(outputs, labels, use_anchors=targeted)
    peers = count((labels.classes[..., None] == labels.classes[:, None]) & labels.counted[:, None], -1)
    worth = tf.where(pairs.answered, 1 / peers, 0.0)  # mAP is a mean over classes.
    worth = divide_by(worth, tf.reduce_sum(worth, 1))
    if targeted:
        true = tf.gather(pairs.logits, pairs.lead, batch_dims=2)
    else:  # When the best match falls the next takes its place, so all must fall.
        true = tf.reduce_logsumexp(tf.where(pairs.answers, pairs.logits, IMPOSSIBLE), -1)

    spared = _mark(pairs.answers if targeted else pairs.matches, outputs, labels)
    false = tf.transpose(tf.where(spared, IMPOSSIBLE, outputs.logits), [0, 2, 1])
    false = tf.math.top_k(false, tf.minimum(_FALSE_BOXES, tf.shape(false)[-1])).values
    # A false box harms its own class in every image, and most surely in this one.
    harm = tf.ones_like(false[..., 0]) / tf.cast(tf.shape(false)[1], tf.float32)
    if outputs.classes is None:
        harm += tf.reduce_sum(worth[..., None] * tf.one_hot(labels.classes, tf.shape(false)[1]), 1)
    harm = tf.where(false > IMPOSSIBLE, harm[..., None] / _FALSE_BOXES, 0.0)

    bars = math.log(threshold / (1 - threshold)) + tf.constant(_BARS)
    slips = _IOU_LOGITS * (tf.constant(ious, tf.float32) - pairs.fit[..., None])
    return _joined((bars - true[..., None], worth), (slips, worth), (false[..., None] - bars, harm))


def _pair(outputs: Candidates, labels: Truths, use_anchors: bool) -> _Pairing:
    """Without an anchor, the lead is the match with the highest score, or else the candidate closest to being one."""
    if outputs.classes is None:
        logits = tf.gather(tf.transpose(outputs.logits, [0, 2, 1]), tf.maximum(labels.classes, 0), batch_dims=1)
    else:
        same = labels.classes[..., None] == outputs.classes[:, None]
        logits = tf.where(same, outputs.logits[:, None, :, 0], IMPOSSIBLE)
    logits = tf.where(labels.classes[..., None] >= 0, logits, IMPOSSIBLE)
    boxes, true, possible = tf.stop_gradient(outputs.boxes)[:, None], labels.boxes[:, :, None], logits > IMPOSSIBLE
    matches = (overlap(boxes, true, labels.crowd[..., None]) >= THRESHOLDS[0]) & possible
    lead = labels.anchors
    if not (use_anchors and tf.is_tensor(lead)):
        matched, promise = tf.reduce_any(matches, -1, keepdims=True), logits + _IOU_LOGITS * closeness(boxes, true)
        lead = tf.argmax(tf.where(matched, tf.where(matches, logits, IMPOSSIBLE), promise), -1, tf.int32)
    answers = matches | ((lead[..., None] == tf.range(tf.shape(matches)[-1])) & possible)
    fit = closeness(tf.gather(outputs.boxes, lead, batch_dims=1), labels.boxes)
    return _Pairing(logits, matches, answers, lead, fit, labels.counted & tf.reduce_any(possible, -1))


def _mark(pairs: tf.Tensor, outputs: Candidates, labels: Truths) -> tf.Tensor:
    """Turns flags `(batch, truths, n)` into flags for the scores that they concern."""
    if outputs.classes is not None:
        return tf.reduce_any(pairs, 1)[..., None]
    classes = tf.one_hot(labels.classes, tf.shape(outputs.scores)[-1])
    return tf.matmul(tf.cast(pairs, tf.float32), classes, transpose_a=True) > 0


def _joined(*groups: tuple[tf.Tensor, tf.Tensor]) -> Terms:
    """Joins groups of gaps. A group's losses lack the gaps' last axis, and are spread over it."""
    gaps, losses = [], []
    for gap, loss in groups:
        flat = [tf.shape(gap)[0], -1]
        gaps.append(tf.reshape(tf.where(loss[..., None] > 0, gap, 0.0), flat))
        losses.append(tf.reshape(loss[..., None] * tf.ones_like(gap) / gap.shape[-1], flat))
    return Terms(tf.concat(gaps, 1), tf.concat(losses, 1))
