"""`evaluate` against the exact robust accuracy of a linear model."""

import dataclasses
import json

import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf

import tfadv
from tfadv.evaluation import evaluate as runner

pytestmark = pytest.mark.usefixtures("unoptimised")

BUDGET = {"epsilon": 0.016, "value_range": (0, 1)}


@pytest.fixture(scope="module")
def default(linear, tmp_path_factory):
    out = tmp_path_factory.mktemp("report")
    return tfadv.evaluate(linear.model, linear.data, out=out, save_examples=True, **BUDGET), out


@pytest.fixture(scope="module")
def pgd(linear):
    return tfadv.PGD(linear.model, steps=10, **BUDGET)


def timeless(report):
    results = json.loads(json.dumps(report.results))
    for part in (results, *results["attacks"]):
        del part["seconds"]
    return results


def test_the_default_set_finds_the_exact_robust_accuracy_and_curve(default, linear):
    report, _ = default
    assert 0.3 < report.worst_case == linear.survivors(0.016).mean() < 0.7
    assert (report.clean, report.status) == (90 / 96, "measured")
    curve = {point["epsilon"]: point["value"] for point in report.results["curve"]}
    assert curve == {epsilon: linear.survivors(epsilon).mean() for epsilon in (0, 0.002, 0.004, 0.008, 0.016)}
    by_class = [one["worst_case"] for one in report.results["classes"]]
    assert by_class == [linear.survivors(0.016)[linear.y == index].mean() for index in range(5)]


def test_the_interval_is_wilsons(default):
    estimate, z = default[0].results["worst_case"]["top1"], scipy.stats.norm.ppf(0.975)
    ends = np.roots([1 + z**2 / 96, -2 * estimate["value"] - z**2 / 96, estimate["value"] ** 2])
    assert sorted(ends) == pytest.approx([estimate["low"], estimate["high"]])


def test_every_saved_example_is_inside_the_budget_and_misclassified(default, linear):
    index = json.loads((default[1] / "examples/index.json").read_text())["examples"]
    rows = [item["example"] for item in index]
    assert rows == np.flatnonzero(linear.survivors(0) & ~linear.survivors(0.016)).tolist()
    saved = np.stack([np.load(default[1] / "examples" / item["file"]) for item in index])
    assert np.abs(saved - linear.x[rows]).max() <= 0.016 + 1e-7
    assert (np.argmax(linear.model(saved), 1) != linear.y[rows]).all()
    assert sorted(path.name for path in default[1].iterdir()) == [
        "examples",
        "examples.csv",
        "index.html",
        "results.json",
    ]


def test_l2(linear):
    report = tfadv.evaluate(linear.model, linear.data, curve=[], epsilon=0.08, norm=2, value_range=(0, 1))
    assert report.worst_case == linear.survivors(0.08, 2).mean()


def test_the_headline_names_every_norm(linear, pgd):
    attacks = [pgd, tfadv.FGSM(linear.model, epsilon=1, norm=2, value_range=(0, 1))]
    assert tfadv.evaluate(linear.model, linear.data, attacks=attacks).verdict.startswith("Within L-inf 0.016 or L2 1,")


def test_old_examples_are_not_left_beside_a_new_report(default, linear, pgd):
    with pytest.raises(ValueError, match="would not match"):
        tfadv.evaluate(linear.model, linear.data, attacks=pgd, out=default[1])


def test_stopping_early_saves_calls_and_flatters_nothing(linear):
    attack = tfadv.PGD(linear.model, epsilon=0.06, value_range=(0, 1))
    early, full = (tfadv.evaluate(linear.model, linear.data, attacks=[attack], stop_early=s) for s in (True, False))
    by_layer = tfadv.Scorer(linear.model)(attack(*linear.data), linear.y)["top1"]
    assert early.worst_case <= full.worst_case == by_layer
    assert full.results["attacks"][0]["model_calls"] == 90 * 40 > 5 * early.results["attacks"][0]["model_calls"]
    assert list(early.results["clean"]) == ["top1"]


def test_a_second_metric_is_attacked_too_and_delays_stopping(rng):
    x = rng.uniform(0.3, 0.7, (40, 12)).astype("f")  # Each input is one class's logit.
    report = tfadv.evaluate(tf.identity, (x, x.argmax(1)), epsilon=0.07, value_range=(0, 1), metrics="top5", curve=[])
    ordered = np.sort(x)
    for name, rival in (("top1", -2), ("top5", -6)):
        assert report.results["worst_case"][name]["value"] == np.mean(ordered[:, -1] - ordered[:, rival] > 0.14)


