"""The FGSM family, APGD, Square, EOT, FFF and ensembles, against closed forms and CleverHans."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfadv

pytestmark = pytest.mark.usefixtures("unoptimised")

BUDGET = {"epsilon": 0.1, "value_range": (0, 1)}
WEIGHTS = np.random.default_rng(1).normal(size=(72, 2)).astype("f")
SIGNS = np.sign(WEIGHTS[:, 1] - WEIGHTS[:, 0]).reshape(6, 6, 2)


def linear(x):
    return tf.reshape(x, [-1, 72]) @ WEIGHTS


@pytest.fixture(scope="module")
def net():
    keras.utils.set_random_seed(0)
    stack = [layers.Conv2D(6, 3, activation="relu"), layers.Flatten(), layers.Dense(16, "relu"), layers.Dense(6)]
    return keras.Sequential([keras.Input((6, 6, 2)), *stack])


@pytest.fixture
def x(rng):
    return rng.uniform(0.2, 0.8, (8, 6, 6, 2)).astype("f")


KINDS = {
    "FGSM": (tfadv.FGSM, {}),
    "IFGSM": (tfadv.IFGSM, {}),
    "MIFGSM": (tfadv.MIFGSM, {}),
    "DIM": (tfadv.DIM, {"probability": 0}),
    "TAP": (tfadv.TAP, {"feature_weight": 0, "smoothness": 0}),
    "APGD": (tfadv.APGD, {"steps": 10}),
    "APGD-DLR": (tfadv.APGD, {"steps": 10, "loss": "dlr"}),
    "APGD-T": (tfadv.APGD, {"steps": 10, "loss": "targeted-dlr"}),
    "EOT": (tfadv.EOT, {"steps": 10, "samples": 2}),
    "Square": (tfadv.Square, {"steps": 1500}),
}


@pytest.mark.parametrize("name", KINDS)
def test_both_directions_reach_a_linear_models_optimum_and_the_config_is_whole(name, x):
    kind, settings = KINDS[name]
    attack = kind.from_config(kind(linear, **BUDGET, **settings).get_config())
    labels = np.zeros(len(x), int)
    np.testing.assert_allclose(attack(x, labels), x + 0.1 * SIGNS, atol=1e-5)
    np.testing.assert_allclose(attack(x, target=labels), x - 0.1 * SIGNS, atol=1e-5)


def test_rfgsm_spends_a_third_at_random(x):
    attack = tfadv.RFGSM(linear, **BUDGET)
    for sign, attacked in ((1, attack(x, [0] * 8)), (-1, attack(x, target=0))):
        gains = np.round((attacked - x) * SIGNS * sign / 0.1, 3)
        assert set(np.unique(gains)) == {np.float32(0.333), 1} and 0.4 < np.mean(gains == 1) < 0.6


@pytest.mark.parametrize("norm", [np.inf, 2])
def test_pgd_and_mifgsm_equal_cleverhans(net, x, norm):
    pgd = pytest.importorskip("cleverhans.tf2.attacks.projected_gradient_descent").projected_gradient_descent
    mim = pytest.importorskip("cleverhans.tf2.attacks.momentum_iterative_method").momentum_iterative_method
    y, theirs = (
        np.arange(8) % 6,
        {"eps": 0.3, "eps_iter": 0.05, "nb_iter": 10, "norm": norm, "clip_min": 0, "clip_max": 1},
    )
    ours = {"epsilon": 0.3, "step_size": 0.05, "steps": 10, "norm": norm, "value_range": (0, 1), "random_start": False}
    np.testing.assert_allclose(tfadv.PGD(net, **ours)(x, y), pgd(net, tf.constant(x), y=y, **theirs), atol=1e-5)
    expected = mim(net, tf.constant(x), y=y, sanity_checks=False, **theirs)
    np.testing.assert_allclose(tfadv.MIFGSM(net, **ours)(x, y), expected, atol=1e-5)


def test_apgd_closes_in_on_a_peak_inside_the_ball(rng):
    peak = rng.uniform(0.3, 0.7, (1, 20)).astype("f")

    def model(x):
        return tf.stack([tf.ones(tf.shape(x)[:1]), -tf.reduce_sum((x - peak) ** 2, 1)], 1)

    attacked = tfadv.APGD(model, epsilon=0.4, value_range=(0, 1))(np.full((3, 20), 0.5, "f"), [0] * 3)
    assert np.abs(attacked - peak).max() < 0.02


def test_targeted_restarts_find_the_one_class_within_reach():
    slopes, biases = np.float32([[0, 0.1, 0.1, 0, 0, 0], [0, 0, 0, 40, 0, 0]]), np.float32([10, 9, 8.9, 7, 0, 0])
    x = np.full((1, 2), 0.5, "f")

    def model(x):
        return (x - 0.5) @ slopes + biases

    attack = tfadv.APGD(model, loss="targeted-dlr", steps=3, random_start=False, restarts=3, **BUDGET)
    assert np.argmax(model(attack(x, [0]))) == 3


def test_square_needs_only_a_python_function(x):
    def model(x):
        return np.asarray(x).reshape(len(x), -1) @ WEIGHTS

    for norm, epsilon in (("inf", 0.1), (2, 1.0)):
        change = tfadv.Square(model, epsilon=epsilon, norm=norm, value_range=(0, 1), steps=300)(x, [0] * 8) - x
        slope = WEIGHTS[:, 1] - WEIGHTS[:, 0]
        best = epsilon * np.linalg.norm(slope, 1 if norm == "inf" else 2)
        assert (np.reshape(change, (8, -1)) @ slope > 0.7 * best).all()


def test_eot_follows_the_mean_gradient(x):
    def mirror_or_not(x):
        return tf.where(tf.random.uniform(()) < 0.5, x, 3 * x[:, ::-1])

    attacked = tfadv.EOT(linear, transform=mirror_or_not, samples=400, steps=1, random_start=False, **BUDGET)
    slope = (WEIGHTS[:, 1] - WEIGHTS[:, 0]).reshape(6, 6, 2)
    attacked = tfadv.EOT.from_config({**attacked.get_config(), "model": lambda x: 1e-3 * linear(x)})(x, [0] * 8)
    assert np.mean(np.sign(attacked - x) == np.sign(slope + 3 * slope[::-1])) > 0.93


def test_an_ensemble_averages_logits_and_is_saved(net, x, tmp_path):
    other = keras.Sequential([keras.Input((6, 6, 2)), layers.Flatten(), layers.Dense(6, "softmax")])
    attack = tfadv.MIFGSM(tfadv.Ensemble([net, other], [1, 3]), **BUDGET)
    by_hand = tfadv.MIFGSM(lambda x: net(x) / 4 + 0.75 * tf.math.log(other(x)), **BUDGET)
    np.testing.assert_allclose(attack(x), by_hand(x), atol=1e-6)
    keras.Sequential([keras.Input((6, 6, 2)), attack]).save(tmp_path / "a.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "a.keras")(x), attack(x))


def test_tap_follows_its_formula(net, x):
    convolution, flatten, dense, _ = net.layers
    labels, attacked = np.arange(8) % 6, tf.constant(x)

    def roots(x):
        return [
            tf.sqrt(layer + 1e-6) * tf.sign(layer)
            for layer in (flatten(convolution(x)), dense(flatten(convolution(x))))
        ]

    for _ in range(3):
        with tf.GradientTape() as tape:
            tape.watch(attacked)
            score = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, net(attacked))
            score += 30 * sum(tf.reduce_mean((a - b) ** 2, 1) for a, b in zip(roots(attacked), roots(x), strict=True))
            score -= tf.reduce_mean(tf.abs(layers.AveragePooling2D(3, 1, "same")(attacked - x)), [1, 2, 3])
        attacked += 0.1 / 3 * tf.sign(tape.gradient(score, attacked))
    tap, plain = (kind(net, steps=3, **BUDGET)(x, labels) for kind in (tfadv.TAP, tfadv.IFGSM))
    assert np.mean(np.abs(tap - attacked) < 1e-5) > 0.98 > np.mean(np.abs(plain - attacked) < 1e-5)


def test_dim_is_random(net, x):
    dim = tfadv.DIM(net, **BUDGET)
    assert (dim(x).numpy() != dim(x, seed=1).numpy()).any()


def test_fff_excites_a_layer_as_far_as_it_can_and_is_saved_without_its_model(x, tmp_path):
    model = keras.Sequential([keras.Input((6, 6, 2)), layers.Flatten(), layers.Dense(1, "relu")])
    model.set_weights([SIGNS.reshape(-1, 1), np.float32([100])])
    fff = tfadv.FFF(model, steps=30, **BUDGET)
    np.testing.assert_allclose(tf.function(fff)(x), x + 0.1 * SIGNS, atol=1e-6)
    keras.Sequential([keras.Input((None, None, 2)), fff]).save(tmp_path / "fff.keras")
    tiled = keras.saving.load_model(tmp_path / "fff.keras")(np.full((1, 9, 4, 2), 0.5, "f"))
    np.testing.assert_allclose(tiled[0], 0.5 + 0.1 * np.tile(SIGNS, (2, 1, 1))[:9, :4], atol=1e-6)


def test_the_named_one_of_several_inputs_is_attacked(x):
    image, side = keras.Input((6, 6, 2), name="image"), keras.Input((1,), name="side")
    dense = layers.Dense(2, use_bias=False)
    model = keras.Model([side, image], dense(layers.Flatten()(image)) * side)
    dense.set_weights([WEIGHTS])
    sides = np.float32([[1], [-1]] * 4)
    attack, expected = tfadv.IFGSM(model, input="image", **BUDGET), x + 0.1 * SIGNS * sides[..., None, None]
    by_name, by_place = attack({"image": x, "side": sides}, [0] * 8), attack([sides, x], [0] * 8)
    np.testing.assert_allclose([by_name["image"], by_place[1]], [expected] * 2, atol=1e-5)
    np.testing.assert_array_equal(by_name["side"], sides)
    with pytest.raises(ValueError, match="input="):
        tfadv.IFGSM(model, **BUDGET)({"image": x, "side": sides})
