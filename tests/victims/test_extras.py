"""Models from KerasCV, KerasHub, Addons and Keras 2, against their own `predict`. A test skips without its package."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfadv
from tfadv import load_model
from tfadv.victims.victim import Victim


def package(name):
    return pytest.importorskip(name, exc_type=ImportError)


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def photos(rng, height, width):
    return rng.uniform(0, 255, (2, height, width, 3)).astype("f")


def hub_backbone(stacks):
    return package("keras_hub").models.ResNetBackbone(
        [64], [3], [64] * stacks, [1] * stacks, [1] + [2] * (stacks - 1), "basic_block"
    )


def cv_backbone():
    """The least that KerasCV's tasks accept."""
    x = images = keras.Input((None, None, 3))
    x = keras.layers.Rescaling(1 / 64, -2)(x)
    for level in range(1, 6):
        x = keras.layers.Conv2D(4, 3, 2, "same", name=f"P{level}")(x)
    backbone = package("keras_cv").models.Backbone(inputs=images, outputs=x)
    backbone.pyramid_level_inputs = {f"P{level}": f"P{level}" for level in range(2, 6)}
    return backbone


def cv_classifier():
    return package("keras_cv").models.ImageClassifier(cv_backbone(), 3)


def cv_deeplab():
    return package("keras_cv").models.DeepLabV3Plus(cv_backbone(), 3)


def hub_classifier():
    hub = package("keras_hub")
    converter = hub.layers.ResNetImageConverter(image_size=(16, 16), scale=[0.01, 0.02, 0.03], offset=-1)
    preprocessor = hub.models.ResNetImageClassifierPreprocessor(converter)
    return hub.models.ResNetImageClassifier(hub_backbone(1), 3, preprocessor)


def hub_deeplab():
    hub = package("keras_hub")
    backbone = hub.models.DeepLabV3Backbone(hub_backbone(2), "P3", 2, [2], "P2", image_shape=(32, 32, 3))
    converter = hub.layers.DeepLabV3ImageConverter(image_size=(32, 32), scale=1 / 255)
    preprocessor = hub.models.DeepLabV3ImageSegmenterPreprocessor(converter)
    return hub.models.DeepLabV3ImageSegmenter(backbone, 3, preprocessor=preprocessor)


@pytest.mark.parametrize("make", [cv_classifier, cv_deeplab, hub_classifier, hub_deeplab])
def test_classifiers_and_segmenters_answer_as_predict_does(make, rng, in_graph):
    model, x = make(), photos(rng, 64, 64)
    model.jit_compile = False
    victim = Victim(model)
    victim.prepare(x)
    outputs, gradient = in_graph(victim, x)
    np.testing.assert_allclose(outputs, model.predict(x, verbose=0), atol=1e-5)
    assert np.abs(gradient).max() > 0
    assert victim.input_shape == (None, None, 3)
    if make is hub_deeplab:
        with pytest.raises(ValueError, match="aspect ratio"):
            victim(photos(rng, 32, 64))


def assert_among_candidates(predicted, found, to_xyxy):
    """Each box that `predict` keeps is a candidate, with that score for that class."""
    for image in range(2):
        count = int(predicted["num_detections"][image])
        assert count
        labels = predicted["classes" if "classes" in predicted else "labels"][image].astype(int)
        for box, score, label in zip(predicted["boxes"][image][:count], predicted["confidence"][image], labels):  # noqa: B905
            same = np.abs(found["boxes"][image] - to_xyxy(box)).max(1) < 0.01
            assert np.abs(found["scores"][image][same, label] - score).min() < 1e-5


