"""Loading TensorFlow for a command: quietly, and set up for speed."""

import os
import sys


def load_tensorflow() -> None:
    """Sets this process's environment, where the user has not, and imports TensorFlow and Keras."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    for name, value in (("TF_ENABLE_ONEDNN_OPTS", "1"), ("TF_CPP_MIN_LOG_LEVEL", "3"), ("HF_HUB_VERBOSITY", "error")):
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
