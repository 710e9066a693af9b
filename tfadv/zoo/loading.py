"""`tfadv.load_model`: a model from the zoo, or from any source that `victims/loading.py` reads."""

import os
from typing import Any

from tfadv import zoo
from tfadv.victims.loading import load_source


def load_model(
    source: str | os.PathLike[str], *, custom_objects: dict[str, Any] | None = None, trust: bool = False
) -> Any:
    """Returns a model that attacks and `evaluate` accept.

    Args:
        source: a `.keras` or `.h5` file; a SavedModel's folder, or `"folder:signature"`; `"ResNet50"` or
            `"keras.applications.ResNet50"`, which then takes RGB in 0..255; `"zoo:resnet50"`; `"file.py:name"`;
            a `.tflite` file; or a TF Serving URL that ends in `:predict`, for which `Endpoint` has more options.
        custom_objects: the classes and functions that a Keras file names, as for `keras.saving.load_model`.
        trust: allow the file's own code to run: a Python file, or the lambdas in a Keras file.
    """
    if isinstance(source, str) and source.startswith("zoo:"):
        return zoo.load(source.removeprefix("zoo:"))
    return load_source(source, custom_objects, trust)
