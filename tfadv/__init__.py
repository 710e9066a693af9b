"""tfadv: how much of a Keras model's real metric survives an imperceptible change to its input.

`__init__.pyi` lists the public names. Each is imported on first use, so that a command can answer `--help`, and set its
environment, before TensorFlow loads.
"""

from typing import Any

import lazy_loader

from tfadv import keras_setup

__version__ = "0.1.0"

_WITHOUT_TENSORFLOW = ("Report", "audio", "compare", "data")

_import, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name in __all__ and name not in _WITHOUT_TENSORFLOW:
        keras_setup.require_tensorflow_backend()
    return _import(name)


keras_setup.register_when_keras_loads(__all__)
