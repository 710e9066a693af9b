"""All code that reads or rewrites a TensorFlow graph, or needs a private name of TensorFlow or Keras.

`tests/victims/test_private_names.py` lists those names, and fails when a release drops one.
"""
