"""Reference models with public weights, to try attacks on and to compare against."""

from collections.abc import Callable

import keras

from tfadv.zoo import classifiers

_MODELS: dict[str, Callable[[], keras.Model]] = {
    "vgg16": classifiers.vgg16,
    "inception_v3": classifiers.inception_v3,
    "inception_resnet_v2": classifiers.inception_resnet_v2,
    "resnet18": classifiers.resnet18,
    "resnet50": classifiers.resnet50,
}


def names() -> list[str]:
    """Returns the names that `load` accepts."""
    return list(_MODELS)


def load(name: str) -> keras.Model:
    """Builds a reference model, downloading its weights on first use.

    The classifiers take RGB images of any size in 0..255 and return 1,000 ImageNet logits.
    """
    if name not in _MODELS:
        raise ValueError(f"The zoo has no model named {name!r}. Choose from: {', '.join(_MODELS)}.")
    return _MODELS[name]()
