"""ImageNet classifiers from timm's checkpoints, made of stock Keras layers so that they load without tfadv."""

import re
from collections.abc import Sequence

import keras
import numpy as np
from keras import layers

from tfadv.io import hub
from tfadv.zoo.resnet import resnet


def vgg16() -> keras.Model:
    weights = hub.VGG16.load()
    model = _application(keras.applications.VGG16, normalise(_resized_input(224)), "vgg16_tv")
    modules = [*_modules(weights, ["features", "pre_logits"], ".weight"), "head.fc"]
    for layer, module in zip([layer for layer in model.layers if layer.weights], modules, strict=True):
        _set_linear(layer, weights, module)
    return model


def inception_v3() -> keras.Model:
    def count_padding(layer: keras.Layer, *args: keras.KerasTensor, **kwargs: object) -> keras.KerasTensor:
        # torchvision's average pooling counts the zeros beyond the border, and Keras's does not.
        if isinstance(layer, layers.AveragePooling2D):
            return layers.AveragePooling2D(3, strides=1)(layers.ZeroPadding2D()(*args))
        return layer(*args, **kwargs)

    weights = hub.INCEPTION_V3.load()
    model = _application(keras.applications.InceptionV3, normalise(_resized_input(299), 0.5, 0.5), "inception_v3_tv")
    early = [f"Mixed_5{block}.branch{branch}" for block in "bcd" for branch in ("1x1", "5x5", "3x3", "_pool")]
    _set_inception(model, weights, _modules(weights, ["Conv2d", *early, "Mixed_[67]"], ".conv.weight"), "fc")
    return keras.models.clone_model(model, clone_function=lambda layer: layer, call_function=count_padding)


def inception_resnet_v2() -> keras.Model:
    weights = hub.INCEPTION_RESNET_V2.load()
    inputs = normalise(_resized_input(299), 0.5, 0.5)
    model = _application(keras.applications.InceptionResNetV2, inputs, "inception_resnet_v2_tf")
    stages = ["conv2d_[1-4]", "mixed_5b", r"repeat\.", "mixed_6a", "repeat_1", "mixed_7a", "repeat_2", "block8"]
    residual = [layer for layer in model.layers if isinstance(layer, layers.Conv2D) and layer.use_bias]
    for layer, module in zip(residual, _modules(weights, stages, ".conv2d.weight"), strict=True):
        _set_linear(layer, weights, f"{module}.conv2d")
    _set_inception(model, weights, _modules(weights, stages, ".conv.weight"), "classif")
    _set_conv_norm(model.get_layer("conv_7b"), model.get_layer("conv_7b_bn"), weights, "conv2d_7b")
    return model


def resnet18() -> keras.Model:
    return _resnet_classifier(hub.RESNET18.load(), "resnet18_a1")


def resnet50() -> keras.Model:
    return _resnet_classifier(hub.RESNET50.load(), "resnet50_a1")


def normalise(
    images: keras.KerasTensor,
    mean: float | Sequence[float] = hub.IMAGENET_MEAN,
    std: float | Sequence[float] = hub.IMAGENET_STD,
) -> keras.KerasTensor:
    """Standardises 0..255 images by statistics that are given for 0..1."""
    return layers.Rescaling(np.divide(1 / 255, std).tolist(), (-np.divide(mean, std)).tolist())(images)


def _resized_input(size: int) -> keras.KerasTensor:
    resized = layers.Resizing(size, size, antialias=True)(keras.Input((None, None, 3), name="images"))
    # XLA has no antialiased resize, and on a GPU Keras uses XLA unless a layer rules it out. This layer changes
    # nothing, and it rules XLA out also in a saved copy, which a flag on the resizing layer would not.
    return layers.RandomTranslation(0, 0, name="no_xla")(resized, training=False)


def _application(build: type, inputs: keras.KerasTensor, name: str) -> keras.Model:
    return build(weights=None, input_tensor=inputs, classifier_activation=None, name=name)


def _resnet_classifier(weights: hub.Weights, name: str) -> keras.Model:
    resized = _resized_input(224)
    head = layers.Dense(1000, name="predictions")
    logits = head(layers.GlobalAveragePooling2D()(resnet(normalise(resized), weights)[-1]))
    _set_linear(head, weights, "fc")
    return keras.Model(keras.utils.get_source_inputs(resized)[0], logits, name=name)


def _natural_order(name: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _modules(weights: hub.Weights, stages: Sequence[str], suffix: str) -> list[str]:
    """Lists the checkpoint's modules that have a `suffix` tensor, stage by stage, as Keras creates them."""
    modules = sorted((name.removesuffix(suffix) for name in weights if name.endswith(suffix)), key=_natural_order)
    return [module for stage in stages for module in modules if re.match(stage, module)]


def _set_linear(layer: keras.Layer, weights: hub.Weights, module: str) -> None:
    kernel = weights[f"{module}.weight"]
    kernel = kernel.transpose(*range(2, kernel.ndim), 1, 0).reshape(layer.kernel.shape)
    layer.set_weights([kernel, weights[f"{module}.bias"]])


def _set_conv_norm(conv: keras.Layer, norm: keras.Layer, weights: hub.Weights, module: str) -> None:
    # Keras's Inception models normalise without a scale, so the checkpoint's scale goes into the kernel.
    scale, shift, mean, variance = (
        weights[f"{module}.bn.{name}"] for name in ("weight", "bias", "running_mean", "running_var")
    )
    conv.set_weights([weights[f"{module}.conv.weight"].transpose(2, 3, 1, 0) * scale])
    norm.set_weights([shift, mean * scale, variance])


def _set_inception(model: keras.Model, weights: hub.Weights, modules: Sequence[str], head: str) -> None:
    def created(prefix: str) -> list[keras.Layer]:
        found = [layer for layer in model.layers if layer.name.startswith(prefix)]
        return sorted(found, key=lambda layer: _natural_order(layer.name))

    for conv, norm, module in zip(created("conv2d"), created("batch_normalization"), modules, strict=True):
        _set_conv_norm(conv, norm, weights, module)
    _set_linear(model.get_layer("predictions"), weights, head)
