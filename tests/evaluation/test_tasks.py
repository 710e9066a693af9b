"""`evaluate` on the tasks whose metrics are pooled."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfadv
from tfadv.tasks import Detection, Pose, Segmentation, Speech


def saved(folder):
    return {
        item["example"]: folder / "examples" / item["file"]
        for item in json.loads((folder / "examples/index.json").read_text())["examples"]
    }


def test_miou_pools_the_worst_versions_and_no_single_attack_beats_it(rng, tmp_path):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Rescaling(1, -128), keras.layers.Conv2D(4, 1)])
    x = [rng.integers(0, 256, (*shape, 3), np.uint8) for shape in [(8, 8), (8, 8), (9, 12), (8, 8), (9, 12)]]
    y = [np.argmax(model(image[None])[0], -1) for image in x]
    report = tfadv.evaluate(
        model, (x, y), Segmentation(), epsilon=8, value_range=(0, 255), out=tmp_path, save_examples=True
    )

    attacked = [tfadv.io.images.read_image(path).pixels for path in saved(tmp_path).values()]
    assert max(np.abs(a.astype(int) - b).max() for a, b in zip(attacked, x, strict=True)) == 8
    metric = keras.metrics.MeanIoU(4)
    for image, mask in zip(attacked, y, strict=True):
        metric.update_state(mask, np.argmax(model(image[None])[0], -1))
    assert report.worst_case == pytest.approx(min(float(metric.result()), *report.attacks.values()), abs=1e-6)
    assert report.clean == 1 and report.status == "measured"
    estimate, curve = report.results["worst_case"]["miou"], [point["value"] for point in report.results["curve"]]
    assert estimate["low"] < report.worst_case < estimate["high"] and curve == sorted(curve, reverse=True)
    assert len(report.gallery) == 5 and all("image" in panel for panel in report.gallery[0]["panels"])


def test_pose(rng):
    x = rng.uniform(0, 0.5, (6, 8, 8, 3)).astype("f")
    x[:, 1, 1, 0] = x[:, 6, 6, 1] = 0.6
    x[:, 3, 3, 2] = 1
    joints = np.tile(np.float32([[1.5, 1.5, 1], [6.5, 6.5, 1], [3.5, 3.5, 1]]), (6, 1, 1))
    report = tfadv.evaluate(
        tf.identity, (x, joints), Pose(head=(0, 1)), attacks="houdini", epsilon=0.1, value_range=(0, 1)
    )
    assert (report.clean, report.worst_case) == (1, pytest.approx(1 / 3))
    assert [one["worst_case"] for one in report.results["classes"]] == [0, 0, 1]


def test_speech_is_scored_as_saved_and_can_be_heard(tmp_path):
    def model(x):  # Each sample is a frame: near 0 a blank, and else a letter by its sign.
        return 20 * tf.stack([0.1 + 0 * x, x, -x, -1 + 0 * x], -1)

    clips = [np.int16(clip) / 2**15 for clip in ([4000, 0, -4000, 0], [0, 20000, 0, -20000, 20000, 0])]
    task, options = Speech(["-", "A", "B", " "]), {"out": tmp_path, "save_examples": True, "attacks": ["houdini"]}
    report = tfadv.evaluate(model, (clips, ["AB", "ABA"]), task, epsilon=0.04, value_range=(-1, 1), **options)
    assert (report.clean, report.worst_case) == (0, 0.5)
    assert "misses" in report.why_not(0.4) and "misses" not in report.why_not(0.5)
    (path,) = saved(tmp_path).values()
    assert tfadv.Scorer(model, task)(tfadv.audio.read_audio(path)[None], ["AB"])["wer"] == 1
    assert (tmp_path / "index.html").read_text().count("<audio controls") == 2


def test_detection_with_unequal_numbers_of_boxes():
    corners = np.float32([[0, 0, 4, 4], [4, 4, 8, 8]])

    def model(x):
        brightness = tf.stack([tf.reduce_mean(x[:, :4, :4], [1, 2, 3]), tf.reduce_mean(x[:, 4:, 4:], [1, 2, 3])], 1)
        return {"boxes": corners + 0 * brightness[..., None], "scores": tf.sigmoid(20 * (brightness - 0.5))[..., None]}

    x, labels = np.full((3, 8, 8, 3), 0.45, "f"), np.c_[corners, [0, 0]]
    x[0], x[1, :4, :4] = 0.55, 0.55
    report = tfadv.evaluate(
        model, (x, [labels, labels[:1], []]), Detection(), attacks="houdini", epsilon=0.1, value_range=(0, 1)
    )
    assert report.clean == pytest.approx(1) and report.worst_case == pytest.approx(0.5)  # Three false boxes come first.