def test_a_second_evaluation_sees_new_weights_and_a_new_activation(linear):
    model = keras.models.clone_model(linear.model)
    attack, figures = tfadv.FGSM(model, **BUDGET), []
    for sign, activation in ((-1, None), (1, None), (1, keras.activations.hard_shrink)):
        model.set_weights([sign * array for array in linear.model.get_weights()])
        model.layers[-1].activation = activation or keras.activations.linear
        figures.append(tfadv.evaluate(model, (linear.x[:32], linear.y[:32]), attacks=[attack]).clean)
        assert figures[-1] == np.mean(np.argmax(model(linear.x[:32]), 1) == linear.y[:32])
    assert len(set(figures)) == 3


@pytest.mark.parametrize("kind", [tfadv.PGD, type("Own", (tfadv.PGD,), {})])
def test_a_step_size_holds_after_epsilon_is_assigned(linear, kind, monkeypatch):
    monkeypatch.setattr(
        runner.schedule.checks, "run_checks", lambda findings: None
    )  # So short an attack starts the fallbacks.

    def make():
        return kind(linear.model, steps=1, step_size=0.002, random_start=False, **BUDGET)

    def largest_change(attack, **options):
        results = tfadv.evaluate(linear.model, (linear.x[:8], linear.y[:8]), attacks=attack, **options).results
        return results["attacks"][0]["perceptibility"]["linf"]

    changes = [largest_change(first := make())]
    first.epsilon = 0.004
    changes += [largest_change(first), largest_change(make(), batch_size=3)]
    assert changes == pytest.approx([0.002] * 3, 1e-3)


def test_a_task_that_is_defined_anew_is_traced_anew(linear):
    def clean(sign):
        @dataclasses.dataclass(frozen=True)
        class Edited(tfadv.tasks.Classification):
            def run(self, model, x):
                return sign * super().run(model, x)

        return tfadv.evaluate(linear.model, linear.data, Edited(), attacks="noise", **BUDGET).clean

    assert clean(1) == 90 / 96 and clean(-1) < 0.1


def test_a_hardened_model_is_evaluated_behind_its_preprocessing(linear):
    hardened = tfadv.AdversarialTraining(linear.model, tfadv.FGSM(linear.model, preprocess=lambda x: 1 - x, **BUDGET))
    assert tfadv.evaluate(hardened, (1 - linear.x, linear.y), attacks="noise", **BUDGET).clean == 90 / 96


def test_the_form_of_the_data_does_not_matter(linear, pgd):
    x, y = linear.data
    expected, pairs = tfadv.evaluate(linear.model, (x, y), attacks=[pgd]), tf.data.Dataset.from_tensor_slices((x, y))
    forms = [(x.astype(float), np.eye(5)[y]), (tf.constant(x), y[:, None].astype("i4")), (list(x), y.tolist())]
    for data in (*forms, pairs, pairs.batch(7), ((x[i : i + 50], y[i : i + 50]) for i in (0, 50))):
        report = tfadv.evaluate(linear.model, data, attacks=[pgd], batch_size=5)
        assert (report.clean, report.worst_case, report.results["examples"]) == (90 / 96, expected.worst_case, 96)
    assert tfadv.evaluate(linear.model, pairs.repeat(), attacks=[pgd], limit=12).clean == 0.5


def test_several_inputs_outputs_and_preprocessing_under_mixed_precision(linear):
    image, side = keras.Input((6, 6, 1), name="image"), keras.Input((1,), name="side")
    scores = keras.layers.Softmax(dtype="mixed_float16")(linear.model(image - side[:, None, None]))
    model = keras.Model([image, side], {"scores": scores, "other": side * 2})
    data = {"image": linear.x, "side": np.ones((96, 1), "f")}, {"scores": linear.y, "other": linear.y * 0}
    attack = tfadv.Houdini(model, input="image", output="scores", preprocess=lambda x: x + 1, **BUDGET)
    report = tfadv.evaluate(model, data, attacks=[attack])
    assert report.status == "measured"
    assert report.worst_case == pytest.approx(linear.survivors(0.016).mean(), abs=0.011)


