"""Converts models to `.tflite` files, as their owners would."""

import contextlib
import io
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf


def export(function, specs, folder):
    """Writes a SavedModel whose `serving_default` calls a Keras model or a function on inputs with these specs."""
    archive = keras.export.ExportArchive()
    if isinstance(function, keras.Layer):
        archive.track(function)
    archive.add_endpoint("serving_default", lambda *inputs: function(*inputs), specs)
    archive.write_out(str(folder), verbose=False)
    return folder


def to_tflite(model, path, *, batch=None, specs=None, **settings):
    """Converts a Keras model, or a function with `specs`. The `settings` are attributes of the converter."""
    specs = specs or [tf.TensorSpec([batch, *model.inputs[0].shape[1:]], model.inputs[0].dtype, "x")]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        converter = tf.lite.TFLiteConverter.from_saved_model(str(export(model, specs, folder)))
        for name, value in settings.items():
            setattr(converter.target_spec if name.startswith("supported_") else converter, name, value)
        Path(path).write_bytes(converter.convert())
    return Path(path)


def to_int8(model, examples, path, *, dtype=tf.int8, batch=None):
    """Quantises weights and activations to the ranges that `examples` reach. The input and output have `dtype`."""
    examples, size = np.asarray(examples, np.float32), batch or 1
    return to_tflite(
        model,
        path,
        batch=batch,
        optimizations=[tf.lite.Optimize.DEFAULT],
        representative_dataset=lambda: ([examples[at : at + size]] for at in range(0, len(examples) - size + 1, size)),
        supported_ops=[tf.lite.OpsSet.TFLITE_BUILTINS_INT8],
        inference_input_type=dtype,
        inference_output_type=dtype,
    )
