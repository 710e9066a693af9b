"""What an evaluation's result is, and how it is shown. Reading and printing a result needs no TensorFlow."""

import lazy_loader

# `tfadv.perceptibility` finds its module here.
__getattr__ = lazy_loader.attach(__name__, ["perceptibility"])[0]
