"""Houdini, PGD and Probit against the known optimum of a linear model."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfadv

pytestmark = pytest.mark.usefixtures("unoptimised")

RANGE = {"value_range": (-50, 50)}
DUAL = {"inf": 1, 2: 2}
WEIGHTS = np.random.default_rng(1).normal(size=(12, 2)).astype("f")
SLOPE = WEIGHTS[:, 1] - WEIGHTS[:, 0]


def linear(x):
    return x @ WEIGHTS


def keras_linear(activation=None):
    model = keras.Sequential([keras.Input((12,)), keras.layers.Dense(2, activation, use_bias=False)])
    model.set_weights([WEIGHTS])
    return model


@pytest.fixture
def x(rng):
    return rng.normal(size=(8, 12)).astype("f")


def truth(x):
    return (x @ SLOPE > 0).astype(int)


def optimum(x, epsilon, norm="inf"):
    direction = np.sign(SLOPE) if norm == "inf" else SLOPE / np.linalg.norm(SLOPE)
    return x - epsilon * np.sign(x @ SLOPE)[:, None] * direction


@pytest.mark.parametrize("norm", DUAL)
@pytest.mark.parametrize("kind", [tfadv.Houdini, tfadv.PGD])
def test_both_directions_end_at_the_optimum(kind, norm, x):
    attack = kind(linear, epsilon=0.3, norm=norm, steps=30, **RANGE)
    for attacked in (attack(x), attack(x, truth(x)), attack(x, target=1 - truth(x))):
        np.testing.assert_allclose(attacked, optimum(x, 0.3, norm), atol=1e-3)
    np.testing.assert_allclose(attack(x, target=truth(x)), optimum(x, -0.3, norm), atol=1e-3)


MODELS = {
    "huge logits": lambda: lambda x: 1e4 * linear(x),
    "tiny logits": lambda: lambda x: 1e-12 * linear(x),
    "Keras softmax": lambda: keras_linear("softmax"),
    "saturated softmax": lambda: lambda x: tf.reshape(tf.nn.softmax(1e3 * linear(x)), (-1, 1, 2)),
    "written softmax": lambda: lambda x: tf.exp(linear(x)) / tf.reduce_sum(tf.exp(linear(x)), 1, keepdims=True),
    "log of a clipped softmax": lambda: (
        lambda x: tf.math.log(tf.clip_by_value(tf.nn.softmax(1e3 * linear(x)), 1e-7, 1))
    ),
    "one logit": lambda: lambda x: x @ SLOPE[:, None],
    "saturated sigmoid": lambda: lambda x: tf.sigmoid(1e3 * x @ SLOPE[:, None])[:, 0],
    "written sigmoid": lambda: lambda x: 1 / (1 + tf.exp(-x @ SLOPE[:, None] / 2)),
    "saturated softmax in a tf.function": lambda: tf.function(lambda x: tf.nn.softmax(linear(x) * 3)),
}


@pytest.mark.parametrize("kind", [tfadv.Houdini, tfadv.PGD])
@pytest.mark.parametrize("name", MODELS)
def test_every_way_to_end_a_model_is_attacked_alike(kind, name, x):
    model = MODELS[name]()
    np.testing.assert_allclose(kind(model, epsilon=0.3, **RANGE)(x, truth(x)), optimum(x, 0.3), atol=1e-5)
    assert tfadv.Scorer(model)(x, truth(x))["top1"] == 1


def test_logits_that_happen_to_lie_in_0_to_1_are_not_taken_for_probabilities():
    assert tfadv.Scorer(lambda x: x).predict([[0.2], [0.4]]).tolist() == [1, 1]


def test_the_papers_sigma_survives_large_gaps(x):
    attack = tfadv.Houdini(lambda x: 200 * linear(x), epsilon=0.3, sigma=1, **RANGE)
    np.testing.assert_allclose(attack(x), optimum(x, 0.3), atol=1e-5)


@pytest.mark.parametrize("norm", DUAL)
def test_the_smallest_change_is_the_distance_to_the_boundary(norm, x):
    labels = truth(x)
    labels[0] = 1 - labels[0]  # Already wrong, so it needs no change.
    attacked = tfadv.Houdini(linear, epsilon=10, norm=norm, steps=80, **RANGE)(x, labels, level=0).numpy()
    distance = np.abs(x @ SLOPE) / np.linalg.norm(SLOPE, DUAL[norm])
    distance[0] = 0
    assert (truth(attacked) != labels).all()
    np.testing.assert_allclose(np.linalg.norm(attacked - x, float(norm), 1), distance, rtol=0.03)


def test_the_smallest_change_survives_rounding(rng):
    x = rng.integers(-20, 20, (8, 12)).astype(np.int16)
    attacked = tfadv.Houdini(linear, epsilon=25, steps=60, **RANGE)(x, level=0).numpy()
    assert (truth(attacked) != truth(x)).all()
    np.testing.assert_array_equal(np.abs(attacked - x).max(1), np.ceil(np.abs(x @ SLOPE) / np.abs(SLOPE).sum()))


def test_the_best_iterate_is_returned():
    def narrow(x):  # Wrong only near 1, and the fixed step jumps back and forth across that.
        return tf.concat([tf.zeros_like(x), 0.2 - tf.abs(x - 1)], 1)

    settings = {"epsilon": 5, "steps": 2, "step_size": 0.9, "momentum": 0, **RANGE}
    assert tfadv.Houdini(narrow, **settings)([[0.0]], [0]).numpy()[0, 0] == pytest.approx(0.9)
    assert tfadv.Houdini(narrow, keep_best=False, **settings)([[0.0]], [0]).numpy()[0, 0] == pytest.approx(1.8)


def test_the_loop_does_not_return_to_python(x):
    graph = tf.function(tfadv.Houdini(linear, epsilon=1, **RANGE)).get_concrete_function(x).graph.as_graph_def()
    ops = {node.op for function in graph.library.function for node in function.node_def}
    assert "StatelessWhile" in ops or "While" in ops
    assert not any("PyFunc" in op for op in ops)


def test_labels_in_any_form(x):
    attack, labels = tfadv.Houdini(linear, epsilon=0.3, **RANGE), truth(x)
    for form in (labels.tolist(), labels[:, None], np.eye(2)[labels], labels.astype("f"), labels.astype(bool)):
        np.testing.assert_array_equal(attack(x, form), attack(x, labels))
    for form, message in (
        (labels + 1, "not one of the model's 2"),
        (labels[:3], "3 rows"),
        (np.ones((8, 2)), "multi_label"),
    ):
        with pytest.raises(ValueError, match=message):
            attack(x, form)


def test_several_outputs_and_preprocessing(x):
    def model(x):
        return {"scores": linear(x - 1), "other": x}

    attack = tfadv.PGD(model, epsilon=0.3, output="scores", preprocess=lambda x: x + 1, **RANGE)
    np.testing.assert_allclose(attack(x), optimum(x, 0.3), atol=1e-5)
    with pytest.raises(ValueError, match="output="):
        tfadv.PGD(model, epsilon=0.3, **RANGE)(x)


def test_probit_averages_noisy_models(x):
    def run(**settings):
        return tfadv.Probit(keras_linear(), epsilon=0.3, norm=2, steps=1, random_start=False, **RANGE, **settings)(x)

    errors = [
        np.abs(run(samples=n, noise=noise) - optimum(x, 0.3, 2)).mean() for n, noise in ((1, 0), (100, 0.05), (1, 0.05))
    ]
    assert errors[0] < 1e-6 < errors[1] < errors[2] / 2


def test_a_runner_up_that_is_hard_to_move_is_no_trap(rng):
    weights = rng.normal(size=(100, 10)).astype("f")
    weights[:, 1] = weights[:, 0] + 0.01 * weights[:, 1]
    bias = np.float32([10, 9, *[0] * 8])
    x = rng.normal(0, 0.05, (50, 100)).astype("f")

    def model(x):
        return x @ weights + bias

    gaps = model(x) - model(x)[:, :1]
    optimum = np.mean((gaps + 0.1 * np.abs(weights - weights[:, :1]).sum(0)).max(1) <= 0)
    attacked = tfadv.Houdini(model, epsilon=0.1, **RANGE)(x, np.zeros(50))
    assert tfadv.Scorer(model)(attacked, np.zeros(50))["top1"] <= optimum + 0.1 < 0.5


def test_a_generous_epsilon_does_not_inflate_the_smallest_change(x):
    x = x / 1000
    attacked = tfadv.Houdini(linear, epsilon=10, steps=60, **RANGE)(x, level=0)
    np.testing.assert_allclose(np.abs(attacked - x).max(1), np.abs(x @ SLOPE) / np.abs(SLOPE).sum(), rtol=0.05)


def test_an_example_without_a_gradient_is_reported_and_spoils_no_other(x, capfd):
    def model(x):
        return linear(tf.concat([tf.stop_gradient(x[:1]), x[1:]], 0))

    attack = tfadv.Houdini(model, epsilon=0.3, sigma=1e-3, **RANGE)
    np.testing.assert_allclose(attack(x)[1:], optimum(x, 0.3)[1:], atol=1e-5)
    assert "were not attacked" in capfd.readouterr().err
    with pytest.raises(ValueError, match="gradient was zero"):
        attack(x[:1])


def test_an_error_while_tracing_leaves_tf_distribute_usable():
    def broken(x):
        return tf.map_fn(lambda row: row[0, 0, 0], x)

    with pytest.raises(ValueError):
        tfadv.PGD(broken, epsilon=0.1, value_range=(0, 1))(np.zeros((2, 3), "f"), [0, 1])
    assert tf.compat.v1.get_variable_scope().caching_device is None  # Or `strategy.scope()` would raise.
