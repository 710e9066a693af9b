"""Models without gradients: TFLite files, endpoints, and functions that return class indices."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfadv
from tests.victims.quantise import export, to_int8
from tests.victims.stand_in_server import StandIn

BUDGET = {"epsilon": 0.05, "value_range": (-9, 9)}


def linear(seed=0, width=12):
    model = keras.Sequential([keras.Input((width,)), keras.layers.Dense(3)], name="float")
    model.set_weights([np.random.default_rng(seed).normal(size=(width, 3)), np.zeros(3)])
    return model


MODEL = linear()
WEIGHTS = MODEL.get_weights()[0]
X = np.random.default_rng(1).uniform(-1, 1, (60, 12)).astype("f")
Y = (X @ WEIGHTS).argmax(1)


def exact(epsilon, dual=1):
    gaps = WEIGHTS.T[Y][:, None] - WEIGHTS.T
    slack = np.einsum("nkd,nd->nk", gaps, X) - epsilon * np.linalg.norm(gaps, dual, 2)
    return np.mean((slack >= 0).all(1))


class Counted:
    """Tells its examples apart by the nearest clean one, and counts the queries on each."""

    def __init__(self, labels_only):
        self.labels_only, self.counts = labels_only, collections.Counter()

    def __call__(self, x):
        x = np.asarray(x)
        self.counts.update(np.abs(x[:, None] - X).max(2).argmin(1).tolist())
        return (x @ WEIGHTS).argmax(1) if self.labels_only else x @ WEIGHTS


@pytest.mark.parametrize(("norm", "dual", "epsilon"), [("inf", 1, 0.1), (2, 2, 0.3)])
def test_labels_alone_reach_the_exact_worst_case_but_pass_no_gate(norm, dual, epsilon):
    model = Counted(labels_only=True)
    report = tfadv.evaluate(model, (X, Y), epsilon=epsilon, norm=norm, value_range=(-9, 9), max_queries=400)
    assert exact(epsilon, dual) <= report.worst_case + 1e-9 <= exact(epsilon, dual) + 0.04 < 0.9
    assert report.status == "upper bound"
    assert "upper bound" in report.why_not(0.01)
    assert report.results["model_calls"] == model.counts.total() <= 400 * len(X)


@pytest.mark.parametrize("limit", [20, pytest.param(150, marks=pytest.mark.slow)])
def test_max_queries_holds_for_each_example(limit, tmp_path):
    model = Counted(labels_only=False)
    report = tfadv.evaluate(model, (X, Y), **BUDGET, max_queries=limit, out=tmp_path)
    assert max(model.counts.values()) == report.results["most_queries"] <= limit
    assert f"{model.counts.total():,} queries" in str(report)


@pytest.mark.slow
def test_max_queries_holds_with_gradients_too():
    report = tfadv.evaluate(MODEL, (X, Y), **BUDGET, max_queries=30)
    assert report.results["most_queries"] <= 30
    assert report.worst_case == pytest.approx(exact(0.05))


@pytest.fixture(scope="module")
def int8(tmp_path_factory):
    return to_int8(MODEL, X * 1.2, tmp_path_factory.mktemp("shipped") / "int8.tflite")


def test_with_a_surrogate_every_score_is_the_shipped_file_s(int8, tmp_path):
    shipped = tfadv.load_model(int8)
    report = tfadv.evaluate(
        int8, (X, Y), epsilon=0.05, value_range=(-1.2, 1.2), surrogate=MODEL, out=tmp_path, save_examples=True
    )
    after = X.copy()
    for path in (tmp_path / "examples").glob("*.npy"):
        after[int(path.name[:6])] = np.load(path)
    assert report.clean == pytest.approx(np.mean(shipped(X).argmax(1) == Y))
    assert report.worst_case == pytest.approx(np.mean(shipped(after).argmax(1) == Y))
    assert report.worst_case <= exact(0.05) + 0.02
    assert report.status == "measured"
    assert "Gradients came from float" in str(report)


def test_another_model_is_no_surrogate(int8):
    with pytest.raises(ValueError, match="surrogate disagrees"):
        tfadv.evaluate(int8, (X, Y), epsilon=0.05, value_range=(-1.2, 1.2), surrogate=linear(seed=5))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return export(MODEL, [tf.TensorSpec([None, 12], name="x")], tmp_path_factory.mktemp("served") / "saved")


@pytest.mark.slow
def test_a_run_on_an_endpoint_resumes_after_a_lost_connection(saved, tmp_path):
    with StandIn(saved) as server:
        url = server.url.replace("//", "//me:hunter2@")

        def run(out):
            endpoint = tfadv.Endpoint(url, retries=0, headers={"X-Key": "hunter3"})
            return tfadv.evaluate(endpoint, (X, Y), **BUDGET, max_queries=100, out=tmp_path / out)

        whole = run("whole")
        requests, rows = len(server.requests), server.rows
        assert whole.results["model_calls"] == rows
        server.stop_after = requests + requests * 3 // 4
        with pytest.raises(ConnectionError) as error:
            run("cut")
        server.stop_after, before = None, server.rows
        resumed = run("cut")
        assert server.rows - before < 0.6 * rows
    assert resumed.worst_case == whole.worst_case <= exact(0.05) + 0.04
    texts = [str(error.value), str(resumed), *(path.read_text() for path in (tmp_path / "cut").iterdir())]
    assert not any("hunter" in text for text in texts)


@pytest.mark.parametrize("answer", [[[[1, 2], [3, 4]]], [[1, 2, 3]] * 5, ["cat"]])
def test_an_answer_in_another_shape_is_refused_at_once(saved, answer):
    with StandIn(saved) as server:
        for _ in range(9):
            server.reply({"predictions": answer}, 200)
        with pytest.raises(ValueError, match=r"shape|answer|needs outputs"):
            tfadv.evaluate(server.url, (X, Y), **BUDGET)
        assert server.rows == 0


def dense(weights, activation=None):
    model = keras.Sequential([keras.Input(weights.shape[:1]), keras.layers.Dense(weights.shape[1], activation)])
    model.set_weights([weights, np.zeros(weights.shape[1])])
    return model


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["scores", "labels", "table"])
def test_a_surrogate_that_agrees_only_on_clean_data_does_not_hide_a_weak_model(kind):
    random, seen = np.random.default_rng(0), np.zeros((40, 2))
    seen[0] = -3, 3
    weights = seen + np.c_[np.zeros(40), np.r_[0, random.choice([-3, 3], 39)]]
    x = np.c_[random.choice([-1, 1], 32), random.normal(0, 0.01, (32, 39))].astype("f")

    def shipped(x):
        scores = np.asarray(x) @ weights
        return scores.argmax(1) if kind == "labels" else scores

    threat = tfadv.threats.Columns(dict.fromkeys(range(40), 0.1)) if kind == "table" else tfadv.threats.Linf(0.1)
    report = tfadv.evaluate(shipped, (x, 1 * (x[:, 0] > 0)), threat=threat, value_range=(-2, 2), surrogate=dense(seen))
    assert (report.clean, report.worst_case) == (1, 0)


@pytest.mark.slow
def test_a_random_model_is_noticed_behind_its_surrogate():
    random = np.random.default_rng(0)

    def shipped(x):
        return np.asarray(x) @ WEIGHTS + random.normal(0, 0.1, (len(x), 3))

    report = tfadv.evaluate(shipped, (X, Y), **BUDGET, surrogate=MODEL, effort="quick")
    assert "outputs are random" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [40, None])
def test_every_query_on_a_sigmoid_is_counted_with_a_surrogate(limit):
    weights, counts = WEIGHTS[:, :1], []

    def shipped(x):
        counts.append(len(x))
        return 1 / (1 + np.exp(-np.clip(np.asarray(x) @ weights, -50, 50)))

    data = X[:33], 1 * (X[:33] @ weights > 0)
    report = tfadv.evaluate(shipped, data, **BUDGET, surrogate=dense(weights, "sigmoid"), max_queries=limit)
    assert report.results["model_calls"] == sum(counts)
    with pytest.raises(ValueError, match="probabilities, and the other logits"):
        tfadv.evaluate(shipped, data, **BUDGET, surrogate=dense(weights))
