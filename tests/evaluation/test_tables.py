"""Tables under `threats.Columns`, against closed forms and exhaustive search."""

import csv
import itertools
import json

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tfadv
from tfadv.threats import Columns

COUNTRIES, PLANS = ["DE", "FR", "US", "<b>"], ["free", "paid", "gold"]
CATEGORIES = {"country": COUNTRIES, "plan": PLANS, "visits": 1}


def seeded(model, seed=0):
    random = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        weight.assign(random.normal(size=weight.shape) * (0.2 if weight.name == "bias" else 1))
    return model


def rows(count=120):
    random = np.random.default_rng(1)
    return {
        "amount": random.normal(100, 30, count).round(2),
        "visits": random.integers(0, 9, count),
        "country": random.choice(COUNTRIES, count),
        "plan": random.choice(PLANS, count),
    }


def predict(model, columns):
    return model({name: as_input(values) for name, values in columns.items()}).numpy()


def as_input(values):
    return keras.ops.convert_to_tensor(values[:, None].tolist(), "string" if values.dtype.kind == "U" else None)


@pytest.fixture(scope="module")
def net():
    """A net with lookups and normalisation inside, in which the categories have a small say."""
    dtypes = {"amount": "float32", "visits": "int64", "country": "string", "plan": "string"}
    inputs = {name: keras.Input((1,), name=name, dtype=dtype) for name, dtype in dtypes.items()}
    parts = [
        keras.layers.Normalization(mean=100, variance=25)(inputs["amount"]),
        keras.layers.Normalization(mean=4, variance=4)(inputs["visits"]),
        *(
            keras.ops.cast(keras.layers.StringLookup(vocabulary=words, output_mode="one_hot")(inputs[name]), "float32")
            for name, words in (("country", COUNTRIES), ("plan", PLANS))
        ),
    ]
    hidden = keras.layers.Dense(12, "relu")(keras.layers.Concatenate()(parts))
    return seeded(keras.Model(inputs, keras.layers.Dense(3)(hidden), name="net"))


@pytest.fixture(scope="module")
def table(net):
    return (columns := rows()), predict(net, columns).argmax(1)


def exhaustive(net, columns, y, amounts=(0,)):
    survives = np.ones(len(y), bool)
    for country, plan, step, amount in itertools.product(COUNTRIES, PLANS, (-1, 0, 1), amounts):
        changed = {"country": np.full(len(y), country), "plan": np.full(len(y), plan)}
        changed |= {"visits": columns["visits"] + step, "amount": columns["amount"] + amount}
        survives &= predict(net, changed).argmax(1) == y
    return survives


@pytest.fixture(scope="module")
def run(net, table, tmp_path_factory):
    out = tmp_path_factory.mktemp("report")
    frame = pd.DataFrame(table[0])
    return tfadv.evaluate(net, (frame, table[1]), threat=Columns(CATEGORIES), out=out, save_examples=True), out


def test_equals_exhaustive_search(net, table, run):
    survives = exhaustive(net, *table)
    assert 0.1 < survives.mean() < 0.9
    assert run[0].clean == 1
    assert run[0].worst_case == pytest.approx(survives.mean())
    assert run[0].status == "measured"
    assert "exact" in str(run[0])


def test_saved_rows_are_allowed_and_broken(net, table, run):
    columns, y = table
    saved = json.loads((run[1] / "examples/index.json").read_text())["examples"]
    assert len(saved) == round(len(y) * (1 - run[0].worst_case))
    after = pd.concat([pd.read_csv(run[1] / "examples" / item["file"]) for item in saved])
    at = [item["example"] for item in saved]
    assert after["amount"].tolist() == columns["amount"][at].tolist()
    assert after["visits"].dtype.kind == "i"
    assert np.abs(after["visits"] - columns["visits"][at]).max() == 1
    assert np.all(predict(net, {name: np.array(after[name].tolist()) for name in after}).argmax(1) != y[at])
    used = {one["name"]: one["used"] for one in run[0].results["columns"]}
    assert used == {name: np.sum(after[name] != columns[name][at]) for name in CATEGORIES}


def test_the_page_shows_columns_and_rows_as_text(run):
    page = (run[1] / "index.html").read_text()
    assert "Columns that the attack used" in page
    assert "<th>before</th><th>after</th>" in page
    assert "<b>" not in page


