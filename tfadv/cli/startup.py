"""Loading TensorFlow for a command: quietly, and set up for speed."""

import os
import sys
from typing import Any


def load_tensorflow(*, onednn: bool = True) -> None:
    """Sets this process's environment, where the user has not, and imports TensorFlow and Keras.

    oneDNN speeds up convolutions over images. Over a single clip or series it can be far slower.
    """
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if onednn:
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    for name, value in (("TF_CPP_MIN_LOG_LEVEL", "3"), ("HF_HUB_VERBOSITY", "error")):
        os.environ.setdefault(name, value)
    # The first messages come from C++ before it reads the log level, so only the file descriptor can hide them.
    sys.stderr.flush()
    stderr = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        import keras
        import tensorflow as tf

        # Devices and XLA announce themselves on first use.
        tf.function(lambda x: x + x, jit_compile=True, autograph=False)(tf.zeros(1))
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
    keras.config.disable_traceback_filtering()  # It would wrap our messages in a listing of the call's arguments.


def all_devices() -> Any:
    """A strategy over all GPUs, if there are several."""
    import tensorflow as tf

    several = len(tf.config.list_logical_devices("GPU")) > 1
    return tf.distribute.MirroredStrategy() if several else tf.distribute.get_strategy()
