"""A `.tflite` file, run by LiteRT."""

import os
import threading
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfadv.victims.array_models import ArrayModel, Arrays, is_text, joined, stored_as

type Details = dict[str, Any]  # This is what LiteRT says about one tensor.

# A batch is cut into pieces of these sizes. Each size has its own interpreter, so that none has to allocate again.
_SIZES = (512, 64, 8, 1)
# A piece with more input values than this is no faster for each example, and takes more memory.
_MOST_VALUES = 2**18
_MOST_THREADS = 8


class TFLiteModel(ArrayModel):
    """Takes real values and returns real values, whichever way the file stores them.

    Args:
        path: the file.
        signature: the one to run. The default is `serving_default`, or the only one.

    Attributes:
        input_range: the lowest and highest real value that the quantised input can hold. It is `None` unless exactly
            one input is quantised.
    """

    def __init__(self, path: str | os.PathLike[str], signature: str | None = None) -> None:
        path = Path(path)
        self.name, self._content = path.name, path.read_bytes()
        self._signature = _checked_signature(path, self._content, signature)
        try:
            session = _Session(self._content, self._signature, threads=1)
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"LiteRT cannot run {path}: {error}") from error
        self._inputs = session.inputs
        self._outputs = {name: one for name, one in session.outputs.items() if not _holds_text(one)}
        batches = {tuple(one["shape"][:1]) for one in self._inputs.values()}
        if len(batches) != 1 or batches == {()} or not self._outputs:
            raise ValueError(f"{path} needs inputs that all start with the same batch axis, and a numeric output.")
        is_open = all(one["shape_signature"][0] == -1 for one in self._inputs.values())
        self._sizes: tuple[int, ...] = _SIZES if is_open else (int(batches.pop()[0]),)
        self._sessions: dict[int, _Session] = {}
        self._lock = threading.Lock()
        self.input_specs = {name: _spec(one) for name, one in self._inputs.items()}
        ranges = [_real_range(one) for one in self._inputs.values() if _is_quantised(one)]
        self.input_range = ranges[0] if len(ranges) == 1 else None

    def _answer(self, inputs: Arrays, rows: int) -> Arrays:
        if None in inputs and len(self._inputs) == 1:
            inputs = dict.fromkeys(self._inputs, inputs[None])
        if set(inputs) != set(self._inputs):
            got = "one array" if None in inputs else list(inputs)
            raise ValueError(f"{self.name} takes a dict of the inputs {list(self._inputs)}; got {got}.")
        stored = {name: self._stored(name, values) for name, values in inputs.items()}
        outputs = {name: np.zeros([0, *one["shape"][1:]], one["dtype"]) for name, one in self._outputs.items()}
        if rows:
            with self._lock:
                outputs = joined(self._in_pieces(stored, rows))
        return {name: _real(values, self._outputs[name]) for name, values in outputs.items()}

    def _stored(self, name: str, values: np.ndarray) -> np.ndarray:
        details, shape = self._inputs[name], _spec(self._inputs[name]).shape
        if not shape.is_compatible_with(values.shape):
            raise ValueError(f"The input {name!r} of {self.name} has the shape {shape}; got {values.shape}.")
        if values.size and is_text(values) != _holds_text(details):
            wanted = "strings" if _holds_text(details) else "numbers"
            raise ValueError(f"The input {name!r} of {self.name} takes {wanted}; got {values.dtype}.")
        if _holds_text(details):
            encoded = [one.encode() if isinstance(one, str) else bytes(one) for one in values.flat]
            return np.array(encoded, object).reshape(values.shape)
        if _is_quantised(details):
            scale, zero_point = details["quantization"]
            values = np.rint(values.astype(np.float32, copy=False) / np.float32(scale)) + np.float32(zero_point)
        return stored_as(values, details["dtype"])

    def _in_pieces(self, inputs: Arrays, rows: int) -> list[Arrays]:
        width = sum(values.size // rows for values in inputs.values())
        parts, done = [], 0
        while done < rows:
            most = min(rows - done, _MOST_VALUES // max(width, 1))
            size = next((size for size in self._sizes if size <= most), self._sizes[-1])
            # A batch of a fixed size is filled up with copies of the last row.
            chosen = slice(done, done + size) if done + size <= rows else np.arange(done, done + size).clip(0, rows - 1)
            try:
                outputs = self._run({name: values[chosen] for name, values in inputs.items()}, size, width)
            except (ValueError, RuntimeError) as error:
                self._sessions.pop(size, None)  # An interpreter that has failed may be left half resized.
                if size == self._sizes[-1]:
                    raise ValueError(f"LiteRT cannot run {self.name}: {error}") from error
                self._sizes = tuple(smaller for smaller in self._sizes if smaller < size)
                continue
            parts.append({name: values[: rows - done] for name, values in outputs.items()})
            done += size
        return parts

    def _run(self, inputs: Arrays, size: int, width: int) -> Arrays:
        if size not in self._sessions:
            # Waking other threads takes longer than a small model needs for a few rows.
            is_small = size * len(self._content) < 2**22 and size * width < 2**14
            threads = 1 if is_small else min(os.process_cpu_count() or 1, _MOST_THREADS)
            self._sessions[size] = _Session(self._content, self._signature, threads)
        answers = self._sessions[size].run(inputs)
        outputs = {name: answers[name] for name in self._outputs}
        for name, values in outputs.items():
            if values.shape[:1] != (size,):
                if size > 1:
                    raise ValueError(f"its output {name!r} has the shape {values.shape} for {size} rows.")
                outputs[name] = values[None]  # A file for one example may have dropped the batch axis.
        return outputs


class _Session:
    """One interpreter, called by name whether or not the file has signatures."""

    def __init__(self, content: bytes, signature: str | None, threads: int) -> None:
        self._interpreter = _litert().interpreter.Interpreter(model_content=content, num_threads=threads)
        self._interpreter.allocate_tensors()
        self._runner = signature and self._interpreter.get_signature_runner(signature)
        if self._runner:
            self.inputs, self.outputs = self._runner.get_input_details(), self._runner.get_output_details()
        else:
            self.inputs = {one["name"]: one for one in self._interpreter.get_input_details()}
            self.outputs = {one["name"]: one for one in self._interpreter.get_output_details()}

    def run(self, inputs: Arrays) -> Arrays:
        interpreter = self._interpreter
        interpreter.reset_all_variables()  # A fused LSTM would start from the state that the last rows left.
        if self._runner:
            return self._runner(**inputs)
        # Neither resizing nor allocating does anything if the shapes are those of the last call.
        for name, values in inputs.items():
            interpreter.resize_tensor_input(self.inputs[name]["index"], values.shape)
        interpreter.allocate_tensors()
        for name, values in inputs.items():
            interpreter.set_tensor(self.inputs[name]["index"], values)
        interpreter.invoke()
        return {name: interpreter.get_tensor(one["index"]) for name, one in self.outputs.items()}


def _litert() -> Any:
    try:
        import ai_edge_litert.interpreter
        import ai_edge_litert.schema_py_generated
    except ImportError as error:
        raise ImportError(
            "A .tflite file needs LiteRT. Install tfadv's extra named tflite, or run: pip install ai-edge-litert"
        ) from error
    return ai_edge_litert


def _checked_signature(path: Path, content: bytes, name: str | None) -> str | None:
    """Refuses a file that LiteRT cannot run, and returns the signature to use, or `None` if there is none."""
    try:
        names = list(_litert().interpreter.Interpreter(model_content=content).get_signature_list())
    except (ValueError, RuntimeError) as error:
        cause = str(error).strip() if content else "it is empty"
        raise ValueError(
            f"LiteRT cannot load {path}: it is truncated, damaged, too new or not a TFLite file ({cause})."
        ) from error
    model = _litert().schema_py_generated.Model.GetRootAs(content)
    codes = [model.OperatorCodes(index).CustomCode() or b"" for index in range(model.OperatorCodesLength())]
    if flex := [code.decode(errors="replace") for code in codes if code.startswith(b"Flex")]:
        raise ValueError(
            f"{path} needs Flex operations, which LiteRT does not have: {', '.join(flex)}. "
            "Convert the model without SELECT_TF_OPS, or evaluate its SavedModel."
        )
    if name is None and len(names) <= 1:
        return next(iter(names), None)
    if (name or "serving_default") not in names:
        raise ValueError(f"Choose one of the signatures {names} of {path}: load 'FILE.tflite:NAME'.")
    return name or "serving_default"


def _holds_text(details: Details) -> bool:
    return np.dtype(details["dtype"]).kind in "SUO"


def _is_quantised(details: Details) -> bool:
    return details["quantization"][0] != 0 and np.dtype(details["dtype"]).kind in "iu"


def _spec(details: Details) -> tf.TensorSpec:
    shape = [None, *(None if size < 0 else int(size) for size in details["shape_signature"][1:])]
    is_real = _is_quantised(details) or np.dtype(details["dtype"]).kind == "f"
    return tf.TensorSpec(shape, tf.string if _holds_text(details) else tf.float32 if is_real else details["dtype"])


def _real(values: np.ndarray, details: Details) -> np.ndarray:
    scale, zero_point = details["quantization"]
    return (values.astype(np.float32) - zero_point) * np.float32(scale) if _is_quantised(details) else values


def _real_range(details: Details) -> tuple[float, float]:
    limits = np.iinfo(details["dtype"])
    low, high = _real(np.array([limits.min, limits.max]), details)
    return float(low), float(high)