@pytest.mark.parametrize("name", ["RetinaNet", "YOLOV8Detector"])
def test_keras_cv_detectors(name, rng, in_graph):
    cv = package("keras_cv")
    decoder = cv.layers.NonMaxSuppression("xywh", name == "RetinaNet", confidence_threshold=0.0, max_detections=5)
    settings = {"fpn_depth": 1} if name == "YOLOV8Detector" else {}
    model = getattr(cv.models, name)(cv_backbone(), 2, "xywh", prediction_decoder=decoder, **settings)
    model.jit_compile, x = False, photos(rng, 64, 96)
    found, gradient = in_graph(Victim(model), x, lambda found: found["scores"])
    assert_among_candidates(model.predict(x, verbose=0), found, lambda box: [*box[:2], *(box[:2] + box[2:])])
    assert np.abs(gradient).max() > 0
    again, same = in_graph(Victim(model), x, lambda found: found["scores"], shape=(None, None, 3))
    np.testing.assert_allclose(again["boxes"], found["boxes"], atol=1e-3)
    np.testing.assert_allclose(same, gradient, atol=1e-3 * np.abs(gradient).max())


@pytest.mark.parametrize(
    ("crop", "pad", "scale", "start"),
    [(True, False, 2, [16, 0]), (False, True, 3, [0, -16]), (False, False, [3, 2], 0)],
)
def test_keras_hub_retinanet_gives_boxes_in_the_inputs_pixels(crop, pad, scale, start, rng, in_graph):
    hub = package("keras_hub")
    backbone = hub.models.RetinaNetBackbone(hub_backbone(2), 3, 3, False)
    converter = hub.layers.RetinaNetImageConverter(
        image_size=(32, 32), scale=1 / 255, crop_to_aspect_ratio=crop, pad_to_aspect_ratio=pad
    )
    preprocessor = hub.models.RetinaNetObjectDetectorPreprocessor(converter)
    model = hub.models.RetinaNetObjectDetector(backbone, 2, preprocessor=preprocessor, pre_logits_num_conv_layers=1)
    model.box_head.set_weights([weight / 10 for weight in model.box_head.get_weights()])  # Keeps boxes in the image.
    model.prediction_decoder.confidence_threshold, model.prediction_decoder.max_detections = 0.0, 5
    model.jit_compile, x = False, photos(rng, 64, 96)
    found, gradient = in_graph(Victim(model), x, lambda found: found["scores"])
    assert_among_candidates(
        model.predict(x, verbose=0), found, lambda yxyx: (yxyx.reshape(2, 2)[:, ::-1] * scale + start).ravel()
    )
    assert np.abs(gradient).max() > 0


@pytest.mark.parametrize("declared", ["yxyx", "xyxy"])
def test_keras_hub_d_fine(declared, rng):
    hub = package("keras_hub")
    shared = {"out_features": ["stage1", "stage2"], "image_shape": (32, 64, 3)}
    features = hub.models.HGNetV2Backbone(
        stem_channels=[3, 8, 8],
        stackwise_stage_filters=[[8, 8, 16, 1, 1, 3], [16, 8, 32, 1, 1, 3]],
        apply_downsample=[False, True],
        use_lightweight_conv_block=[False, False],
        depths=[1, 1],
        hidden_sizes=[16, 32],
        embedding_size=8,
        use_learnable_affine_block=True,
        hidden_act="relu",
        **shared,
    )
    sizes = dict.fromkeys(
        ("encoder_hidden_dim", "hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim", "lqe_hidden_dim"), 16
    )
    sizes |= dict.fromkeys(("num_labels", "num_feature_levels", "num_attention_heads", "decoder_attention_heads"), 2)
    sizes |= dict.fromkeys(("num_encoder_layers", "num_decoder_layers", "num_lqe_layers"), 1)
    backbone = hub.models.DFineBackbone(
        backbone=features,
        decoder_in_channels=[16, 16],
        num_denoising=0,
        learn_initial_query=False,
        num_queries=5,
        anchor_image_size=(32, 64),
        feat_strides=[4, 8],
        encoder_in_channels=[16, 32],
        encode_proj_layers=[1],
        hidden_expansion=0.5,
        depth_multiplier=0.5,
        eval_idx=-1,
        decoder_n_points=[2, 2],
        **sizes,
        **shared,
    )
    model = hub.models.DFineObjectDetector(backbone, 2, declared)
    model.prediction_decoder.confidence_threshold = 0.0
    model.jit_compile, x = False, photos(rng, 32, 64)
    found = tf.nest.map_structure(np.asarray, tf.function(Victim(model), autograph=False)(x))
    centres = (found["boxes"][..., :2] + found["boxes"][..., 2:]) / 2
    np.testing.assert_allclose(centres, model(x)["pred_boxes"][..., :2] * [64, 32], atol=1e-3)
    assert_among_candidates(model.predict(x, verbose=0), found, lambda yxyx: yxyx[[1, 0, 3, 2]])


