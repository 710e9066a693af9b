import functools
import gc
import json

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

from tfadv import load_model, zoo
from tfadv.victims.victim import Victim


@pytest.mark.parametrize("name", ["net.keras", "net.h5", "net"])
def test_a_file_gives_the_models_outputs_and_gradient(name, make_net, images, in_graph, tmp_path):
    net = make_net()
    net.save(tmp_path / name) if "." in name else net.export(tmp_path / name, verbose=False)
    victim = Victim(load_model(tmp_path / name))
    gc.collect()
    assert victim.input_shape == (6, 6, 3)
    assert victim.name in (net.name, name)
    for found, expected in zip(in_graph(victim, images), in_graph(net, images), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


def save_signatures(folder, **functions):
    signatures = {
        name: tf.function(function).get_concrete_function(tf.TensorSpec([None, 2], dtype))
        for name, (function, dtype) in functions.items()
    }
    tf.saved_model.save(tf.Module(), folder, signatures)


def test_the_choice_of_signature(tmp_path):
    x = tf.ones((1, 2))
    double, triple = (lambda x: 2 * x, tf.float64), (lambda x: 3 * x, tf.float32)
    save_signatures(tmp_path / "a", serving_default=(lambda x: tf.strings.to_number(x), tf.string), double=double)
    assert np.all(Victim(load_model(tmp_path / "a"))(x) == 2)
    save_signatures(tmp_path / "b", double=double, triple=triple)
    with pytest.raises(ValueError, match=r"double.*triple.*FOLDER:NAME"):
        load_model(tmp_path / "b")
    assert np.all(Victim(load_model(f"{tmp_path / 'b'}:triple"))(x) == 3)
    with pytest.raises(ValueError, match="a is one"):
        load_model(tmp_path)


def test_a_signature_outlives_its_saved_model(make_net, images, in_graph, tmp_path):
    net = make_net()
    net.export(tmp_path, verbose=False)
    signature = tf.saved_model.load(tmp_path).signatures["serving_default"]
    gc.collect()
    np.testing.assert_allclose(in_graph(Victim(signature), images)[1], in_graph(net, images)[1], atol=1e-6)


@pytest.mark.parametrize("name", ["net.keras", "net.h5"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_lambda_runs_only_if_trusted(name, nested, tmp_path, capsys):
    net = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: print("it ran") or 2 * x, (2,))])
    (keras.Model(inputs := keras.Input((2,)), net(inputs)) if nested else net).save(tmp_path / name)
    capsys.readouterr()
    with pytest.raises(ValueError, match=r"trust=True.*--trust"):
        load_model(tmp_path / name)
    assert "it ran" not in capsys.readouterr().out
    assert np.all(Victim(load_model(tmp_path / name, trust=True))(tf.ones((1, 2))) == 2)


def test_a_saved_model_that_writes_files_needs_trust(tmp_path):
    def model(x):
        tf.io.write_file(str(tmp_path / "written"), "text")
        return x

    save_signatures(tmp_path / "net", serving_default=(model, tf.float32))
    with pytest.raises(ValueError, match=r"WriteFile.*trust=True"):
        load_model(tmp_path / "net")
    assert Victim(load_model(tmp_path / "net", trust=True)).input_shape == (2,)


def test_a_python_file_runs_only_if_trusted(tmp_path, capsys):
    (tmp_path / "victim_factor.py").write_text("FACTOR = 2")
    (tmp_path / "net.py").write_text("from victim_factor import FACTOR\nprint('it ran')\ndef f(x): return FACTOR * x")
    with pytest.raises(ValueError, match=r"trust=True.*--trust"):
        load_model(f"{tmp_path}/net.py:f")
    assert not capsys.readouterr().out
    assert load_model(f"{tmp_path}/net.py:f", trust=True)(4) == 8
    with pytest.raises(ValueError, match="nothing named 'g'"):
        load_model(f"{tmp_path}/net.py:g", trust=True)


class Double(keras.Layer):
    def call(self, x):
        return 2 * x


