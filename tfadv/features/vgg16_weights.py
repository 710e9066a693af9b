"""VGG16's convolution weights, from the hub, a local file or a Keras model."""

import hashlib
import os

import keras
import numpy as np
import safetensors

from tfadv.io import hub

# Each convolution maps to its name in the checkpoint, and to the start of the SHA-256 of its kernel and bias.
_MODULES = {
    "conv1_1": ("features.0", "de102ce96b6dfa3c"),
    "conv1_2": ("features.2", "97ecd56067620fd9"),
    "conv2_1": ("features.5", "9fe20219f31c46f1"),
    "conv2_2": ("features.7", "088161cd75823a60"),
    "conv3_1": ("features.10", "9cbd3e997a6e40a5"),
    "conv3_2": ("features.12", "e4e2dfa4058a334f"),
    "conv3_3": ("features.14", "2ee03e54ad52c9f7"),
    "conv4_1": ("features.17", "14ad6f673ab96264"),
    "conv4_2": ("features.19", "1d209bf3df915b1c"),
    "conv4_3": ("features.21", "99bad626b8f6e081"),
    "conv5_1": ("features.24", "ffb7d590246635aa"),
    "conv5_2": ("features.26", "ed1906a7cc760b1b"),
    "conv5_3": ("features.28", "021316c9f7dcdb42"),
}
LAYERS = tuple(_MODULES)
KERAS_LAYERS = {f"block{name[4]}_conv{name[6]}": name for name in LAYERS}
_KERAS_MEAN = np.array([123.68, 116.779, 103.939], np.float32) / 255


def up_to(layer: str) -> tuple[str, ...]:
    return LAYERS[: LAYERS.index(layer) + 1]


def from_checkpoint(layer: str, path: str | os.PathLike[str] | None = None) -> list[np.ndarray]:
    """Returns the input's mean, then each kernel and bias, for RGB in 0..1. Without `path`, they are the hub's."""
    tensors = _from_hub(layer) if path is None else _read(path, layer)
    arrays = [array.transpose(2, 3, 1, 0) if array.ndim == 4 else array for array in tensors]
    arrays[0] = arrays[0] / np.array(hub.IMAGENET_STD, np.float32)[:, None]
    return [np.array(hub.IMAGENET_MEAN, np.float32), *arrays]


def from_keras(model: keras.Model, layer: str) -> list[np.ndarray]:
    """The same for `keras.applications.VGG16`, which expects mean-subtracted BGR in 0..255."""
    names = list(KERAS_LAYERS)[: len(up_to(layer))]
    arrays = [array.astype(np.float32) for name in names for array in model.get_layer(name).get_weights()]
    arrays[0] = 255 * arrays[0][:, :, ::-1]
    return [_KERAS_MEAN, *arrays]


def _read(path: str | os.PathLike[str], layer: str) -> list[np.ndarray]:
    names = [f"{_MODULES[name][0]}.{part}" for name in up_to(layer) for part in ("weight", "bias")]
    try:
        with safetensors.safe_open(path, "np") as file:
            return [file.get_tensor(name).astype(np.float32) for name in names]
    except (safetensors.SafetensorError, OSError) as error:
        raise ValueError(f"{path} is not a safetensors file with timm's VGG16 up to {layer}: {error}") from error


def _verified(tensors: list[np.ndarray]) -> list[np.ndarray]:
    """Hashes only the tensors that were read, which are a small part of the file."""
    for kernel, bias, (module, digest) in zip(tensors[::2], tensors[1::2], _MODULES.values(), strict=False):
        if not hashlib.sha256(kernel.tobytes() + bias.tobytes()).hexdigest().startswith(digest):
            raise ValueError(f"{module} has the wrong checksum.")
    return tensors


def _from_hub(layer: str) -> list[np.ndarray]:
    try:
        return hub.VGG16.read(lambda path: _verified(_read(path, layer)))
    except ConnectionError as error:
        raise ConnectionError(f"{error}\nTry again, or name a local copy with weights= or --weights.") from error
