import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

from tfadv.victims.victim import Victim


def test_a_model_runs_in_inference_mode_and_is_not_traced_to_prepare(make_net, images, in_graph, monkeypatch):
    net = make_net()
    victim = Victim(net)
    with monkeypatch.context() as patch:
        patch.setattr(keras.Sequential, "call", lambda *args, **kwargs: pytest.fail("The model was called."))
        victim.prepare(images)
    assert (victim.input_shape, victim.name, victim.reveals) == ((6, 6, 3), net.name, "gradients")
    np.testing.assert_allclose(in_graph(victim, images)[0], net.predict_on_batch(images), atol=1e-6)
    assert Victim.of(victim).input_shape == (6, 6, 3)


@pytest.mark.parametrize("exported", [False, True])
def test_an_integer_input_is_rounded_and_has_the_gradient_of_its_float_twin(
    make_net, images, in_graph, tmp_path, exported
):
    model = make_net(dtype="uint8")
    if exported:
        model.export(tmp_path, verbose=False)
        model = tf.saved_model.load(tmp_path)
    for found, expected in zip(in_graph(Victim(model), images - 0.3), in_graph(make_net(), images), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["list", "dict", "function", "numpy", "saved", "subclass"])
def test_several_inputs(kind, rng, in_graph, tmp_path):
    class Subclass(keras.Model):
        def call(self, inputs):
            return inputs["image"] * 2 - inputs["extra"]

    extra, image = keras.Input((4,), name="extra"), keras.Input((4,), name="image")
    model = keras.Model({"extra": extra, "image": image} if kind == "dict" else [extra, image], image * 2 - extra)
    if kind == "saved":
        model.export(tmp_path, verbose=False)
        model = tf.saved_model.load(tmp_path)
    model = {
        "function": lambda extra, image: image * 2 - extra,
        "numpy": lambda extra, image: np.asarray(image) * 2 - extra,
        "subclass": Subclass(),
    }.get(kind, model)
    x, other = rng.normal(size=(2, 3, 4)).astype("f")
    victim = Victim(model, input="image")
    victim.prepare(x, {"extra": other})
    assert (victim.reveals == "scores") == (kind == "numpy")
    np.testing.assert_allclose(in_graph(victim.bind({"extra": other}), x)[0], 2 * x - other, atol=1e-6)
    if kind != "subclass":
        assert sorted(victim.input_names) == ["extra", "image"]
        with pytest.raises(ValueError, match=r"needs values for \['extra'\]"):
            victim(x)
        with pytest.raises(ValueError, match="input="):
            Victim(model)(x)


class LeavesTensorFlow(keras.Layer):
    def call(self, x):
        return tf.constant(np.tanh(x.numpy()))

    def compute_output_shape(self, shape):
        return shape


def in_place(x):
    x[:] = np.tanh(x)
    return x


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.tanh,
        lambda: in_place,
        lambda: lambda x: np.tanh(x.numpy()).astype("float64"),
        lambda: lambda x: np.tanh(x).tolist(),
        lambda: keras.Sequential([keras.Input((4,)), LeavesTensorFlow()]),
        lambda: keras.Sequential([keras.Input((4,)), keras.layers.Activation("tanh")]).predict_on_batch,
    ],
)
def test_any_callable_is_scored_in_a_graph(make, rng, in_graph):
    x = rng.normal(size=(5, 4)).astype("f")
    victim = Victim(make(), preprocess=lambda x: tf.multiply(x, 2))
    victim.prepare(x[:2])
    outputs, gradient = in_graph(victim, x)
    assert victim.reveals == "scores" and gradient is None
    np.testing.assert_allclose(outputs, np.tanh(2 * x), atol=1e-6)
    assert tf.function(victim).get_concrete_function(tf.TensorSpec([None, 4])).output_shapes == [None, 4]


def test_a_python_branch_on_a_tensor_keeps_its_gradient(in_graph):
    def model(x):
        if tf.reduce_max(x) > 0:
            x = 2 * x
        return x

    victim, x = Victim(model), np.ones((2, 3), "f")
    victim.prepare(x)
    np.testing.assert_allclose(in_graph(victim, x)[1], 2 * np.cos(2 * x), rtol=1e-6)


def test_code_that_needs_the_batch_size_keeps_its_gradient(images, in_graph):
    victim = Victim(lambda x: tf.reshape(x, [x.shape[0], -1]))
    victim.prepare(images)
    np.testing.assert_array_equal(victim(images), images.reshape(3, -1))
    np.testing.assert_allclose(in_graph(victim, images)[1], np.cos(images), atol=1e-5)
    guesses = Victim(lambda x: np.random.rand(len(x), 2))
    guesses.prepare(images)
    assert guesses.reveals == "scores"


def test_the_models_own_error_surfaces(images):
    def broken(x):
        return np.asarray(x).reshape(len(x), -1) @ np.ones((7, 2))

    with pytest.raises(ValueError, match="matmul") as caught:
        Victim(broken).prepare(images)
    assert caught.value.__context__ is None


@hypothesis.given(st.lists(st.integers(0, 3), min_size=1, max_size=4))
@hypothesis.settings(max_examples=8)
def test_a_python_detectors_lists_are_padded(counts):
    def detector(x):
        return [{"boxes": [[0, 0, n, n]] * n, "scores": [0.5] * n, "labels": range(n)} for n in x[:, 0].astype(int)]

    victim = Victim(detector)
    victim.prepare(np.zeros((1, 1)))
    found = tf.function(victim, autograph=False)(tf.constant(counts, tf.float32)[:, None])
    assert found["boxes"].shape == (len(counts), max(1, *counts), 4)
    for n, boxes, classes in zip(counts, found["boxes"].numpy(), found["classes"].numpy(), strict=True):
        assert list(classes) == [*range(n), *[-1] * (len(classes) - n)]
        assert (boxes[:n] == [0, 0, n, n]).all()


def test_a_detectors_dict_is_kept():
    def detector(x):
        return {"boxes": x, "scores": x[..., 0], "labels": tf.ones_like(x[..., 0], tf.int64), "count": 1}

    found = tf.function(Victim(detector))(tf.ones((2, 3, 4)))
    assert {name: part.dtype for name, part in found.items()} == dict.fromkeys(
        ("boxes", "scores", "classes"), tf.float32
    )
