"""Spatial moves and corruptions, against SciPy, scikit-image and Pillow."""

import io
import itertools
import json

import keras
import numpy as np
import pytest
import skimage
import tensorflow as tf
from PIL import Image
from scipy import ndimage

import tfadv
from tfadv.threats import Corruptions, Spatial

MOVE = tf.constant([[25, 2.5, -1, 0.15]])
KEYS = tf.constant([[1, 2]], tf.int64)


def warped(image, degrees, right, down, zoom=0, order=1, fill=0):
    centre = (np.array(image.shape[1::-1]) - 1) / 2
    similar = skimage.transform.SimilarityTransform
    turn = similar(rotation=-np.radians(degrees), scale=1 + zoom)
    forward = similar(translation=-centre) + turn + similar(translation=centre + np.array([right, down]))
    return skimage.transform.warp(image, forward.inverse, order=order, cval=fill, preserve_range=True, clip=False)


def test_images_and_masks_move_as_in_scikit_image(rng):
    x, masks = rng.random((1, 20, 30, 3), "f"), rng.integers(0, 4, (1, 20, 30))
    np.testing.assert_allclose(
        Spatial(30).apply(tf.constant(x), MOVE, KEYS, (0, 1))[0], warped(x[0], *MOVE.numpy()[0]), atol=1e-4
    )
    moved = tfadv.tasks.Segmentation(ignore_class=9).move_labels(tf.constant(masks), Spatial(30).warp(MOVE, x))
    assert np.mean(moved[0] == warped(masks[0].astype(float), *MOVE.numpy()[0], order=0, fill=9)) > 0.995


def test_joints_and_boxes_follow_what_they_mark():
    x = np.zeros((1, 40, 60, 1), "f")
    x[:, 16:26, 34:50] = 1
    warp, after = Spatial(30).warp(MOVE, x), warped(x[0, ..., 0], *MOVE.numpy()[0])
    joints = tfadv.tasks.Pose().move_labels(tf.constant([[[42, 21, 1, 10], [59, 1, 1, 10.0]]]), warp)[0]
    np.testing.assert_allclose(joints[0], [*np.add(ndimage.center_of_mass(after)[::-1], 0.5), 1, 11.5], atol=0.05)
    assert joints[1, 2] == 0
    boxes = tfadv.tasks.Detection().move_labels(tf.constant([[[34, 16, 50, 26, 3], [57, 0, 60, 3, 1.0]]]), warp)[0]
    places = np.argwhere(after > 0.3)[:, ::-1]
    np.testing.assert_allclose(boxes[0], [*places.min(0), *places.max(0) + 1, 3], atol=1)
    assert boxes[1, 4] == -1


def blobs(count=64):
    """Smooth grey images, and a linear model of three classes on them."""
    random = np.random.default_rng(0)
    x = ndimage.gaussian_filter(random.normal(size=(count + 3, 12, 12, 1)), (0, 2, 2, 0))
    model = keras.Sequential([keras.Input((12, 12, 1)), keras.layers.Flatten(), keras.layers.Dense(3)])
    weights = (x[:3] - x[:3].mean((1, 2), keepdims=True)).reshape(3, -1).T
    model.set_weights([weights / 255, -weights.sum(0) / 2])
    x = np.clip(128 + 600 * x[3:], 0, 255).astype(np.uint8)
    return model, x, model(x).numpy().argmax(1)


def test_no_more_is_left_than_on_a_dense_grid_and_what_is_scored_is_saved(tmp_path):
    model, x, y = blobs()
    survives, grid = np.ones(len(x), bool), [*itertools.product(np.linspace(-15, 15, 21), *[np.linspace(-1, 1, 5)] * 2)]
    for point in grid:
        moved = warped(x[..., 0].transpose(1, 2, 0).astype(float), *point).transpose(2, 0, 1)
        survives &= (np.rint(moved).reshape(len(x), -1) @ model.get_weights()[0]).argmax(1) == y
    report = tfadv.evaluate(
        model, (x, y), threat=Spatial(15, 1), value_range=(0, 255), out=tmp_path, save_examples=True
    )
    assert 0.1 < report.worst_case <= survives.mean() < 0.9
    assert report.results["model_calls"] <= len(x) * len(grid) / 4
    assert report.status == "measured"
    saved = json.loads((tmp_path / "examples/index.json").read_text())["examples"]
    images = np.stack([Image.open(tmp_path / "examples" / item["file"]) for item in saved])
    assert len(saved) == round(len(x) * (1 - report.worst_case))
    assert np.all(model(images[..., None]).numpy().argmax(1) != y[[item["example"] for item in saved]])
    assert "turned by" in (tmp_path / "index.html").read_text()


