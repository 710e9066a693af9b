import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import Builder

import tfadv
from tests.victims.quantise import to_int8, to_tflite
from tfadv.victims.victim import Victim

X = np.random.default_rng(0).uniform(size=(75, 6, 6, 3)).astype("f")


@pytest.fixture(scope="module")
def net():
    start = keras.initializers.GlorotUniform(0)
    layers = keras.layers
    hidden = layers.Conv2D(16, 3, activation="relu", kernel_initializer=start)
    return keras.Sequential(
        [keras.Input((6, 6, 3)), hidden, layers.Flatten(), layers.Dense(5, kernel_initializer=start)]
    )


@pytest.fixture(scope="module")
def int8(net, tmp_path_factory):
    return to_int8(net, X, tmp_path_factory.mktemp("int8") / "net.TFLite")


def one_by_one(model, x):
    return np.concatenate([model(row[None]) for row in x])


def test_quantisation_is_that_of_the_file(net, int8):
    model, interpreter = tfadv.load_model(int8), Interpreter(str(int8))
    runner = interpreter.get_signature_runner()
    (scale, zero), (out_scale, out_zero) = (
        next(iter(details.values()))["quantization"]
        for details in (runner.get_input_details(), runner.get_output_details())
    )
    x = 1.5 * X[:9] - 0.25  # Some values lie outside the input's range.
    (raw,) = runner(x=np.clip(np.round(x / scale) + zero, -128, 127).astype(np.int8)).values()
    np.testing.assert_allclose(model(x), (raw.astype(float) - out_zero) * out_scale, atol=1e-6)
    np.testing.assert_allclose(model(X), net(X), atol=0.05)
    np.testing.assert_allclose(model.input_range, (0, 1), atol=0.005)


def test_results_depend_on_neither_the_batch_nor_the_thread(int8):
    model = tfadv.load_model(int8)
    expected = one_by_one(model, X)
    with ThreadPoolExecutor(2) as pool:
        for size, found in zip(sizes := range(0, 76, 5), pool.map(lambda size: model(X[:size]), sizes), strict=True):
            np.testing.assert_array_equal(found, expected[:size], strict=True)


def test_a_victim_knows_its_shape_and_calls_it_from_python(int8):
    victim = Victim(model := tfadv.load_model(int8))
    victim.prepare(X[:2])
    assert (victim.name, victim.input_shape, victim.reveals) == ("net.TFLite", (6, 6, 3), "scores")
    np.testing.assert_array_equal(tf.function(victim, autograph=False)(X), model(X))
    with pytest.raises(ValueError, match=r"shape \(None, 6, 6, 3\); got \(75, 5, 6, 3\)"):
        model(X[:, 1:])


def test_a_file_without_signatures_runs(int8, tmp_path):
    parsed, builder = schema.ModelT.InitFromPackedBuf(int8.read_bytes()), Builder()
    parsed.signatureDefs = []
    builder.Finish(parsed.Pack(builder), b"TFL3")
    (path := tmp_path / "old.tflite").write_bytes(builder.Output())
    np.testing.assert_array_equal(tfadv.load_model(path)(X), tfadv.load_model(int8)(X))


@pytest.mark.parametrize(("batch", "shape"), [(None, [1, 3]), (None, [1, -1]), (1, [3]), (4, [4, 3])])
def test_a_fixed_batch_is_called_in_a_loop(batch, shape, tmp_path):
    specs = [tf.TensorSpec([batch, 3, 1], name="x")]
    model = tfadv.load_model(to_tflite(lambda x: 2 * tf.reshape(x, shape), tmp_path / "a.tflite", specs=specs))
    x = X[:, 0, 0]
    np.testing.assert_array_equal(model(x[..., None]), 2 * x)
    assert model.input_range is None


def test_several_inputs_and_outputs_go_by_name(tmp_path):
    def table(count, price, town):
        total = tf.cast(count, tf.float32) + price
        return {"total": total, "label": tf.argmax(total, 1), "home": tf.equal(town, "é")}

    specs = [
        tf.TensorSpec([None, 2], tf.uint8, "count"),
        tf.TensorSpec([None, None], tf.float32, "price"),
        tf.TensorSpec([None], tf.string, "town"),
    ]
    path = to_tflite(table, tmp_path / "a.tflite", specs=specs)
    model = tfadv.load_model(f"{path}:serving_default")
    inputs = {"count": np.float32([[1.6, 300], [7, -3]]), "price": np.full((2, 2), 0.5)}
    for town in (np.array(["é", "b"]), np.array(["é".encode(), b"b"])):
        found = {name: one.tolist() for name, one in model({**inputs, "town": town}).items()}
        assert found == {"total": [[2.5, 255.5], [7.5, 0.5]], "label": [1, 0], "home": [1, 0]}
    victim = Victim(model, output="total", input="price")
    victim.prepare(inputs["price"], others := {"count": inputs["count"], "town": town})
    assert victim.bind(others)(inputs["price"]).numpy().tolist() == found["total"]
    with pytest.raises(ValueError, match="takes a dict of the inputs"):
        model(inputs)
    with pytest.raises(ValueError, match="Choose one of the signatures"):
        tfadv.load_model(f"{path}:other")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["float32", "float16", "weights", "uint8"])
def test_other_conversions_agree_with_keras(net, kind, tmp_path):
    path, settings = tmp_path / "a.tflite", {} if kind == "float32" else {"optimizations": [tf.lite.Optimize.DEFAULT]}
    if kind == "uint8":
        to_int8(net, X, path, dtype=tf.uint8)
    else:
        to_tflite(net, path, **settings, supported_types=[tf.float16] * (kind == "float16"))
    model = tfadv.load_model(path)
    np.testing.assert_allclose(model(X), net(X), atol={"float32": 1e-5, "float16": 2e-3}.get(kind, 0.05))
    np.testing.assert_allclose(model(X), one_by_one(model, X), atol=1e-5)


def test_files_that_cannot_run_are_explained(int8, tmp_path, monkeypatch):
    path, content = tmp_path / "a.tflite", int8.read_bytes()
    for damaged in (b"", b"not a model", content[: len(content) // 2]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="truncated, damaged"):
            tfadv.load_model(path)
    to_tflite(tf.math.erf, path, specs=[tf.TensorSpec([None, 2])], supported_ops=[tf.lite.OpsSet.SELECT_TF_OPS])
    with pytest.raises(ValueError, match=r"Flex operations.*FlexErf"):
        tfadv.load_model(path)
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    with pytest.raises(ImportError, match="pip install ai-edge-litert"):
        tfadv.load_model(int8)
