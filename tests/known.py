"""Published robust models, from the folder `known` of the real data."""

import runpy

import numpy as np

EPSILONS = {"trades": 0.3, "wong_kolter": 0.1, "madry_tiny": 0.3, "cifar_cnn_a_adv": 2 / 255}


def load(data, name):
    """Returns the model, its test inputs in 0..1, and their labels."""
    folder = data / "known"
    model = runpy.run_path(str(folder / "models.py"))["load"](folder / f"{name}.npz")
    with np.load(folder / ("cifar_200.npz" if "cifar" in name else "mnist_test.npz")) as arrays:
        x, y = arrays["x"], arrays["y"]
    return model, (x / 255 if x.dtype == np.uint8 else x).astype("f"), y