def squares():
    """A segmenter that thresholds each pixel, and so is right however the camera moves."""
    masks = np.zeros((8, 32, 32), np.uint8)
    masks[:, 4:20, 6:22] = 1
    model = keras.Sequential([keras.Input((32, 32, 1)), keras.layers.Dense(2)])
    model.set_weights([np.float32([[0, 10]]), np.float32([5, 0])])
    return model, masks[..., None].astype("f"), masks


@pytest.mark.slow
def test_a_segmenter_is_scored_against_moved_masks():
    model, x, masks = squares()
    report = tfadv.evaluate(model, (x, masks), tfadv.tasks.Segmentation(), threat=Spatial(30, 4), value_range=(0, 1))
    assert 0.95 < report.worst_case <= report.clean == 1
    assert report.status == "measured"


def test_hardening_trains_on_moved_masks():
    model, x, masks = squares()
    attack = tfadv.PGD(model, tfadv.tasks.Segmentation(), threat=Spatial(30, 4), value_range=(0, 1), steps=2)
    with pytest.raises(ValueError, match="labels move"):
        attack(x, masks)
    assert np.mean(attack.run(x, masks).labels != masks) > 0.05
    training = tfadv.AdversarialTraining(model, attack)
    training.compile("sgd", metrics=["sparse_categorical_accuracy"])
    assert training.fit(x, masks, verbose=0).history["sparse_categorical_accuracy"][0] > 0.99


def corrupted(kind, severity, x):
    return (
        Corruptions(kinds=[kind]).apply(tf.constant(x[None]), tf.constant([[0.0, severity]]), KEYS, (0, 1)).numpy()[0]
    )


def test_corruptions_equal_those_of_other_libraries():
    pixels = skimage.data.astronaut()[:224, 100:324]
    x, picture = pixels.astype("f") / 255, Image.fromarray(pixels)
    np.testing.assert_allclose(corrupted("blur", 3, x), skimage.filters.gaussian(x, 3, channel_axis=-1), atol=1e-4)
    brighter = np.clip(skimage.color.rgb2hsv(x) + np.array([0, 0, 0.2]), 0, 1)
    np.testing.assert_allclose(corrupted("brightness", 2, x), skimage.color.hsv2rgb(brighter), atol=1e-4)
    np.testing.assert_allclose(corrupted("contrast", 3, x).std((0, 1)), 0.2 * x.std((0, 1)), rtol=1e-2)
    coarse = picture.resize((56, 56), Image.BOX).resize((224, 224), Image.BOX)
    np.testing.assert_allclose(255 * corrupted("pixelation", 5, x), coarse, atol=1.01)
    picture.save(file := io.BytesIO(), "JPEG", quality=10)
    assert np.abs(255 * corrupted("jpeg", 4, x) - Image.open(file)).mean() < 1
    assert np.std(corrupted("noise", 2, x) - x) == pytest.approx(0.12, rel=0.02)
    assert corrupted("fog", 5, 0 * x + 0.5).std() > 0.05
    assert np.array_equal(corrupted("fog", 0, x), x)


def test_the_table_of_corruptions_and_the_worst_for_each_example():
    model, x, y = blobs()
    report = tfadv.evaluate(model, (x, y), threat=Corruptions(3), value_range=(0, 255))
    table = {(one["kind"], one["severity"]): one["metrics"]["top1"]["value"] for one in report.results["corruptions"]}
    assert len(table) == 21
    mean = x.mean((1, 2), keepdims=True)
    assert table["contrast", 3] == np.mean(model(np.rint(mean + 0.2 * (x - mean))).numpy().argmax(1) == y)
    assert 0 < report.worst_case < min(table.values())
    assert [point["epsilon"] for point in report.results["curve"]] == [0, 1, 2, 3]
    assert "severity 3" in str(report)
    other = tfadv.evaluate(model, (x, y), threat=Corruptions(3, ["fog"]), value_range=(0, 255))
    assert other.results["corruptions"][2]["metrics"]["top1"]["value"] == table["fog", 3]
    with pytest.raises(ValueError, match="differ in threat"):
        tfadv.compare(report, other)


