"""What every other package builds on: operations on batches, random numbers, and checks of users' arguments."""

from tfadv.keras_setup import require_tensorflow_backend

require_tensorflow_backend()  # Every module that uses Keras imports this package.
