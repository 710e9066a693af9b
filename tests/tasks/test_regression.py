import itertools

import keras
import numpy as np
import pytest
import sklearn.metrics
import tensorflow as tf

import tfadv
from tfadv.tasks import Regression

pytestmark = pytest.mark.usefixtures("unoptimised")
BUDGET = {"epsilon": 0.3, "value_range": (0, 1)}


def rows(task, outputs, labels):
    outputs = task.run(lambda x: x, tf.constant(outputs, tf.float32))
    return task.statistics(outputs, task.read_labels(tf.constant(labels), outputs)).numpy()


def linear(rng, outputs=1, noise=0.3, examples=48):
    """Many inputs lie near an end of the range, so the two sides differ, and the far one is often the worse."""
    weights, x = rng.normal(size=(8, outputs)).astype("f"), rng.beta(0.3, 0.3, (examples, 8)).astype("f")
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(outputs)])
    model.set_weights([weights, np.full(outputs, 6.0)])
    y = model(x).numpy() + noise * rng.normal(size=(examples, outputs)).astype("f")

    def errors(epsilon):
        """The signed errors at all corners of each example's box, as (corners, examples, outputs)."""
        corners = np.array([*itertools.product((-epsilon, epsilon), repeat=8)])
        return np.clip(x + corners[:, None], 0, 1) @ weights + 6 - y

    return model, x, y, errors


def test_metrics_equal_scikit_learns(rng):
    y = rng.uniform(1, 5, (40, 3))
    outputs = y + rng.normal(size=y.shape)
    assert Regression().pool(rows(Regression(), outputs, y)) == pytest.approx(
        {
            "mae": sklearn.metrics.mean_absolute_error(y, outputs),
            "rmse": sklearn.metrics.root_mean_squared_error(y.ravel(), outputs.ravel()),
            "abs_rel": sklearn.metrics.mean_absolute_percentage_error(y, outputs),
        }
    )
    task, in_ratio = Regression("within", 0.5), (outputs > 0) & (np.maximum(outputs / y, y / outputs) < 1.25)
    expected = {"within": np.mean(np.abs(outputs - y) <= 0.5), "delta1": in_ratio.mean()}
    assert task.pool(rows(task, outputs, y)) == pytest.approx(expected)


def test_labels_fit_in_any_form_but_no_other_shape():
    for outputs, labels in itertools.product([np.arange(3.0), np.arange(3.0)[:, None]], repeat=2):
        assert Regression().pool(rows(Regression(), outputs, labels + 2))["mae"] == 2
    for outputs, labels in (((2, 3), (2,)), ((2, 3, 4), (2, 4, 3)), ((2, 4, 4, 2), (2, 4, 4))):
        with pytest.raises(ValueError, match="Each label has the shape"):
            rows(Regression(), np.ones(outputs), np.ones(labels))


def test_invalid_pixels_count_for_nothing_and_maps_are_resized(rng):
    depth, task = rng.uniform(1, 5, (3, 8, 8)).astype("f"), Regression(invalid=0, unit="m")
    depth[0], depth[1, :3], depth[2, 0] = np.nan, 0, np.inf
    outputs, valid = tf.fill((3, 4, 4, 1), 2.0), np.isfinite(depth) & (depth != 0)
    assert task.pool(rows(task, outputs, depth))["mae"] == pytest.approx(np.abs(depth[valid] - 2).mean())
    with tf.GradientTape() as tape:
        tape.watch(outputs)
        gap = task.terms(outputs, task.read_labels(tf.constant(depth), outputs), False).gap
    gradient = tape.gradient(gap, outputs).numpy()
    assert np.isfinite(gradient).all() and not gradient[0].any() and gradient[1].any()
    image = np.full((8, 8, 3), 7, np.uint8)
    np.testing.assert_array_equal((task.draw(image, depth[1]) == image).all(-1), ~valid[1])
    assert [task.caption(answer) for answer in (depth[0], 2.5, np.arange(1, 10))] == [
        "no label",
        "2.5 m",
        "1 to 9 m, mean 5 m",
    ]


@pytest.mark.parametrize("metric", ["mae", "rmse", "abs_rel", "delta1", "within"])
def test_no_constant_beats_the_constant_answer(metric, rng):
    task, y = Regression(metric, 0.5 if metric == "within" else None), rng.gamma(2, 2, 30) + 1
    grid = np.linspace(1, 12, 2001)
    tried = task.metrics(rows(task, np.repeat(grid, 30), np.tile(y, len(grid))).reshape(len(grid), 30, -1).sum(1))
    best = (np.max if task.higher_is_better else np.min)(tried[metric])
    assert task.constant_answer(rows(task, y, y)) == pytest.approx(best, 2e-3)


