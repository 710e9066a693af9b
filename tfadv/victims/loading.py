"""Models from files and names. Nothing here runs a file's Python code unless the caller trusts it."""

import importlib.util
import os
import re
import sys
import traceback
import types
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tfadv.victims import conventions
from tfadv.victims.endpoint import URL_FORM, Endpoint
from tfadv.victims.graph.saved_models import operations_reaching_outside
from tfadv.victims.old_layers import OLD_LAYERS
from tfadv.victims.tflite import TFLiteModel

_TRUST = "If you trust the file, pass trust=True, or --trust to the command."


def load_source(source: str | os.PathLike[str], custom_objects: dict[str, Any] | None, trust: bool) -> Any:
    """The arguments are those of `tfadv.load_model`."""
    text = os.path.expanduser(source)
    if re.match(r"\s*(https?|grpcs?):/", text, re.IGNORECASE):
        return Endpoint(text)
    path, (before, _, name) = Path(text), text.rpartition(":")
    if _is_saved_model(path):
        return _saved_model(path, None, trust)
    if path.suffix == ".py":
        raise ValueError(f"Name the model or function in the file: '{text}:NAME'.")
    if _is_tflite(path):
        return TFLiteModel(path)
    if path.is_file() or (path / "config.json").is_file():
        return _keras_file(path, custom_objects or {}, trust)
    if path.is_dir():
        inner = "".join(f" {found.parent} is one." for found in sorted(path.glob("*/saved_model.pb")))
        raise ValueError(f"{path} is not a SavedModel: it has no saved_model.pb.{inner}")
    if before.endswith(".py"):
        return _python(Path(before), name, trust)
    if _is_tflite(Path(before)):
        return TFLiteModel(before, name)
    if before and _is_saved_model(Path(before)):
        return _saved_model(Path(before), name, trust)
    name = text.removeprefix("tf.").removeprefix("keras.applications.")
    if name[:1].isupper() and hasattr(keras.applications, name):
        return _application(name)
    if "://" in text or re.search(r":\d+/|/v1/models/", text):  # It is not quoted, since it may hold a password.
        raise FileNotFoundError(f"The model is neither a local file nor an http or https URL. {URL_FORM}")
    raise FileNotFoundError(
        f"There is no model at {text!r}. Give a .keras, .h5 or .tflite file, a SavedModel's folder, a name in "
        "keras.applications such as 'ResNet50', 'zoo:NAME', 'file.py:NAME' or a TF Serving URL."
    )


def check_archive(path: Path) -> None:
    """Refuses a damaged `.keras` file, which Keras would report as not found, or load with the wrong weights."""
    with path.open("rb") as file:
        if file.read(4) == b"\x89HDF":
            raise ValueError(f"{path} is an HDF5 file, as old versions of Keras wrote. Rename it to end in .h5.")
        try:
            with zipfile.ZipFile(file) as archive:
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(f"{damaged} has the wrong checksum")
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
            raise ValueError(
                f"Keras cannot load {path} as a whole model: it is truncated, damaged or not a Keras file ({error})."
            ) from error


def _keras_file(path: Path, custom_objects: dict[str, Any], trust: bool) -> keras.Model:
    if path.suffix == ".keras" and path.is_file():
        check_archive(path)
    # Importing Addons registers its layers. Keras 3 cannot build those, and would prefer them to `OLD_LAYERS`.
    registered = keras.saving.get_custom_objects()
    hidden = {name: registered.pop(name) for name in OLD_LAYERS if name.startswith("Addons>") and name in registered}
    try:
        return keras.saving.load_model(path, {**OLD_LAYERS, **custom_objects}, compile=False, safe_mode=not trust)
    except (ValueError, TypeError, KeyError, OSError) as error:
        if "safe_mode=False" in str(error):
            raise ValueError(f"{path} holds code, such as a Lambda layer, that loading would run. {_TRUST}") from None
        if "Could not locate" in str(error) or "Unknown layer" in str(error):
            cause = str(error).rpartition("Exception encountered: ")[2].partition(". ")[0]
            raise ValueError(
                f"{path} needs code that it does not hold. {cause}. Pass custom_objects=, load the model in a Python "
                "file and give 'file.py:NAME', or export it as a SavedModel."
            ) from error
        raise ValueError(f"Keras cannot load {path} as a whole model: {error}") from error
    finally:
        registered.update(hidden)


def _is_tflite(path: Path) -> bool:
    return path.suffix.lower() == ".tflite" and path.is_file()


def _is_saved_model(path: Path) -> bool:
    return path.is_dir() and tf.saved_model.contains_saved_model(path)


def _saved_model(path: Path, name: str | None, trust: bool) -> Any:
    if not trust and (found := operations_reaching_outside(path)):
        raise ValueError(f"{path} holds operations that use files or call Python: {', '.join(found)}. {_TRUST}")
    try:
        loaded = tf.saved_model.load(str(path))
    # A truncated file can raise IndexError.
    except (tf.errors.DataLossError, tf.errors.OutOfRangeError, IndexError) as error:
        raise ValueError(f"The variables of {path} are truncated or damaged: {error}") from error
    model = (
        loaded if name is None and callable(loaded) and not loaded.signatures else conventions.signature(loaded, name)
    )
    model.__name__ = path.resolve().name
    if model is not loaded:
        model.saved_model = loaded  # A signature does not keep its variables alive.
    return model


def _python(path: Path, name: str, trust: bool) -> Any:
    if not trust:
        raise ValueError(f"Loading {name!r} would run {path}. {_TRUST}")
    spec: Any = importlib.util.spec_from_file_location(f"tfadv_model_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, folder := str(path.resolve().parent))  # The file may import modules that lie beside it.
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        where = f" in line {lines[-1]}" if lines else ""
        raise ValueError(f"Running {path} failed{where}. {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
    if not hasattr(module, name):
        raise ValueError(f"{path} defines nothing named {name!r}.")
    return getattr(module, name)


def _application(name: str) -> keras.Model:
    families = {key: one for key, one in vars(keras.applications).items() if isinstance(one, types.ModuleType)}
    # Each family's module lists its models, except for `mobilenet_v3`.
    family = next((one for one in families.values() if hasattr(one, name)), None)
    family = family or families["mobilenet_v3" if name.startswith("MobileNetV3") else name]
    # MobileNetV3 leaves its input size open, and warns that its weights were trained at 224 pixels.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`input_shape` is undefined")
        network = getattr(keras.applications, name)(weights="imagenet")
    images = keras.Input([size or 224 for size in network.input_shape[1:]], name="images")
    return keras.Model(images, network(family.preprocess_input(images)), name=name)
