import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tfadv

STILL = {"rotation": 0, "scale": 0, "light": 0}


def test_without_jitter_the_picture_is_pasted_pixel_for_pixel(rng):
    picture, x = rng.integers(1, 256, (3, 5, 3)), np.zeros((6, 8, 9, 3), np.uint8)
    corners = set()
    for image in tfadv.Sticker(picture, value_range=(0, 255), **STILL)(x, seed=np.arange(6)).numpy():
        top, left = np.argwhere(image.any(2))[0]
        assert np.array_equal(image[top : top + 3, left : left + 5], picture)
        assert np.count_nonzero(image.any(2)) == 15
        corners.add((top, left))
    assert len(corners) > 3


def test_a_turned_sticker_keeps_its_area_and_fits_its_threat():
    sticker = tfadv.Sticker(np.full((6, 10), 255), value_range=(-1, 1), rotation=45, scale=0.2, light=0)
    areas = np.sum((sticker(-np.ones((40, 24, 24, 1), "f"), seed=np.arange(40)).numpy() + 1) / 2, (1, 2, 3))
    assert 0.62 * 60 < areas.min() < 0.8 * 60 < 1.25 * 60 < areas.max() < 1.46 * 60


@pytest.fixture(scope="module")
def case():
    """Class 1 wins where red outweighs green anywhere, so the best sticker is pure red."""
    random = np.random.default_rng(0)
    layers = keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2)
    model = keras.Sequential([keras.Input((16, 16, 3)), *layers])
    model.set_weights([np.float32([[0, 1], [1, 0], [0, 0]]), np.zeros(2)])
    x = random.uniform(0.3, 0.6, (40, 16, 16, 3)).astype("f")
    x[..., 1] += 0.05
    data = np.concatenate([x, x]), np.zeros(80, int)
    return x, *tfadv.train_sticker(model, data, size=6, value_range=(0, 1), steps=30)


def test_training_finds_the_best_picture_and_scores_it_on_unseen_images(case):
    _, sticker, report = case
    assert sticker.picture[..., 0].min() > 240 and sticker.picture[..., 1].max() < 15
    assert (report.results["examples"], report.results["distinct_examples"]) == (20, 10)
    assert report.results["allowed"] == "paste a fixed picture of 6x6 pixels once, at a random place"
    assert report.attacks["sticker"] < 0.3 and report.attacks["grey"] == report.attacks["random"] == 1


@pytest.mark.slow
def test_the_png_the_stored_layer_and_the_export_hold_the_same_sticker(case, tmp_path):
    x, sticker, _ = case
    sticker.save_png(tmp_path / "sticker.png")
    sticker.save(tmp_path / "sticker.keras")
    sticker.export(tmp_path / "saved", verbose=False)
    expected = sticker(x)
    np.testing.assert_array_equal(tfadv.Sticker(Image.open(tmp_path / "sticker.png"), value_range=(0, 1))(x), expected)
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "sticker.keras")(x), expected)
    served = tf.saved_model.load(tmp_path / "saved").signatures["serving_default"](images=x)
    np.testing.assert_allclose(served["adversarial"], expected, atol=1e-6)


@pytest.mark.slow
def test_a_sticker_is_trained_on_images_without_a_channel_axis(rng):
    model = keras.Sequential([keras.Input((12, 12)), keras.layers.Flatten(), keras.layers.Dense(2)])
    x = rng.random((8, 12, 12), "f")
    sticker, _ = tfadv.train_sticker(model, (x, np.arange(8) % 2), size=3, value_range=(0, 1), steps=2)
    assert sticker.picture.shape == (3, 3, 1) and sticker(x).shape == x.shape


def test_a_sticker_without_room_to_turn_names_its_own_size():
    with pytest.raises(ValueError, match="20x20 needs 33x33"):
        tfadv.Sticker(np.zeros((20, 20)), value_range=(0, 1))(np.zeros((1, 24, 24, 1), "f"))
