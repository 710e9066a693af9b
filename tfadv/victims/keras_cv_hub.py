"""What `predict` adds to a call in KerasCV and KerasHub: the preprocessor, and the decoding of boxes.

Neither package is imported. Their models are known by their attributes.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfadv.core.tensors import require


def needs_more_than_a_call(model: Any) -> bool:
    """Whether `predict` here must stand in for a plain call."""
    return _is_detector(model) or _has_preprocessor(model)


def input_spec(model: Any, spec: tf.TensorSpec) -> tf.TensorSpec:
    """A preprocessor that resizes takes any size."""
    return spec if _resizing(model) is None else tf.TensorSpec([None, None, None, spec.shape[-1]], spec.dtype)


def predict(model: Any, call: Callable[[tf.Tensor], Any], x: tf.Tensor) -> Any:
    """As `model.predict`, but differentiable. A detector gives its candidates before non-maximum suppression."""
    images = model.preprocess_samples(x) if _has_preprocessor(model) else x
    outputs = call(images)
    if _is_detector(model):
        boxes, scores = _candidates(model, outputs, images)
        start, size = (tf.tile(pair[::-1], [2]) for pair in _window(model, x))
        seen = tf.tile(tf.cast(tf.shape(images)[2:0:-1], tf.float32), [2])
        return {"boxes": boxes * size / seen + start, "scores": scores}
    if tf.is_tensor(outputs) and outputs.shape.rank == 4:
        require(
            tf.abs(_window(model, x)[0]) < 1,
            "The model's preprocessor crops or pads these images, so its masks would not line up with the labels. "
            "Give images with the aspect ratio of its image_size.",
        )
    return outputs


def _candidates(model: Any, outputs: dict[str, tf.Tensor], images: tf.Tensor) -> list[tf.Tensor]:
    def decode(images: tf.Tensor, *parts: tf.Tensor) -> list[tf.Tensor]:
        found = type(model).decode_predictions(
            _WithoutSuppression(model), dict(zip(outputs, parts, strict=True)), images
        )
        # D-FINE, the detector with "pred_boxes", decodes to yxyx whatever format it declares.
        source = "yxyx" if "pred_boxes" in outputs else model.bounding_box_format
        boxes = keras.utils.bounding_boxes.convert_format(found["boxes"], source, "xyxy", *images.shape[1:3])
        return [tf.cast(boxes, tf.float32), found["scores"]]

    arguments = [tf.stop_gradient(images), *outputs.values()]
    if images.shape[1:].is_fully_defined():
        return decode(*arguments)
    # A detector needs the image's size as Python numbers to make its anchors, so here it must run eagerly.
    boxes, scores = tf.py_function(decode, arguments, [tf.float32] * 2)
    return [tf.ensure_shape(boxes, [None, None, 4]), tf.ensure_shape(scores, [None, None, model.num_classes])]


class _WithoutSuppression:
    """Acts as the detector in its own `decode_predictions`, and as a `prediction_decoder` that keeps every box."""

    def __init__(self, model: Any) -> None:
        self._model, self.prediction_decoder = model, self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, boxes: tf.Tensor, scores: tf.Tensor, **_: Any) -> dict[str, tf.Tensor]:
        scores = tf.cast(scores, tf.float32)
        return {"boxes": boxes, "scores": tf.sigmoid(scores) if self._model.prediction_decoder.from_logits else scores}


def _is_detector(model: Any) -> bool:
    return hasattr(model, "decode_predictions") and hasattr(model, "prediction_decoder")


def _has_preprocessor(model: Any) -> bool:
    return hasattr(model, "preprocess_samples") and getattr(model, "preprocessor", None) is not None


def _resizing(model: Any) -> Any:
    preprocessor = getattr(model, "preprocessor", None)
    converter: Any = getattr(preprocessor, "image_converter", preprocessor)
    return converter.resizing if getattr(converter, "image_size", None) else None


def _window(model: Any, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The top left corner and the size of the part of `x` that the network sees, padding included."""
    size, resizing = tf.cast(tf.shape(x)[1:3], tf.float32), _resizing(model)
    if resizing is None or not (resizing.crop_to_aspect_ratio or resizing.pad_to_aspect_ratio):
        return tf.zeros(2), size
    target = tf.constant([resizing.height, resizing.width], tf.float32)
    fitting = tf.floor(size[::-1] * target / target[::-1])
    if resizing.crop_to_aspect_ratio:
        return (size - tf.minimum(size, fitting)) // 2, tf.minimum(size, fitting)
    margin = (tf.maximum(size, fitting) - size) // 2
    return -margin, size + 2 * margin
