"""Reference models with public weights, to try attacks on and to compare against."""

from collections.abc import Callable

import keras

from tfadv.tasks import Classification, Task
from tfadv.zoo import classifiers, wav2vec2

_MODELS: dict[str, Callable[[], keras.Model]] = {
    "vgg16": classifiers.vgg16,
    "inception_v3": classifiers.inception_v3,
    "inception_resnet_v2": classifiers.inception_resnet_v2,
    "resnet18": classifiers.resnet18,
    "resnet50": classifiers.resnet50,
    "wav2vec2": wav2vec2.model,
}


def names() -> list[str]:
    """Returns the names that `load` accepts."""
    return list(_MODELS)


def load(name: str) -> keras.Model:
    """Builds a reference model, downloading its weights on first use.

    The classifiers take RGB images of any size in 0..255 and return 1,000 ImageNet logits. wav2vec2 takes 16 kHz
    waveforms `(batch, samples)` and returns character logits.
    """
    _check(name)
    return _MODELS[name]()


def task(name: str) -> Task:
    """Returns the task that reads a reference model's outputs."""
    _check(name)
    return wav2vec2.task() if name == "wav2vec2" else Classification()


def _check(name: str) -> None:
    if name not in _MODELS:
        raise ValueError(f"The zoo has no model named {name!r}. Choose from: {', '.join(_MODELS)}.")
