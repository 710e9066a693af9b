"""What the models that run outside TensorFlow share: they take and return NumPy arrays."""

import abc
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

type Arrays = dict[Any, np.ndarray]  # The key is an input's or output's name, or `None` for one without a name.


class ArrayModel(abc.ABC):
    """A model that is called from Python, and cannot be traced.

    Attributes:
        name: what reports call it.
        input_specs: the spec of each input, by name. It is empty if the inputs are not known.
    """

    name: str
    input_specs: dict[str, tf.TensorSpec | None]

    def __call__(self, inputs: Any) -> Any:
        """Takes an array or a dict of arrays by name, batch first. Returns an array, or a dict of several outputs."""
        named: dict[Any, Any] = dict(inputs) if isinstance(inputs, Mapping) else {None: inputs}
        if any(tf.is_symbolic_tensor(one) or isinstance(one, keras.KerasTensor) for one in named.values()):
            raise TypeError(f"{self.name} runs outside TensorFlow, so it cannot be traced and has no gradient.")
        arrays = {name: np.asarray(one) for name, one in named.items()}
        if len({one.shape[:1] for one in arrays.values()}) != 1 or any(one.ndim == 0 for one in arrays.values()):
            shapes = [one.shape for one in arrays.values()]
            raise ValueError(f"Each input of {self.name} needs a first axis with the same rows; got shapes {shapes}.")
        outputs = {
            name: one.astype(np.float32 if one.dtype.kind == "f" else np.int64, copy=False)
            for name, one in self._answer(arrays, len(next(iter(arrays.values())))).items()
        }
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @abc.abstractmethod
    def _answer(self, inputs: Arrays, rows: int) -> Arrays:
        """The model's numeric outputs, each with `rows` rows."""


def is_text(values: np.ndarray) -> bool:
    return values.dtype.kind in "SUT" or (
        values.dtype.kind == "O" and all(isinstance(one, str | bytes) for one in values.flat)
    )


def stored_as(values: np.ndarray, dtype: Any) -> np.ndarray:
    """The nearest values of a numeric dtype. A plain cast to integers would truncate, and wrap around."""
    if np.dtype(dtype).kind in "iu" and not np.can_cast(values.dtype, dtype):
        limits = np.iinfo(dtype)
        if values.dtype.kind in "iu":
            values = np.clip(values, limits.min, limits.max)
        else:
            values = np.rint(values.astype(np.float32 if limits.bits < 32 else np.float64, copy=False))
            # The largest 64-bit integer would become a float that is too large.
            values = np.clip(values, limits.min, limits.max if limits.bits < 64 else np.nextafter(float(limits.max), 0))
            values[np.isnan(values)] = 0
    return np.ascontiguousarray(values, dtype)


def joined(parts: list[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
