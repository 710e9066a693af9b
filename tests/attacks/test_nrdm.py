import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfadv
from tests.benchmarks import common
from tfadv.attacks import catalogue

BUDGET = {"epsilon": 16, "value_range": (0, 255)}


@pytest.fixture(scope="module")
def nrdm(vgg_file):
    return tfadv.NRDM(**BUDGET, steps=3, weights=vgg_file)


@pytest.fixture
def images(rng):
    return rng.integers(0, 256, (3, 20, 27, 3), np.uint8)


def small_network(shape=(None, None, 3)):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Conv2D(4, 3, activation="tanh", name="early"), keras.layers.Conv2D(2, 3)]
    return keras.Sequential([keras.Input(shape), keras.layers.Rescaling(1 / 255), *layers])


def test_the_paper_preset_is_algorithm_1(images):
    network, x = small_network(), images.astype("f")
    # A step too small to count in float32 shows the random start.
    current = tfadv.NRDM(**BUDGET, preset="paper", steps=1, step_size=1e-20, features=network)(x)
    for _ in range(4):
        with tf.GradientTape() as tape:
            tape.watch(current)
            loss = tf.norm(tf.reshape(network(current) - network(x), (3, -1)), axis=1)
        current += 16 * tf.sign(tape.gradient(loss, current))
        current = tf.clip_by_value(current, np.maximum(x - 16, 0), np.minimum(x + 16, 255))
    ours = tfadv.NRDM(**BUDGET, preset="paper", steps=4, features=network)(x)
    assert np.mean(np.abs(ours - current) < 1e-3) > 0.995


@pytest.mark.parametrize("preset", ["default", "strong", "dense", "paper", "paper-dim", "ssp"])
def test_every_preset_distorts_far_more_than_noise(preset, images, rng):
    network, x = small_network(), images.astype("f")
    attacked = tfadv.NRDM(**BUDGET, preset=preset, features=(network, "early"))(x)
    early = keras.Model(network.inputs[0], network.get_layer("early").output)
    noisy = np.clip(x + rng.choice([-16, 16], x.shape), 0, 255)
    assert np.linalg.norm(early(attacked) - early(x)) > 1.3 * np.linalg.norm(early(noisy) - early(x))


def test_the_ssp_step_follows_the_value_range():
    for high, step in ((255, 2.55), (1, 0.01)):
        layer = tfadv.NRDM(epsilon=high / 16, value_range=(0, high), preset="ssp")
        assert (layer.steps, layer.recipe.step_size, layer.recipe.sizes) == (100, pytest.approx(step), None)


def test_an_image_is_attacked_alike_in_any_batch_and_dtype(nrdm, images):
    together = nrdm(images).numpy()
    np.testing.assert_array_equal(nrdm(images[2:]), together[2:])
    np.testing.assert_array_equal(nrdm(np.concatenate([images[::-1]] * 4))[-3:], together[::-1])
    np.testing.assert_array_equal(np.round(nrdm(images.astype("f"))), together)


def test_any_size_and_any_setting_share_one_trace(vgg_file, rng):
    layer = tfadv.NRDM(**BUDGET, steps=1, weights=vgg_file)
    for index, shape in enumerate([(1, 1, 1, 3), (2, 3, 40, 3), (9, 31, 17, 3)]):
        layer.steps, layer.epsilon = index + 1, index + 5
        x = rng.integers(50, 200, shape, np.uint8)
        assert 0 < np.abs(layer(x).numpy().astype(int) - x).max() <= index + 5
    assert layer._graph.trace_count == 1


def test_grey_images_and_models_of_fixed_size(nrdm, images):
    grey = images[..., :1]
    for layer in (nrdm, tfadv.NRDM(**BUDGET, features=small_network((12, 12, 3)))):
        attacked = layer(grey).numpy()
        assert attacked.shape == grey.shape
        assert np.abs(attacked.astype(int) - grey).max() == 16


def test_a_saved_model_runs_in_a_new_process_with_no_weights_file(nrdm, images, tmp_path):
    inputs = keras.Input((None, None, 3), dtype="uint8")
    keras.Model(inputs, nrdm(inputs)).save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", images)
    program = "import tfadv, keras, numpy; numpy.save('y', keras.saving.load_model('model.keras')(numpy.load('x.npy')))"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), nrdm(images))


