import keras
import numpy as np
import pytest
import tensorflow as tf

import tfadv
from tests.zoo.record_originals import RECORD, dinov2_photo
from tfadv.features import custom
from tfadv.victims.graph import saved_models

BUDGET = {"epsilon": 16, "value_range": (0, 255)}
RANGE = tf.constant(0.0), tf.constant(255.0)


def test_the_tokens_equal_pytorchs(data):
    (tokens,) = custom.resolve("dinov2", None, None)(tf.constant(dinov2_photo(), tf.float32), *RANGE)
    np.testing.assert_allclose(tokens[:, ::6], np.load(RECORD)["dinov2"], atol=2e-3)


def test_the_attack_turns_tokens_further_than_noise_does(dinov2_file, rng):
    x = rng.uniform(100, 150, (2, 20, 27, 1)).astype("f")
    network = custom.resolve("dinov2", None, dinov2_file)

    def distance(images):
        clean, new = (network(tf.constant(one, tf.float32), *RANGE)[0].numpy() for one in (x, images))
        return np.mean(1 - np.sum(clean * new, -1) / np.linalg.norm(clean, axis=-1) / np.linalg.norm(new, axis=-1))

    attacked = tfadv.NRDM(**BUDGET, features="dinov2", weights=dinov2_file, sizes=None, diversity=0)(x)
    assert np.abs(attacked - x).max() <= 16.001
    assert distance(attacked) > 2 * distance(x + rng.choice([-16, 16], x.shape))


def test_both_networks_are_saved_and_exported(vgg_file, dinov2_file, rng, tmp_path):
    x = rng.integers(0, 256, (2, 20, 27, 3)).astype("f")
    settings = {"features": ["conv1_1", "dinov2"], "weights": [vgg_file, dinov2_file], "sizes": [28], "diversity": 0}
    layer = tfadv.NRDM(**BUDGET, preset="strong", steps=2, dinov2_share=0.3, **settings)
    attacked = layer(x).numpy()
    assert np.mean(tfadv.NRDM(**BUDGET, preset="strong", steps=2, dinov2_share=1, **settings)(x) == attacked) < 0.9

    layer.save(tmp_path / "strong.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "strong.keras")(x), attacked)
    layer.export(tmp_path / "1", verbose=False)
    served = saved_models.run_in_session(tmp_path / "1", "serving_default", {"images": x})["adversarial"]
    assert np.isclose(served, attacked, atol=0.01).mean() > 0.98


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features": ["dinov2", "conv1_1"]}, "dinov2 last"),
        ({"features": "dinov2", "amplification": 2}, "cosine"),
        ({"features": "dinov2", "weights": __file__}, "not a safetensors file with facebook/dinov2-small"),
        ({"dinov2_share": 0.5}, "goes with"),
        ({"preset": "strong", "dinov2_share": 2}, "dinov2_share"),
        ({"weights": ["a", "b"]}, "one for each network"),
    ],
)
def test_misuse_is_explained(settings, message):
    with pytest.raises(ValueError, match=message):
        tfadv.NRDM(**BUDGET, **settings)