WITH_ADDONS = """
import numpy as np, tensorflow_addons as addons, tf_keras, tfadv
tf_keras.utils.set_random_seed(0)
settings = {"gamma_initializer": "uniform", "beta_initializer": "uniform"}
net = tf_keras.Sequential([
    tf_keras.Input((6, 6, 3)), tf_keras.layers.Conv2D(4, 1),
    addons.layers.GroupNormalization(2, **settings), tf_keras.layers.ReLU(),
    addons.layers.InstanceNormalization(**settings),
    tf_keras.layers.Flatten(), tf_keras.layers.Dense(3, "softmax"),
])
x = np.load("x.npy")
adversarial = tfadv.PGD(net, epsilon=4, value_range=(0, 255), steps=1, random_start=False)(x)
np.savez("results", outputs=net.predict_on_batch(x), adversarial=adversarial)
net.save("net.h5")
net.save("net")
"""


def test_addons_layers_are_attacked_directly_and_load_as_keras_own(images, tmp_path):
    package("tensorflow_addons"), package("tf_keras")
    np.save(tmp_path / "x.npy", images)
    environment = {**os.environ, "TF_USE_LEGACY_KERAS": "1"}  # Addons' layers need Keras 2.
    subprocess.run([sys.executable, "-c", WITH_ADDONS], cwd=tmp_path, env=environment, check=True)
    expected = np.load(tmp_path / "results.npz")
    assert np.mean(expected["adversarial"] != images) > 0.9
    for name in ("net.h5", "net"):
        model = load_model(tmp_path / name)
        np.testing.assert_allclose(Victim(model)(images), expected["outputs"], atol=1e-5)
        attack = tfadv.PGD(model, epsilon=4, value_range=(0, 255), steps=1, random_start=False)
        assert np.mean(attack(images) == expected["adversarial"]) > 0.99


@pytest.mark.parametrize("name", [None, "net", "net.h5"])
def test_keras_2(name, images, tmp_path):
    old = package("tf_keras")
    layers = [old.layers.DepthwiseConv2D(3), old.layers.BatchNormalization(), old.layers.Dropout(0.5)]
    logits = old.Sequential([old.Input((6, 6, 3)), *layers, old.layers.Flatten(), old.layers.Dense(3)])
    model = net = old.Sequential([old.Input((6, 6, 3)), *logits.layers, old.layers.Softmax()])
    if name:
        net.save(tmp_path / name)
        model = load_model(tmp_path / name)
    assert Victim(model).input_shape == (6, 6, 3)
    np.testing.assert_allclose(Victim(model)(images), net.predict_on_batch(images), atol=1e-5)
    settings = {"epsilon": 4, "value_range": (0, 255), "steps": 1, "random_start": False}
    expected = tfadv.PGD(lambda x: logits(x, training=False), **settings)(images)
    np.testing.assert_array_equal(tfadv.PGD(model, **settings)(images), expected)


def test_keras_2_recurrent_layers_load(rng, tmp_path):
    old, x = package("tf_keras"), rng.normal(size=(2, 3, 2)).astype("f")
    both_ways = old.layers.Bidirectional(old.layers.LSTM(2, return_sequences=True))
    net = old.Sequential([old.Input((3, 2)), both_ways, old.layers.GRU(2)])
    net.save(tmp_path / "net.h5")
    np.testing.assert_allclose(load_model(tmp_path / "net.h5")(x), net(x), atol=1e-5)


def test_a_pytorch_module_is_scored(rng, in_graph):
    torch = package("torch")
    module, x = torch.nn.Linear(4, 2), rng.normal(size=(3, 4)).astype("f")
    victim = Victim(module)
    with pytest.raises(ValueError, match="eval"):
        victim.prepare(x)
    module.eval()
    victim.prepare(x)
    np.testing.assert_allclose(in_graph(victim, x)[0], module(torch.tensor(x)).detach(), atol=1e-6)