@pytest.mark.parametrize("name", ["net.keras", "net.h5"])
def test_custom_objects(name, tmp_path):
    keras.Sequential([keras.Input((2,)), Double()]).save(tmp_path / name)
    with pytest.raises(ValueError, match=r"Double.*custom_objects="):
        load_model(tmp_path / name)
    assert np.all(load_model(tmp_path / name, custom_objects={"Double": Double})(tf.ones((1, 2))) == 2)


def test_addons_normalisation_loads_without_addons(images, tmp_path):
    layers = [keras.layers.DepthwiseConv2D(1, depth_multiplier=2), *map(keras.layers.GroupNormalization, (2, 6))]
    net = keras.Sequential([keras.Input((6, 6, 3)), *layers])
    net.save(tmp_path / "net.h5")
    with h5py.File(tmp_path / "net.h5", "r+") as file:
        config = json.loads(file.attrs["model_config"])
        _, depthwise, group, instance = config["config"]["layers"]
        depthwise["config"]["groups"] = 1
        group["class_name"], instance["class_name"] = "Addons>GroupNormalization", "Addons>InstanceNormalization"
        file.attrs["model_config"] = json.dumps(config)
    np.testing.assert_allclose(load_model(tmp_path / "net.h5")(images), net(images), atol=1e-5)


def tiny_application(name, weights):
    assert weights == "imagenet"
    return keras.Sequential([keras.Input((6, 6, 3)), keras.layers.Identity()])


@pytest.mark.parametrize("name", [name for name in dir(keras.applications) if name[0].isupper()])
def test_an_application_takes_rgb_pixels(name, images, monkeypatch):
    monkeypatch.setattr(keras.applications, name, functools.partial(tiny_application, name))
    if name.startswith(("VGG", "ResNet")) and not name.endswith("V2"):
        expected = images[..., ::-1] - [103.939, 116.779, 123.68]
    elif name.startswith("DenseNet"):
        expected = (images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    else:
        expected = images if name.startswith(("Efficient", "ConvNeXt", "MobileNetV3")) else images / 127.5 - 1
    for source in (name, f"keras.applications.{name}"):
        np.testing.assert_allclose(Victim(load_model(source))(images), expected, atol=1e-4)


def test_the_zoo(monkeypatch):
    monkeypatch.setattr(zoo, "load", str.upper)
    assert load_model("zoo:resnet50") == "RESNET50"


def test_what_is_not_a_model(make_net, tmp_path):
    with pytest.raises(FileNotFoundError, match="ResNet50"):
        load_model("resnet50")
    make_net().save_weights(tmp_path / "net.weights.h5")
    (tmp_path / "text.keras").write_text("text")
    for name in ("net.weights.h5", "text.keras"):
        with pytest.raises(ValueError, match="as a whole model"):
            load_model(tmp_path / name)


def test_a_damaged_file_is_called_so(make_net, tmp_path):
    net = make_net()
    net.save(path := tmp_path / "net.keras")
    whole = path.read_bytes()
    for content in (b"", whole[:-30], whole.replace(net.get_weights()[0].tobytes()[:8], bytes(8))):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated, damaged"):
            load_model(path)
    net.save(tmp_path / "net.h5")
    (tmp_path / "net.h5").replace(path)
    with pytest.raises(ValueError, match=r"HDF5.*\.h5"):
        load_model(path)
    net.export(tmp_path / "net", verbose=False)
    (data,) = tmp_path.glob("net/variables/*.data-*")
    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(ValueError, match="truncated or damaged"):
        load_model(tmp_path / "net")


@pytest.mark.parametrize("name", ["MobileNetV3Small", "MobileNetV3Large"])
def test_an_application_of_any_size_takes_that_of_its_weights(name, monkeypatch):
    build = getattr(keras.applications, name)
    monkeypatch.setattr(keras.applications, name, lambda weights: build(weights=None))
    assert Victim(load_model(name)).input_shape == (224, 224, 3)