def test_transfer_is_labelled_and_is_only_an_upper_bound(linear, pgd):
    def black_box(x):
        return (np.asarray(x).reshape(len(x), -1) - 0.5) @ (linear.weights + 0.5)

    def contrary(x):
        return -linear.model(x)

    report = tfadv.evaluate(black_box, linear.data, attacks=[pgd], victims={"contrary": contrary})
    attacked = pgd(*linear.data)
    assert report.attacks["PGD"] == np.mean(black_box(attacked).argmax(1) == linear.y)
    assert report.results["victims"][0]["attacks"]["PGD"]["top1"]["value"] == np.mean(
        np.argmax(contrary(attacked), 1) == linear.y
    )
    assert "only an upper bound" in report.verdict and "transfer from linear" in str(report) and not report.meets(0)


def test_a_defence_is_scored_with_the_attacker_unaware_and_aware(linear, pgd):
    def coarse(x):
        return np.round(np.asarray(x) * 255 / 3) * 3 / 255

    report = tfadv.evaluate(linear.model, linear.data, attacks=[pgd], defenses=[coarse, "median"])
    first, second = report.results["defenses"]
    unaware = np.argmax(linear.model(coarse(pgd(*linear.data))), 1) == linear.y
    assert first["attacks"]["PGD"]["top1"]["value"] == unaware.mean() >= first["aware"]["top1"]["value"]
    assert second["name"] == "Median(size=3)" and second["aware"]["top1"]["value"] <= second["unaware"]["top1"]["value"]


def test_a_killed_run_resumes_to_the_same_result(linear, pgd, tmp_path, monkeypatch):
    monkeypatch.setattr("tfadv.evaluation.windows._MOST", 32)
    options, attack_window, seen = {"attacks": [pgd], "save_examples": True}, runner.schedule.attack_window, []
    whole = tfadv.evaluate(linear.model, linear.data, out=tmp_path / "whole", **options)

    def dying(findings, others):
        seen.append(findings.window.start)
        if len(seen) == 3:
            raise KeyboardInterrupt
        return attack_window(findings, others)

    monkeypatch.setattr(runner.schedule, "attack_window", dying)
    with pytest.raises(KeyboardInterrupt):
        tfadv.evaluate(linear.model, linear.data, out=tmp_path / "resumed", **options)
    resumed = tfadv.evaluate(linear.model, linear.data, out=tmp_path / "resumed", **options)
    assert seen == [0, 32, 64, 64] and timeless(resumed) == timeless(whole) and resumed.gallery == whole.gallery
    files = [
        {p.name: p.read_bytes() for p in (tmp_path / name / "examples").iterdir()} for name in ("whole", "resumed")
    ]
    assert files[0] == files[1]

    # What one model left is of no use to another.
    seen.clear()
    with pytest.raises(KeyboardInterrupt):
        tfadv.evaluate(linear.model, linear.data, out=tmp_path / "changed", **options)
    other = keras.models.clone_model(linear.model)
    tfadv.evaluate(
        other, linear.data, out=tmp_path / "changed", attacks=[tfadv.PGD(other, steps=10, **BUDGET)], save_examples=True
    )
    assert seen[3:] == [0, 32, 64]


def test_a_changed_defence_does_not_resume(linear, tmp_path, monkeypatch):
    options = {"attacks": "noise", "out": tmp_path, **BUDGET}
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(runner.summary, "summarise", None)
        tfadv.evaluate(linear.model, linear.data, defenses=[lambda x: x * 1.0], **options)
    report = tfadv.evaluate(linear.model, linear.data, defenses=[lambda x: x * 0.0], **options)
    assert report.results["defenses"][0]["clean"]["top1"]["value"] < 0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: {"data": (x, y + 1)}, "not one of the model's 5 classes"),
        (lambda x, y: {"data": (x, y[:5])}, "5 rows"),
        (lambda x, y: {"data": (x * 255, y)}, "outside value_range"),
        (lambda x, y: {"data": (x[:0], y[:0])}, "no examples"),
        (lambda x, y: {"data": x}, r"must be \(x, y\)"),
        (lambda x, y: {"epsilon": 8}, "use 0.031"),
        (lambda x, y: {"value_range": None}, "Give value_range"),
        (lambda x, y: {"attacks": ["pgb"]}, "no attack named"),
        (lambda x, y: {"metrics": ["miou"]}, "no metric"),
        (lambda x, y: {"effort": "high"}, "quick, standard, thorough"),
        (lambda x, y: {"save_examples": True}, "out="),
    ],
)
def test_misuse_is_explained(linear, change, message):
    with pytest.raises(ValueError, match=message):
        tfadv.evaluate(linear.model, **{"data": linear.data, **BUDGET, **change(*linear.data)})