@pytest.mark.slow
@pytest.mark.parametrize(
    "threat", [Spatial(20, 1, 0.1), Corruptions(2), tfadv.threats.Patch((2, 3)), tfadv.threats.L0(2)]
)
def test_a_stored_or_exported_attack_gives_the_same(threat, tmp_path):
    model, x, y = blobs(8)
    attack = tfadv.Houdini(model, threat=threat, value_range=(0, 255), steps=3)
    attack.save(tmp_path / "attack.keras")
    attack.export(tmp_path / "saved", verbose=False)
    expected = attack(x := x.astype("f"), y).numpy()
    assert np.any(expected != x)
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "attack.keras").layers[0](x, y), expected)
    served = tf.saved_model.load(tmp_path / "saved").signatures["serving_default"](images=x, labels=y.astype("int32"))
    np.testing.assert_allclose(served["adversarial"], expected, atol=1e-3)


@pytest.mark.slow
def test_a_person_whose_head_leaves_the_image_is_still_scored():
    def lost_without_the_head(x):
        return x * tf.sign(tf.reduce_max(x[..., :1], [1, 2], keepdims=True) - 0.8)

    joints = np.float32([[12.5, 1.5, 1], [12.5, 8.5, 1], [8.5, 14.5, 1]])
    cells = np.stack(np.meshgrid(np.arange(24), np.arange(24)), -1) + 0.5
    x = np.exp(-np.sum((cells[:, :, None] - joints[:, :2]) ** 2, -1) / 12).astype("f")
    task, data = tfadv.tasks.Pose(head=(0, 1)), (x[None], joints[None])
    report = tfadv.evaluate(lost_without_the_head, data, task, threat=Spatial(shift=5), value_range=(0, 1))
    assert (report.clean, report.worst_case) == (1, 0)


def test_a_list_of_points_is_not_moved_as_if_it_were_a_map():
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="points or boxes"):
        tfadv.tasks.Regression().move_labels(tf.ones((1, 14, 2)), Spatial(30).warp(MOVE, tf.ones((1, 20, 20, 1))))


def test_hardening_with_noise_does_not_train_on_unmoved_masks():
    model, x, masks = squares()
    training = tfadv.AdversarialTraining(model, tfadv.Noise(threat=Spatial(30, 4), value_range=(0, 1)))
    training.compile("sgd", "sparse_categorical_crossentropy")
    with pytest.raises(ValueError, match="To move labels"):
        training.fit(x, masks, verbose=0)


@pytest.mark.slow
def test_trades_trains_under_a_transformation():
    model, x, y = blobs(8)
    attack = tfadv.PGD(model, threat=Spatial(20), value_range=(0, 255), steps=2)
    training = tfadv.AdversarialTraining(model, attack, trades=6)
    training.compile("sgd")
    assert np.isfinite(training.fit(x, y, verbose=0).history["loss"][0])


def test_corruptions_that_max_queries_leaves_out_are_not_shown_as_harmless():
    model, x, y = blobs(4)
    with pytest.raises(ValueError, match="more queries"):
        tfadv.evaluate(model, (x, y), threat=Corruptions(5), value_range=(0, 255), max_queries=20)


@pytest.mark.slow
def test_saved_examples_come_with_the_labels_that_they_were_scored_against(tmp_path):
    (model, x, masks), task = squares(), tfadv.tasks.Segmentation()
    for count in (3, 2):  # The second run must remove the files of the first.
        options = {"value_range": (0, 1), "effort": "quick", "out": tmp_path, "save_examples": True}
        report = tfadv.evaluate(model, (x[:count], masks[:count]), task, threat=Spatial(30, 4), **options)
    saved = json.loads((tmp_path / "examples/index.json").read_text())["examples"]
    assert len(list((tmp_path / "examples").glob("*.npy"))) == 4
    pair = (np.stack([np.load(tmp_path / "examples" / one[key]) for one in saved]) for key in ("file", "label_file"))
    assert tfadv.Scorer(model, task)(*pair)["miou"] == pytest.approx(report.worst_case)
    assert report.gallery[0]["panels"][-1]["title"] == "moved truth"


@pytest.mark.slow
def test_a_curve_that_max_queries_left_untried_says_so():
    model, x, y = blobs(8)
    report = tfadv.evaluate(model, (x, y), threat=Spatial(15, 1), value_range=(0, 255), max_queries=20)
    assert "smaller ones untried" in " ".join(str(report).split())