def test_the_config_holds_resolved_settings():
    config = json.loads(json.dumps(tfadv.NRDM(**BUDGET).get_config()))
    assert "preset" not in config and config["channel_weights"] == "conv3_3-pairs-1"
    assert tfadv.NRDM.from_config(config).recipe == tfadv.NRDM(**BUDGET).recipe
    del config["desaturation"]
    assert tfadv.NRDM.from_config(config).recipe.desaturation == 0


@pytest.mark.parametrize(
    ("settings", "shape", "message"),
    [
        ({}, (20, 20, 3), r"image\[None\]"),
        ({}, (1, 20, 20, 4), "alpha"),
        ({"preset": "ssp"}, (1, 2001, 2000, 1), "limited to 4,000,000"),
        ({"preset": "best"}, (), "paper-dim"),
        ({"features": "conv9_9"}, (), "conv3_3"),
        ({"features": ["conv2_1", "conv1_1"]}, (), "order"),
        ({"sizes": None, "detail_sizes": [64]}, (), "goes with"),
        ({"channel_weights": "best"}, (), "conv3_3-pairs-1"),
        ({"channel_weights": "conv3_3-pairs-1", "features": "conv1_1"}, (), "conv3_3 alone"),
        ({"sizes": [0]}, (), "sizes"),
    ],
)
def test_misuse_is_explained(settings, shape, message, vgg_file):
    with pytest.raises(ValueError, match=message):
        tfadv.NRDM(**BUDGET, weights=vgg_file, **settings)(np.zeros(shape, np.uint8))


def test_the_default_fools_a_classifier_that_it_has_not_seen(data):
    images, labels = common.imagenet(slice(40, 52))
    victim = tfadv.zoo.load("inception_v3")
    assert np.mean(victim.predict_on_batch(images).argmax(1) == labels) >= 0.75
    assert np.mean(victim.predict_on_batch(tfadv.NRDM(**BUDGET)(images)).argmax(1) == labels) <= 0.25


def test_mixed_precision_takes_nearly_the_same_step_and_is_saved(vgg_file, rng):
    x, settings = (
        rng.uniform(20, 230, (1, 16, 16, 3)),
        {"features": "conv2_1", "steps": 1, "norm": 2, "weights": vgg_file},
    )
    full, mixed = (tfadv.NRDM(epsilon=16, value_range=(0, 255), mixed_precision=m, **settings) for m in (False, True))
    assert 1e-4 < np.linalg.norm(full(x) - mixed(x)) / 16 < 0.3
    assert mixed.get_config()["mixed_precision"] and "mixed_precision" not in full.get_config()


def test_the_strong_preset_is_stored_as_its_settings():
    strong = tfadv.NRDM(**BUDGET, preset="strong")
    config = json.loads(json.dumps(strong.get_config()))
    restored = tfadv.NRDM.from_config(config)
    assert restored.recipe == strong.recipe and restored.steps == strong.steps <= 100
    assert restored.get_config()["features"] == config["features"] and len(config["features"]) > 1


def test_a_config_from_before_the_optional_settings_keeps_its_meaning():
    old = {"sizes": (128, 160, 192), "desaturation": 0.5, "momentum": 0.5, "relative_step": (1, 0.25)}
    config = tfadv.NRDM(**BUDGET, **old, amplification=1, smooth_pooling=False).get_config()
    assert [config.pop(name) for name in ("detail_sizes", "amplification", "smooth_pooling")] == [None, 1, False]
    recipe = tfadv.NRDM.from_config(config).recipe
    assert (recipe.detail_sizes, recipe.amplification, recipe.smooth_pooling) == (None, 1, False)


def test_only_a_dense_task_pays_for_a_large_photos_detail():
    def most_pixels(task, side):
        layer = catalogue.build("nrdm", None, task, **BUDGET)
        return int(layer.recipe.view().pixels(tf.zeros((1, side, side, 3))))

    assert most_pixels(None, 640) == most_pixels(tfadv.tasks.Classification(), 640) == most_pixels(None, 299)
    assert most_pixels(tfadv.tasks.Detection(), 640) == most_pixels(tfadv.tasks.Segmentation(), 640) == 512**2
