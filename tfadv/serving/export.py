"""Writing an attack as a SavedModel that has been seen to run."""

import contextlib
import json
import os
import shutil
import uuid
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

import tfadv
from tfadv.core.tensors import refusal
from tfadv.io.files import PARTIAL_SUFFIX
from tfadv.io.terminal import printable
from tfadv.serving import inputs, signatures, warm_up
from tfadv.serving.interface import Exportable
from tfadv.victims.graph import saved_models
from tfadv.victims.graph.keras_internals import without_cudnn

FORMAT_VERSION = 1  # Raise this when the name or the meaning of a signature changes.


def export(
    attack: Exportable,
    filepath: str | os.PathLike[str],
    input_signature: Any = None,
    *,
    keywords: Sequence[str] | None = None,
    xla: bool = False,
    verbose: bool = False,
) -> None:
    """The arguments are those of `Attack.export`."""
    path = _vacant(filepath)
    with without_cudnn():
        offered = signatures.trace(attack, inputs.describe(attack, input_signature, keywords), xla)
    functions = {name: signature.function for name, signature in offered.items()}
    requests = {name: signature.warm_up for name, signature in offered.items() if signature.warm_up}

    # The root holds only TensorFlow's variables. With a Keras object in it, a server would not find their values.
    root = tf.Module()
    root.weights = list({id(v): v for function in functions.values() for v in function.variables}.values())
    with _atomic_folder(path) as folder:
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(root, str(folder), functions, options)
        if message := _rehearse(folder, requests[signatures.DEFAULT], xla):
            # A server does not load a version whose warm-up fails.
            warnings.warn(f"The export has no warm-up, since it refused an example of noise: {message}", stacklevel=3)
            requests = {}
        (extra := folder / "assets.extra").mkdir()
        warm_up.write(extra, requests)
        (extra / "tfadv.json").write_text(json.dumps(_facts(attack, xla), indent=2) + "\n")
    if verbose:
        print(_summary(path, functions))


def _vacant(filepath: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(filepath):
        raise ValueError(f"{filepath} is not a local path. Export to a local folder, and then copy it.")
    path = Path(filepath).expanduser().resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        models = path.parent if path.name.isdecimal() else path
        versions = [int(child.name) for child in models.glob("*") if child.name.isdecimal()]
        advice = f"a new version, such as {models / str(max(versions) + 1)}" if versions else "a new folder"
        raise FileExistsError(f"{path} exists, and an export replaces nothing. Name {advice}.")
    return path


@contextlib.contextmanager
def _atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a folder that becomes `path` if the block ends well. A server ignores it, as its name is no number."""
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    partial.mkdir(parents=True)
    try:
        yield partial
        for written in filter(Path.is_file, partial.rglob("*")):
            with written.open("ab") as file:
                os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            _vacant(path).rmdir()
        partial.rename(path)  # This fails if another export has just taken the place.
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _rehearse(folder: Path, request: signatures.Request, xla: bool) -> str | None:
    """Loads the export as a server does, and sends it a request. Returns the message if that is refused."""
    saved_models.check_servable(folder, xla)
    try:
        saved_models.run_in_session(folder, signatures.DEFAULT, {name: part.numpy() for name, part in request.items()})
    except tf.errors.InvalidArgumentError as error:
        if message := refusal(error):
            return message
        raise
    return None


def _facts(attack: Exportable, xla: bool) -> dict[str, Any]:
    settings = {"epsilon": attack.threat.epsilon, "value_range": attack.value_range, "norm": attack.threat.name}
    settings |= {"steps": attack.steps, "seed": attack.seed}
    versions = {"format": FORMAT_VERSION, "tfadv": tfadv.__version__, "tensorflow": tf.__version__}
    return {**versions, "attack": type(attack).__name__, **settings, "xla": bool(xla)}


def _summary(path: Path, functions: dict[str, Any]) -> str:
    lines = [f"Exported to {path}"]
    for name, function in functions.items():
        specs = function.structured_input_signature[1]
        taken = ", ".join(f"{key} {spec.dtype.name} {spec.shape}" for key, spec in specs.items())
        lines.append(f"  {name}: {taken} -> {', '.join(function.structured_outputs)}")
    if not path.name.isdecimal():
        lines.append(f"TF Serving loads only folders that are named by a version number, such as {path / '1'}.")
    return "\n".join(map(printable, lines))
