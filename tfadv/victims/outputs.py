"""What a model returns, as one float32 tensor or as a detector's dict of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

type Outputs = Any  # Outputs are a tensor, or a dict of "boxes", "scores" and perhaps "classes".

_OTHER_NAMES = {"labels": "classes", "confidence": "scores"}
_PADDING = {"boxes": 0, "scores": 0, "classes": -1}


def read(outputs: Any, output: str | int | None, names: Sequence[str] = ()) -> Outputs:
    """Picks `output`. `names` are those of a list of outputs."""
    if output is None and isinstance(outputs, list | tuple) and outputs:
        if all(isinstance(one, Mapping) and "boxes" in one for one in outputs):
            return _padded([_detections(one) for one in outputs])
        if isinstance(outputs, list) and not any(tf.is_tensor(one) or np.ndim(_host(one)) > 1 for one in outputs):
            return _float(outputs)  # The list holds a row for each example.
    if output is None and isinstance(outputs, Mapping) and "boxes" in outputs:
        return {name: _float(value, _PADDING[name]) for name, value in _detections(outputs).items()}
    tensors = list(outputs.values()) if isinstance(outputs, Mapping) else tf.nest.flatten(outputs)
    names = list(outputs) if isinstance(outputs, Mapping) else names
    offered: dict[Any, Any] = {**dict(enumerate(tensors)), **dict(zip(names, tensors, strict=False))}
    chosen = 0 if output is None and len(tensors) == 1 else output
    if chosen not in offered:
        raise ValueError(f"Choose one of the model's outputs {list(offered)} with output=; got {output!r}.")
    return read(offered[chosen], None) if isinstance(offered[chosen], Mapping) else _float(offered[chosen])


def are_labels(answers: Any) -> bool:
    """Whether a model returned one class index for each example, and no scores."""
    if isinstance(answers, list) and answers and all(isinstance(one, int | np.integer) for one in answers):
        return True
    if tf.is_tensor(answers):
        is_whole, shape = answers.dtype.is_integer or answers.dtype.is_bool, tuple(answers.shape or ())
    elif hasattr(answers, "ndim"):
        is_whole, shape = np.asarray(_host(answers)).dtype.kind in "biu", tuple(answers.shape)
    else:
        return False
    return is_whole and len(shape) > 0 and shape[1:] in ((), (1,))


def scores_for_labels(answers: Any, width: int) -> tf.Tensor:
    """Logits that pick these classes. An answer beyond `width`, or one such as -1, becomes the last class."""
    labels = tf.cast(tf.reshape(_float(answers), [-1]), tf.int32)
    return tf.one_hot(tf.where((labels >= 0) & (labels < width), labels, width - 1), width, 1.0, -1.0)


def lasting_shapes(outputs: Outputs) -> Any:
    """What the shapes of one batch say about every batch: the rank, and the last axis unless it counts detections."""
    least = 3 if isinstance(outputs, dict) else 2

    def lasting(tensor: tf.Tensor) -> tf.TensorShape:
        rank = tensor.shape.rank
        return tf.TensorShape([None] * (rank - 1) + [tensor.shape[-1] if rank >= least else None])

    return tf.nest.map_structure(lasting, outputs)


def _detections(found: Mapping[str, Any]) -> dict[str, Any]:
    named = {**{_OTHER_NAMES[name]: found[name] for name in _OTHER_NAMES if name in found}, **found}
    if "scores" not in named:
        raise ValueError(f'A detector must return "scores" beside "boxes", but returns {list(found)}.')
    return {name: named[name] for name in _PADDING if name in named}


def _padded(images: list[dict[str, Any]]) -> dict[str, tf.Tensor]:
    if any("classes" not in image for image in images):
        raise ValueError('Each image\'s detections need "classes" or "labels" beside "boxes" and "scores".')
    rows = max(1, *(len(image["scores"]) for image in images))

    def pad(image: dict[str, Any], name: str) -> tf.Tensor:
        values = tf.reshape(_float(image[name]), [-1, 4] if name == "boxes" else [-1])
        return tf.concat([values, tf.fill([rows - len(values), *values.shape[1:]], float(_PADDING[name]))], 0)

    return {name: tf.stack([pad(image, name) for image in images]) for name in _PADDING}


def _host(value: Any) -> Any:
    return value.detach().cpu() if hasattr(value, "detach") else value  # PyTorch's tensors have this method.


def _float(value: Any, padding: int = 0) -> tf.Tensor:
    if value is None:
        raise ValueError("The model returns None.")
    if isinstance(value, tf.RaggedTensor):
        value = value.to_tensor(padding)
    return tf.cast(value if tf.is_tensor(value) else np.asarray(_host(value), np.float32), tf.float32)
