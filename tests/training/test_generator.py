import keras
import numpy as np
import pytest
import tensorflow as tf

import tfadv

BUDGET = {"epsilon": 16, "value_range": (0, 255)}
SMALL = {"size": 16, "width": 8}


@pytest.mark.parametrize("norm", ["inf", 2])
def test_any_image_stays_inside_the_budget(norm, rng):
    generator = tfadv.Generator(norm=norm, **BUDGET, **SMALL)
    generator.set_weights([3 * array for array in generator.get_weights()])
    for shape, dtype in (((2, 5, 37, 3), "uint8"), ((1, 40, 9, 1), "float32")):
        x = rng.integers(0, 256, shape).astype(dtype)
        attacked = generator(x, epsilon=7.5).numpy()
        sizes = np.linalg.norm((attacked.astype(float) - x).reshape(len(x), -1), float(norm), 1)
        assert attacked.dtype == dtype and (sizes > 5).all() and (sizes <= 7.5001).all()
        assert attacked.min() >= 0 and attacked.max() <= 255


def test_it_learns_a_linear_models_optimum_from_labels_and_resumes_after_saving(rng, tmp_path):
    model = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2)])
    model.set_weights([np.float32([[0, 1], [0, -1], [0, 1]]) / 100, np.zeros(2)])
    x, y = rng.uniform(50, 200, (64, 16, 16, 3)).astype("f"), np.zeros(64)
    generator = tfadv.Generator(attack=tfadv.PGD(model, **BUDGET), **BUDGET, **SMALL)
    scores = generator.fit(x, y, batch_size=4, epochs=6, verbose=0).history["score"]
    assert scores[-1] > scores[0] and np.mean((generator(x) - x) * [1, -1, 1]) > 15.5

    generator.save(tmp_path / "generator.keras")
    loaded = keras.saving.load_model(tmp_path / "generator.keras")
    for one in (generator, loaded):
        one.train_on_batch(x[:4], 1 - y[:4])
    np.testing.assert_allclose(loaded.predict(x, verbose=0), generator(x), atol=1e-3)
    x[:32] = x[:32] * [0.1, 1, 0.1]  # The model gives these the other class, so that it beats a constant answer.
    assert tfadv.evaluate(model, (x, np.argmax(model(x), 1)), attacks=[loaded]).status == "upper bound"

    generator.save_weights(tmp_path / "generator.weights.h5")
    model.set_weights([0 * array for array in model.get_weights()])
    generator.load_weights(tmp_path / "generator.weights.h5")
    assert not model.get_weights()[0].any()


def test_it_learns_feature_distortion_without_labels(rng):
    keras.utils.set_random_seed(0)
    features = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Conv2D(8, 3)])
    generator = tfadv.Generator(attack=tfadv.NRDM(features=features, **BUDGET), **BUDGET, **SMALL)
    x = rng.integers(30, 220, (64, 16, 16, 3)).astype("uint8")

    def distortion(attack):
        return np.mean((features(tf.cast(attack(x), "float32")) - features(x.astype("f"))) ** 2)

    generator.fit(tf.data.Dataset.from_tensor_slices(x).batch(4), epochs=10, shuffle=False, verbose=0)
    assert distortion(generator) > 1.3 * distortion(tfadv.Noise(**BUDGET))
