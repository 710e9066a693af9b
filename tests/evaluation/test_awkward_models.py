"""Models and inputs that are ordinary for their owners, each against a closed form or a plain twin."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfadv

pytestmark = pytest.mark.usefixtures("unoptimised")

UNIT = {"value_range": (0, 1)}
BUDGET = {"epsilon": 4 / 255, "curve": [], **UNIT}


def failed(report):
    return {check["name"] for check in report.results["checks"] if not check["passed"]}


def summing(*first):
    """A model of five steps that says yes if their sum is above 1."""
    model = keras.Sequential([keras.Input((5, 1)), *first, layers.Flatten(), layers.Dense(1, "sigmoid")])
    model.layers[-1].set_weights([np.ones((5, 1)), -np.ones(1)])
    return model


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize("masked", [False, True])
def test_padding_stays(masked, rng):
    lengths = np.arange(60) % 4 + 1
    x = (rng.uniform(0.2, 0.6, (60, 5, 1)) * (np.arange(5) < lengths[:, None])[..., None]).astype("f")
    model, given = (summing(layers.Masking()), None) if masked else (summing(), lengths)
    total = x.sum((1, 2))
    report = tfadv.evaluate(model, (x, total > 1), lengths=given, epsilon=0.05, curve=[], **UNIT)
    assert report.worst_case == np.mean(np.abs(total - 1) > 0.05 * lengths) and not failed(report)
    assert not tfadv.PGD(model, epsilon=0.05, **UNIT)(x, lengths=given).numpy()[x == 0].any()


def test_a_masked_step_stays_masked_while_gradients_are_taken(rng):
    lengths = np.arange(60) % 4 + 1
    x = (rng.uniform(0.2, 0.8, (60, 5, 1)) * (np.arange(5) < lengths[:, None])[..., None]).astype("f")
    model = keras.Sequential(
        [keras.Input((5, 1)), layers.Masking(), layers.GlobalAveragePooling1D(), layers.Dense(1, "sigmoid")]
    )
    model.set_weights([np.ones((1, 1)), np.float32([-0.5])])
    mean = x.sum((1, 2)) / lengths
    report = tfadv.evaluate(model, (x, mean > 0.5), epsilon=0.05, curve=[], **UNIT)
    assert report.attacks["Houdini"] == np.mean(np.abs(mean - 0.5) > 0.05) and report.status == "measured"


def test_large_values_keep_the_budget_or_are_refused(rng):
    x = rng.uniform(1e6, 1e6 + 1, (8, 5, 1))
    attack = tfadv.PGD(summing(layers.Rescaling(1, -1e6)), epsilon=0.1, value_range=(1e6, 1e6 + 1), steps=3)
    assert np.abs(attack(x.astype("f")).numpy() - x.astype("f")).max() == 0.0625  # The next float32 is 0.125 away.
    with pytest.raises(ValueError, match="float32"):
        attack(x)
    with pytest.raises(ValueError, match="float32"):
        tfadv.Noise(epsilon=1, value_range=(0, 2**31))(np.int32([[2**30 + 1]]))


def test_bounds_from_the_data_may_have_a_constant_column(linear):
    x = linear.x.reshape(96, 36) * (np.arange(36) != 3)
    model = keras.Sequential([keras.Input((36,)), linear.model.layers[-1]])
    report = tfadv.evaluate(
        model, (x, np.argmax(model(x), 1)), attacks="pgd", epsilon=0.02, value_range=(x.min(0), x.max(0))
    )
    assert 0 < report.worst_case < 1
    assert not tfadv.PGD(model, epsilon=0.02, value_range=(x.min(0), x.max(0)))(x).numpy()[:, 3].any()


def test_a_fractional_budget_on_integers_is_reported_as_what_it_allows(linear):
    data = np.rint(255 * linear.x).astype("uint8"), linear.y
    report = tfadv.evaluate(linear.model, data, epsilon=4.9, value_range=(0, 255), preprocess=lambda x: x / 255)
    assert report.results["epsilon"] == 4 and report.worst_case == linear.survivors(4 / 255).mean()
    assert report.verdict.startswith("Within L-inf 4,") and "4.9 allows 4" in report.verdict
    with pytest.warns(UserWarning, match="4.9 allows 4"):
        tfadv.Noise(epsilon=4.9, value_range=(0, 255))(data[0])


def test_batch_norm_in_training_mode_is_found_and_its_statistics_stay(linear):
    norm = layers.BatchNormalization(center=False, scale=False)
    norm.build((None, 5))
    before = norm.get_weights()

    def model(x):
        return norm(linear.model(x), training=True)

    report = tfadv.evaluate(model, linear.data, attacks="fgsm", **BUDGET)
    assert "batch" in failed(report) and report.status == "inconclusive"
    attack, scorer = tfadv.FGSM(model, epsilon=0.1, **UNIT), tfadv.Scorer(model)
    for _ in range(2):
        scorer(attack(linear.x), linear.y)
    np.testing.assert_equal(norm.get_weights(), before)


def test_rare_luck_is_found(linear):
    def model(x):
        return linear.model(x) * tf.where(tf.random.uniform([tf.shape(x)[0], 1]) < 0.03, -1.0, 1.0)

    assert "determinism" in failed(tfadv.evaluate(model, linear.data, attacks="fgsm", **BUDGET))


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_checks_run_on_an_error_metric_in_any_unit(scale, linear):
    @dataclasses.dataclass(frozen=True)
    class AbsoluteError(tfadv.tasks.Task):
        higher_is_better = False

        def predict(self, outputs):
            return outputs

        def statistics(self, outputs, labels):
            return tf.stack([self.loss(outputs, labels), tf.ones(tf.shape(outputs)[:1])], 1)

        def loss(self, outputs, labels):
            return tf.abs(outputs - labels)[:, 0]

        def terms(self, outputs, labels, targeted):
            return tfadv.tasks.Terms(tf.abs(outputs - labels), tf.ones_like(outputs))

    misleading = tf.custom_gradient(lambda x: (x, lambda upstream: upstream[:, ::-1]))
    x, exact = linear.x[:16], scale * (0.01 + 4 / 255 * np.abs(linear.weights[:, 0]).sum())
    data = x, scale * (linear.model(x).numpy()[:, :1] + 0.01)
    report = tfadv.evaluate(
        lambda x: scale * linear.model(misleading(x))[:, :1], data, AbsoluteError(), attacks="pgd", **BUDGET
    )
    assert report.status == "masked" and report.worst_case == pytest.approx(exact, rel=0.1)
    assert f" to {report.worst_case:.4g}." in report.verdict.replace(",", "")


@pytest.mark.parametrize(
    "mean", [lambda parts: layers.Average()(parts), lambda parts: tf.reduce_mean(tf.stack(parts), 0)]
)
def test_a_mean_of_saturated_softmaxes_is_measured(linear, mean):
    report = tfadv.evaluate(
        lambda x: mean([tf.nn.softmax(s * linear.model(x)) for s in (1e4, 2e4)]), linear.data, **BUDGET
    )
    assert (report.worst_case, report.status) == (linear.survivors(4 / 255).mean(), "measured")


def test_an_input_that_has_little_say_raises_no_alarm_and_its_result_fits_the_model(linear):
    image, side = keras.Input((6, 6, 1), name="image"), keras.Input((5,), name="side")
    model = keras.Model({"image": image, "side": side}, linear.model(image) + 100 * side)
    inputs = {"image": linear.x, "side": np.eye(5, dtype="f")[linear.y]}
    report = tfadv.evaluate(model, (inputs, linear.y), input="image", **BUDGET)
    assert (report.worst_case, report.status) == (1, "measured")
    assert model(tfadv.FGSM(model, input="image", epsilon=0.1, **UNIT)(inputs)).shape == (96, 5)


def test_sigmoids_that_tie_at_1_give_the_owners_answer(linear):
    model = keras.Sequential([linear.model, layers.Rescaling(100), layers.Activation("sigmoid")])
    report = tfadv.evaluate(model, linear.data, attacks="houdini", **BUDGET)
    assert report.worst_case < report.clean == np.mean(np.argmax(model(linear.x), 1) == linear.y) < 0.8


def test_a_background_that_a_relu_hides_is_attacked(rng):
    x = (rng.uniform(0.5, 0.9, (200, 8, 8)) * (rng.random((200, 8, 8)) < 0.3)).repeat(2, 1).repeat(2, 2).astype("f")
    weights = rng.normal(size=(64, 1)).astype("f")
    hiding = layers.AveragePooling2D(2), layers.Rescaling(1, -0.07), layers.ReLU(), layers.Flatten()
    model = keras.Sequential([keras.Input((16, 16, 1)), *hiding, layers.Dense(1, "sigmoid")])
    model.set_weights([weights, np.zeros(1)])
    y = model(x).numpy()[:, 0] > 0.5
    against = np.sign(weights).reshape(8, 8).repeat(2, 0).repeat(2, 1) * np.where(y, -1, 1)[:, None, None]
    exact = np.mean((model(np.clip(x + 0.1 * against, 0, 1)).numpy()[:, 0] > 0.5) == y)
    assert tfadv.evaluate(model, (x[..., None], y), epsilon=0.1, curve=[], **UNIT).worst_case == exact


def test_a_siamese_model(linear):
    probe, reference = (keras.Input((6, 6, 1), name=name) for name in ("probe", "reference"))
    model = keras.Model(
        [probe, reference], layers.Dot(1, normalize=True)([linear.model(probe), linear.model(reference)])
    )
    report = tfadv.evaluate(model, ([linear.x, linear.x], np.ones(96)), input="probe", attacks="pgd", **BUDGET)
    assert report.clean == 1 and not failed(report)


@pytest.mark.parametrize("kind", ["preprocess", "saved"])
def test_a_grouped_convolution_is_attacked_as_in_a_plain_model(kind, rng, tmp_path):
    model = keras.Sequential([keras.Input((6, 6, 4)), layers.Conv2D(4, 3, groups=2), layers.Flatten(), layers.Dense(3)])
    x, settings = rng.random((4, 6, 6, 4), "f"), {"epsilon": 0.1, **UNIT}
    model.export(tmp_path, verbose=False)
    other = (
        tfadv.FGSM(tfadv.load_model(tmp_path), **settings)
        if kind == "saved"
        else tfadv.FGSM(model, preprocess=lambda x: x * 1, **settings)
    )
    np.testing.assert_array_equal(other(x), tfadv.FGSM(model, **settings)(x))


@pytest.mark.parametrize(
    ("task", "shape"), [(tfadv.tasks.Classification(), (3,)), (tfadv.tasks.Segmentation(), (2, 2, 3))]
)
def test_houdinis_loss_under_xla(task, shape, rng):
    loss, scores, labels = (
        tfadv.HoudiniLoss(task),
        rng.normal(size=(4, *shape)).astype("f"),
        rng.integers(0, 3, (4, *shape[:-1])),
    )
    compiled = tf.function(loss, jit_compile=True)
    assert compiled(labels, scores).numpy() == pytest.approx(loss(labels, scores).numpy(), rel=1e-5)
    assert np.isnan(compiled(labels + 3, scores))


def test_a_stateful_rnn_is_explained():
    model = keras.Sequential([keras.Input((3, 2), batch_size=2), layers.LSTM(2, stateful=True)])
    with pytest.raises(ValueError, match="stateful=False"):
        tfadv.PGD(model, epsilon=0.1, **UNIT)


def test_the_wrong_task_is_named(linear):
    regressor = keras.Sequential([keras.Input((6, 6, 1)), layers.Flatten(), layers.Dense(1)])
    with pytest.raises(ValueError, match=r"fractions.*regressor"):
        tfadv.evaluate(regressor, (linear.x, linear.x.mean((1, 2, 3))), **BUDGET)
    regressor.compile("adam", keras.losses.MeanSquaredError())
    with pytest.raises(ValueError, match="looks like a regressor"):
        tfadv.PGD(regressor, epsilon=0.1, **UNIT)
    with pytest.raises(ValueError, match="embedding"):
        tfadv.evaluate(lambda x: tf.math.l2_normalize(linear.model(x), 1), linear.data, **BUDGET)