def test_settings_are_checked_and_saved():
    assert [Regression(unit="%").unit, Regression("abs_rel", unit="m").unit, Regression("delta1").unit] == [
        " %",
        "",
        "%",
    ]
    task = Regression("rmse", unit="m", invalid=np.uint16(0))
    assert keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(task)) == task
    for settings in ({"metric": "mse"}, {"metric": "within"}, {"tolerance": 1}, {"invalid": "0"}, {"unit": 1}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            Regression(**settings)


@pytest.mark.parametrize("metric", ["mae", *(pytest.param(m, marks=pytest.mark.slow) for m in ("rmse", "abs_rel"))])
def test_houdini_finds_the_worse_side(metric, rng):
    model, x, y, errors = linear(rng)
    attack, own = tfadv.Houdini(model, Regression(metric), **BUDGET), model(x).numpy()
    for labels in (y, own):
        worst = np.abs(errors(0.3) + y - labels).max(0)
        np.testing.assert_allclose(np.abs(model(attack(x, labels)) - labels), worst, atol=1e-4)


@pytest.mark.parametrize(
    ("noise", "effort"),
    [(0.3, "standard"), *(pytest.param(*case, marks=pytest.mark.slow) for case in ((0, "standard"), (0.3, "quick")))],
)
def test_evaluate_is_exact_at_every_budget(noise, effort, rng):
    model, x, y, errors = linear(rng, noise=noise)
    report = tfadv.evaluate(model, (x, y[:, 0]), Regression(unit="kg"), effort=effort, **BUDGET)
    for point in report.results["curve"]:
        assert point["value"] == pytest.approx(np.abs(errors(point["epsilon"])).max(0).mean(), abs=1e-4)
    assert report.status == "measured" and f"to {report.worst_case:.4g} kg." in report.verdict
    assert report.results["model_calls"] <= 150 * len(x)
    assert report.meets(2 * report.worst_case) == (effort == "standard") and not report.meets(report.worst_case)


@pytest.mark.slow
@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("metric", ["mae", "rmse", "abs_rel", "delta1", "within"])
def test_evaluate_reaches_the_worst_corner(metric, outputs, rng):
    model, x, y, errors = linear(rng, outputs)
    task = Regression(metric, 1.5 if metric == "within" else None)
    report = tfadv.evaluate(model, (x, y), task, **BUDGET)
    corners = (errors(0.3) + y).reshape(-1, outputs)
    each = np.reshape(task.metrics(rows(task, corners, np.tile(y, (256, 1))))[metric], (256, -1))
    worst = each.min(0) if task.higher_is_better else each.max(0)
    assert report.examples["worst_case"].mean() == pytest.approx(worst.mean(), 1e-4 if outputs == 1 else 0.02)
    assert report.status == "measured"


@pytest.mark.slow
def test_a_depth_model_is_reported_and_resumed(rng, tmp_path, monkeypatch):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Conv2D(1, 3, padding="same")])
    x = rng.random((12, 16, 16, 3), "f")
    y = model(x).numpy()[..., 0] + 0.01
    y[:, :4], y[0] = 0, 0
    np.savez(tmp_path / "depth.npz", x=x, y=y)
    arguments = model, tmp_path / "depth.npz", Regression(invalid=0, unit="m")
    settings = {"metrics": ["rmse"], "out": tmp_path / "report", "save_examples": True, **BUDGET}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("tfadv.evaluation.summary.summarise", lambda *_: 1 / 0)
        tfadv.evaluate(*arguments, **settings)
    monkeypatch.setattr("tfadv.evaluation.schedule.attack_window", None)
    report = tfadv.evaluate(*arguments, **settings)
    assert report.clean == pytest.approx(0.01, 1e-3) and report.worst_case > 0.3 and report.status == "measured"
    assert all("image" in panel for panel in report.gallery[0]["panels"])


def test_a_file_of_arrays_is_read_for_either_task(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=np.ones((3, 2)), y=[0.5, np.nan, -2])
    data = tfadv.data.read(path, "regression").for_model((2,), 1)
    assert tfadv.tasks.for_data(data.kind) == Regression() and [*data][2].label == -2
    with pytest.raises(ValueError, match="enrolled vector"):
        tfadv.data.read(path, "embedding")


@pytest.mark.slow
def test_a_constant_regressor_passes_no_gate(rng):
    model, x, y, _ = linear(rng)
    model.set_weights([1e-4 * model.get_weights()[0], y.mean(0) + 0.5])
    assert "constant answer" in tfadv.evaluate(model, (x, y), Regression(), **BUDGET).why_not(100)


@pytest.mark.slow
def test_targets_and_levels(rng):
    model, x, y, _ = linear(rng, 2, noise=0)
    attack = tfadv.Houdini(model, Regression(), steps=60, **BUDGET)
    target = model(np.clip(x + rng.uniform(-0.2, 0.2, x.shape), 0, 1)).numpy()
    assert np.abs(model(attack(x, target=target)) - target).mean() < 0.15 * np.abs(y - target).mean()
    reached = np.abs(model(attack(x, y, level=0.2)) - y).mean(1)
    assert reached.min() >= 0.2 - 1e-5 and np.median(reached) < 0.22
