"""What tfadv needs of Keras before any of its layers is imported: the right backend, and their registered names."""

import pkgutil
from collections.abc import Iterable
from typing import Any

import wrapt

_OTHER_BACKENDS = ("jax", "torch", "openvino")


def require_tensorflow_backend() -> None:
    """Raises `RuntimeError` if Keras runs on another backend, also on one that is not installed."""
    try:
        import keras

        backend = keras.config.backend()
    except ModuleNotFoundError as error:
        if error.name not in _OTHER_BACKENDS:
            raise
        backend = error.name
    if backend != "tensorflow":
        raise RuntimeError(
            f"tfadv needs Keras's TensorFlow backend, but Keras is set to {backend}. Set the environment variable "
            "KERAS_BACKEND=tensorflow before Keras is imported, and in a notebook restart the kernel. A .keras file "
            "that was saved under another backend loads under TensorFlow."
        )


class _NotYetImported:
    """Takes the place of one of our classes in Keras's registry, until importing the class replaces it."""

    def __init__(self, path: str) -> None:
        self._path = path

    def from_config(self, config: dict[str, Any]) -> Any:
        return pkgutil.resolve_name(self._path).from_config(config)


def register_when_keras_loads(names: Iterable[str]) -> None:
    """Makes `import tfadv` enough for Keras to load a file that holds one of the classes with these public names."""
    paths = {name: f"tfadv:{name}" for name in names if name[0].isupper() and name not in ("Report", "Scorer")}
    paths["InstanceNormalization"] = "tfadv.victims.old_layers:InstanceNormalization"

    def register(keras: Any) -> None:
        for name, path in paths.items():
            keras.saving.get_custom_objects().setdefault(f"tfadv>{name}", _NotYetImported(path))

    wrapt.register_post_import_hook(register, "keras")