@pytest.mark.slow
def test_a_moving_float_beside_categories_leaves_no_more_than_a_grid(net, table):
    report = tfadv.evaluate(net, table, threat=Columns({**CATEGORIES, "amount": 5.0}))
    assert 0 < report.worst_case <= exhaustive(net, *table, np.linspace(-5, 5, 5)).mean() + 1e-9
    assert report.status == "measured"


@pytest.mark.slow
def test_a_csv_from_a_spreadsheet_gives_the_same(net, table, run, tmp_path):
    columns, y = table
    with (tmp_path / "rows.CSV").open("w", newline="", encoding="utf-8-sig") as file:
        lines = [[str(cell).replace(".", ",") for cell in row] for row in zip(*columns.values(), y, strict=True)]
        header = [name.title() for name in (*columns, "label")]
        csv.writer(file, delimiter=";").writerows([["Customers"], header, *lines[:5], [], *lines[5:]])
    assert tfadv.evaluate(net, tmp_path / "rows.CSV", threat=Columns(CATEGORIES)).worst_case == run[0].worst_case


def linear_case(classes=3, count=300):
    """Columns 0 and 1 are floats, 2 counts, 3 is fixed, 4 is one of three values, and 5 to 7 are one-hot."""
    random = np.random.default_rng(0)
    model = seeded(keras.Sequential([keras.Input((8,)), keras.layers.Dense(classes)]))
    parts = random.normal(0, 5, (count, 2)), random.integers(-5, 5, (count, 2)), random.choice([0, 0.5, 2], (count, 1))
    x = np.concatenate([*parts, np.eye(3)[random.integers(3, size=count)]], 1).astype("f")
    threat = Columns({0: 0.5, 1: 0.25, 2: 1, 4: [0, 0.5, 2], (5, 6, 7): "one-hot"})
    corners = []
    for a, b, step, value, hot in itertools.product((-0.5, 0.5), (-0.25, 0.25), (-1, 1), (0, 2), np.eye(3)):
        corners.append(np.c_[x[:, :4] + np.array([a, b, step, 0]), np.full(count, value), np.tile(hot, (count, 1))])
    return model, x, threat, np.array(corners) @ model.get_weights()[0] + model.get_weights()[1]


def test_exact_on_a_linear_model():
    model, x, threat, scores = linear_case()
    y = model(x).numpy().argmax(1)
    report = tfadv.evaluate(model, (x, y), threat=threat)
    assert 0.1 < report.worst_case == pytest.approx((scores.argmax(2) == y).all(0).mean())
    assert report.status == "measured"
    assert report.why_not(0.1) is None


@pytest.mark.slow
def test_a_function_in_numpy_is_exact_too_but_only_an_upper_bound():
    model, x, threat, scores = linear_case()
    weights, bias = model.get_weights()
    y = (x @ weights + bias).argmax(1)
    report = tfadv.evaluate(lambda x: np.asarray(x) @ weights + bias, (x, y), threat=threat)
    assert report.worst_case == pytest.approx((scores.argmax(2) == y).all(0).mean())
    assert report.status == "upper bound"
    assert "upper bound" in report.why_not(0.01)


@pytest.mark.parametrize("kind", [tfadv.PGD, tfadv.Houdini])
def test_a_layer_keeps_to_the_columns_also_once_it_is_stored(kind, tmp_path):
    model, x, threat, scores = linear_case(classes=2)
    y = model(x).numpy().argmax(1)
    inputs = keras.Input((8,)), keras.Input((), dtype="int64")
    keras.Model(inputs, kind(model, threat=threat, steps=10)(*inputs)).save(tmp_path / "attack.keras")
    after = keras.saving.load_model(tmp_path / "attack.keras")((x, y)).numpy()
    assert np.all(np.abs(after - x)[:, :4] <= [0.5001, 0.2501, 1, 0])
    assert np.all(after[:, 2] % 1 == 0)
    assert set(after[:, 4]) <= {0, 0.5, 2}
    assert np.array_equal(np.sort(after[:, 5:]), np.tile([0, 0, 1], (len(x), 1)))
    assert np.mean(model(after).numpy().argmax(1) == y) == pytest.approx((scores.argmax(2) == y).all(0).mean())


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"amont": 1.0}, "Did you mean 'amount'"),
        ({"country": ["DE", "fr"]}, "lacks the category 'fr'"),
        ({"country": 1}, "holds no numbers"),
        ({"visits": 0.5}, "holds integers"),
        ({("amount", "visits"): "one-hot"}, "not one-hot"),
    ],
)
def test_a_threat_that_does_not_fit_is_refused(net, table, columns, message):
    with pytest.raises(ValueError, match=message):
        tfadv.evaluate(net, table, threat=Columns(columns))


