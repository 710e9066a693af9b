"""What every attack layer must do."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfadv

pytestmark = pytest.mark.usefixtures("unoptimised")

ATTACKS = {
    "nrdm": lambda model, **settings: tfadv.NRDM(features=model, **settings),
    "houdini": lambda model, **settings: tfadv.Houdini(model, random_start=True, **settings),
    "pgd": tfadv.PGD,
    "apgd": lambda model, **settings: tfadv.APGD(model, loss="targeted-dlr", restarts=2, **settings),
    "probit": lambda model, **settings: tfadv.Probit(model, samples=2, **settings),
}


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    stack = [layers.Rescaling(1 / 255), layers.Conv2D(4, 3), layers.BatchNormalization(), layers.Dropout(0.5)]
    return keras.Sequential([keras.Input((8, 8, 3)), *stack, layers.Flatten(), layers.Dense(5)])


@pytest.fixture(
    scope="module",
    params=["nrdm", "houdini", *(pytest.param(name, marks=pytest.mark.slow) for name in ("pgd", "apgd", "probit"))],
)
def make(request, model):
    def make(victim=model, **settings):
        return ATTACKS[request.param](victim, **{"epsilon": 8, "value_range": (0, 255), "steps": 3, **settings})

    return make


@pytest.fixture(scope="module")
def attack(make):
    return make()


@pytest.fixture
def x(rng):
    return rng.integers(0, 256, (4, 8, 8, 3)).astype("f")


def change(attacked, x):
    return (np.asarray(attacked).astype(float) - x).reshape(len(x), -1)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float16", "float32", "float64"])
def test_the_dtype_is_kept_and_the_budget_holds(attack, x, dtype):
    attacked = attack(x.astype(dtype), epsilon=7.7).numpy()
    assert (attacked.shape, attacked.dtype) == (x.shape, dtype)
    assert 7 <= np.abs(change(attacked, x)).max() <= 7.7 + 2e-5
    assert attacked.min() >= 0 and attacked.max() <= 255


def test_l2_with_an_epsilon_for_each_example(make, x):
    for inputs in (x, x.astype("uint8")):
        sizes = np.linalg.norm(change(make(norm=2)(inputs, epsilon=[0, 10, 20, 40]), x), axis=1)
        assert (sizes <= np.array([0, 10, 20, 40]) + 1e-3).all() and (sizes[1:] > [7, 14, 28]).all()


def test_a_range_for_each_channel(make, x):
    attacked = make(value_range=([0, 50, 100], [255, 200, 150]))(np.clip(x, [0, 50, 100], [255, 200, 150])).numpy()
    np.testing.assert_array_equal([attacked.min((0, 1, 2)), attacked.max((0, 1, 2))], [[0, 50, 100], [255, 200, 150]])


@pytest.mark.parametrize("shape", [(8, 8), (4, 8, 8), (8, 8, 3), (4, 8, 8, 1), (4, 8, 8, 3)])
def test_only_the_region_changes(attack, x, shape, rng):
    region = rng.random(shape) < 0.5
    inside = np.broadcast_to(region[..., None] if shape[-1] == 8 else region, x.shape)
    changed = attack(x, region=region).numpy() != x
    assert not changed[~inside].any() and changed[inside].mean() > 0.7


def test_randomness_follows_the_seed_and_the_example(attack, make, x):
    first = attack(x).numpy()
    np.testing.assert_array_equal(make()(x), first)
    assert np.mean(np.abs(attack(x[2:3]) - first[2:3]) < 1e-3) > 0.99
    np.testing.assert_array_equal(attack(x, seed=5), make(seed=5)(x))
    if isinstance(attack, tfadv.APGD):
        return  # On a linear model, its first step erases the random start.
    assert (attack(x, seed=[0, 0, 0, 5]).numpy() != first).any((1, 2, 3)).tolist() == [False, False, False, True]
    step = tf.function(lambda: attack(x, training=True))
    assert (step().numpy() != step().numpy()).any()


def test_batch_size_epsilon_and_steps_do_not_retrace(make, x):
    attack = make()
    for size in (1, 2, 3, 4):
        attack.steps = size
        attack(x[:size], epsilon=size)
    assert attack._graph.trace_count == 1


def test_in_a_pipeline_and_in_a_model(attack, x):
    expected = attack(x)
    (piped,) = tf.data.Dataset.from_tensor_slices(x).batch(8).map(attack)
    np.testing.assert_allclose(piped, expected, atol=1e-4)
    np.testing.assert_allclose(
        keras.Sequential([keras.Input((8, 8, 3)), attack]).predict(x, verbose=0), expected, atol=1e-4
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="outside value_range"):
        list(tf.data.Dataset.from_tensors(2 * x).map(attack))


def test_an_empty_batch_comes_back(attack, x):
    assert attack(x[:0]).shape == (0, 8, 8, 3)
    assert tf.function(attack, input_signature=[tf.TensorSpec([None, 8, 8, 3])])(x[:0]).shape == (0, 8, 8, 3)


def test_layers_around_it_train_and_the_victim_stays_as_it_was(make, model, x):
    before, attack = model.get_weights(), make()
    attack.trainable = False
    first = keras.layers.Dense(3, activation="sigmoid")
    outer = keras.Sequential([keras.Input((8, 8, 3)), first, keras.layers.Rescaling(255), attack])
    kernel = first.kernel.numpy()
    outer.compile("sgd", "mse")
    outer.fit(x / 255, x, verbose=0)
    assert (first.kernel.numpy() != kernel).any() and model.trainable and not attack.weights
    np.testing.assert_equal(model.get_weights(), before)


def test_mixed_precision_does_not_round_the_input(make, attack, x):
    attacked = make(dtype="mixed_float16")(x * 0.9)
    np.testing.assert_array_equal(attacked, attack(x * 0.9))


def test_saving_and_cloning(attack, x, tmp_path):
    outer = keras.Sequential([keras.Input((8, 8, 3)), attack])
    outer.save(tmp_path / "attack.keras")
    for copy in (keras.saving.load_model(tmp_path / "attack.keras"), keras.models.clone_model(outer)):
        np.testing.assert_array_equal(copy(x), attack(x))


@pytest.mark.filterwarnings("ignore:The object being serialized")
def test_an_unregistered_function_runs_but_is_not_saved(make, model, attack, x, tmp_path):
    if isinstance(attack, tfadv.Probit):
        pytest.skip("Probit needs a Keras model")
    outer = keras.Sequential([keras.Input((8, 8, 3)), make(lambda x: model(x))])
    assert np.mean(np.abs(outer(x) - attack(x)) < 1e-3) > 0.99
    with pytest.raises(ValueError, match="register_keras_serializable"):
        outer.save(tmp_path / "attack.keras")
    attack.save(tmp_path / "attack.keras")
    with pytest.raises(ValueError, match="register_keras_serializable"):
        outer.layers[0].save(tmp_path / "attack.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "attack.keras")(x), attack(x))


@pytest.mark.parametrize("cut", [tf.round, tf.sign, lambda x: x * np.nan])
def test_a_cut_gradient_is_an_error(make, model, x, cut):
    with pytest.raises(ValueError, match="gradient"):
        make(model, preprocess=cut)(x)


def test_a_region_without_a_batch_axis_in_a_pipeline(attack, x):
    region = np.arange(64).reshape(8, 8, 1) >= 48
    (attacked,) = tf.data.Dataset.from_tensor_slices(x).batch(8).map(lambda x: attack(x, region=region))
    assert (attacked.numpy() != x).any((0, 2, 3)).tolist() == [False] * 6 + [True] * 2


def test_a_list_of_arrays_keeps_its_dtype_and_fixed_settings_cannot_be_assigned(attack, x):
    assert attack(list(x.astype("uint8"))).dtype == tf.uint8
    name = "loss" if isinstance(attack, tfadv.APGD) else "momentum"
    with pytest.raises(AttributeError, match=f"{name}="):
        setattr(attack, name, 0)


@pytest.mark.parametrize(
    ("settings", "prepare", "message"),
    [
        ({"value_range": (0, 1), "epsilon": 16}, None, "use 0.0627"),
        ({"value_range": (0, 1), "epsilon": 0.1}, lambda x: x, "outside value_range"),
        ({"epsilon": 0.3}, lambda x: x.astype("uint8"), "allows no change"),
        ({}, lambda x: x / 255, r"value_range=\(0, 1\)"),
        ({}, lambda x: x * np.nan, "NaN"),
        ({"value_range": (255, 0)}, None, "low < high"),
        ({"epsilon": -1}, None, "epsilon"),
        ({"steps": 2.5}, None, "steps"),
        ({"norm": 3}, None, "norm"),
    ],
)
def test_misuse_is_explained(make, x, settings, prepare, message):
    with pytest.raises(ValueError, match=message):
        make(**settings)(prepare(x))