@pytest.mark.parametrize("columns", [{}, {"a": (0, 1)}, {"a": -1}, {"a": 0}, {"a": []}, {-1: 1}, {"a": "one-hot"}])
def test_unclear_rules_are_refused(columns):
    with pytest.raises(ValueError, match=r"Columns|column|may move"):
        Columns(columns)


def signs(count=60):
    """Numbers far from 0, and labels that tell their sign."""
    random = np.random.default_rng(0)
    y = random.integers(2, size=count)
    return (2 * y - 1) * random.uniform(2, 3, count), y


@pytest.mark.slow
@pytest.mark.parametrize(("amounts", "reach"), [(np.linspace(350.5, 700, 60), 700.0), (np.arange(350, 410), 9000)])
def test_a_narrow_bin_is_found(amounts, reach):
    inputs = {name: keras.Input((1,), name=name) for name in ("sign", "amount")}
    bins = keras.layers.Discretization([100.0, 300.5, 301.5, 600.0], output_mode="one_hot")(inputs["amount"])
    joined = keras.layers.Concatenate()([inputs["sign"], keras.ops.cast(bins, "float32")])
    model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(joined))
    model.set_weights([np.array([[1], [0], [0], [-9], [0], [0]]), np.zeros(1)])
    sign, y = signs()
    task, threat = tfadv.tasks.Classification(metric="recall"), Columns({"sign": 0.1, "amount": reach})
    report = tfadv.evaluate(model, ({"sign": sign, "amount": amounts}, y), task, threat=threat)
    assert (report.clean, report.worst_case) == (1, 0)


@pytest.mark.slow
def test_a_list_that_max_queries_cannot_pay_for_passes_no_gate():
    def model(columns):
        score = tf.cast(columns["sign"], tf.float32) * tf.where(columns["shop"] == 77, -1.0, 1.0)
        return tf.stack([-score, score], 1)

    sign, y = signs()
    data, threat = ({"sign": sign, "shop": 0 * y}, y), Columns({"sign": 0.1, "shop": range(400)})
    assert "cut the search short" in tfadv.evaluate(model, data, threat=threat, max_queries=300).why_not(0.5)


def test_a_first_logit_between_0_and_1_is_no_probability():
    a = np.r_[0.3, np.linspace(-2, 2, 60)]
    data = {"a": a, "k": np.zeros(len(a), int)}, 1 * (a > 0)
    report = tfadv.evaluate(lambda c: np.asarray(c["a"]) - 0.2 * np.asarray(c["k"]), data, threat=Columns({"k": [1]}))
    assert report.clean == 1
    assert report.worst_case == pytest.approx(np.mean((a < 0) | (a > 0.2)))


def test_two_rules_for_one_column_are_refused(net, table):
    with pytest.raises(ValueError, match="'amount' twice"):
        tfadv.evaluate(net, table, threat=Columns({"Amount": 50.0, 0: 0.1}))


@pytest.mark.parametrize(
    ("x", "message"), [([1, 2], "holds integers"), ([1e9, 2], "too large"), ([np.nan, 2], "row 0")]
)
def test_an_array_s_columns_are_checked_too(x, message):
    with pytest.raises(ValueError, match=message):
        tfadv.evaluate(lambda x: x, (np.array([x] * 4), [0] * 4), threat=Columns({0: 0.5}))


@pytest.mark.parametrize("key", [0, "AMOUNT"])
def test_a_range_goes_by_position_or_by_name_in_any_case(key):
    x = np.array([[1.5, 1.0], [2.5, 1.0], [0.5, 1.0]])
    data = x if key == 0 else pd.DataFrame(x, columns=["amount", "bar"])
    limits = {"threat": Columns({0: 2.0}), "value_range": {key: (None, 2.5)}, "effort": "quick"}
    report = tfadv.evaluate(lambda x: np.asarray(x) * [1, 2.75], (data, [1] * len(x)), **limits)
    assert report.worst_case == 1
