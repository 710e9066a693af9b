import os
import shutil
import subprocess
import types
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import safetensors.numpy

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that CI has no time for")


def pytest_collection_modifyitems(config, items):
    listed = [line for line in Path(__file__).with_name("slow.txt").read_text().splitlines() if line[0] != "#"]
    slow = [item for item in items if item.get_closest_marker("slow") or any(part in item.nodeid for part in listed)]
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(scope="session")
def data():
    """The folder of real data. Tests that use it may also download public weights."""
    if "TFADV_DATA" not in os.environ:
        pytest.skip("TFADV_DATA is not set")
    return Path(os.environ["TFADV_DATA"])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def vgg_tensors():
    """Random weights in the layout of timm's VGG16, up to conv3_3."""
    rng, tensors = np.random.default_rng(0), {}
    widths = (3, 64, 64, 128, 128, 256, 256, 256)
    for module, before, after in zip((0, 2, 5, 7, 10, 12, 14), widths, widths[1:], strict=False):
        tensors[f"features.{module}.weight"] = rng.normal(0, (2 / 9 / before) ** 0.5, (after, before, 3, 3)).astype("f")
        tensors[f"features.{module}.bias"] = rng.normal(0, 0.1, after).astype("f")
    return tensors


@pytest.fixture(scope="session")
def vgg_file(vgg_tensors, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "vgg16.safetensors"
    safetensors.numpy.save_file(vgg_tensors, path)
    return path


@pytest.fixture
def browser(tmp_path):
    """Maps a page to its DOM after headless Chromium has run it."""
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    flags += ["--disable-sync", "--disable-quic", "--no-first-run", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    options = {"capture_output": True, "text": True, "timeout": 120}
    return lambda page: subprocess.run(["chromium", *flags, "--dump-dom", page.as_uri()], **options).stdout


@pytest.fixture(scope="session")
def linear():
    """A linear classifier on 6x6 images, with its exact robust accuracy."""
    import keras  # Tests of the data readers run without it.

    rng = np.random.default_rng(3)
    weights = rng.normal(size=(36, 5)).astype("f")
    model = keras.Sequential([keras.Input((6, 6, 1)), keras.layers.Flatten(), keras.layers.Dense(5)], name="linear")
    model.set_weights([weights, -weights.sum(0) / 2])
    x = (rng.integers(60, 196, (96, 6, 6, 1)) / 255).astype("f")
    logits = (x.reshape(96, -1) - 0.5) @ weights
    y = logits.argmax(1)
    y[:6] = (y[:6] + 1) % 5

    def survivors(epsilon, dual=1):
        reach = np.linalg.norm(weights[:, None, :] - weights[:, y, None], dual, axis=0)
        return (logits - logits[np.arange(96), y, None] + epsilon * reach).max(1) <= 0

    return types.SimpleNamespace(model=model, x=x, y=y, data=(x, y), survivors=survivors, weights=weights)


@pytest.fixture
def unoptimised():
    """Turns TensorFlow's graph optimiser off. It takes a quarter of a test's time if each graph runs only briefly."""
    import tensorflow as tf

    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    yield
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


@pytest.fixture(scope="session")
def dinov2_file(tmp_path_factory):
    """Random weights in the layout of the hub's DINOv2, for one block with one head."""
    shapes = {"embeddings.cls_token": (1, 1, 64), "embeddings.position_embeddings": (1, 26, 64)}
    block = "encoder.layer.0"
    shapes |= {f"{block}.layer_scale{number}.lambda1": (64,) for number in (1, 2)}
    modules = {"embeddings.patch_embeddings.projection": (64, 3, 14, 14), f"{block}.attention.output.dense": (64, 64)}
    modules |= {f"{block}.attention.attention.{name}": (64, 64) for name in ("query", "key", "value")}
    modules |= {f"{block}.mlp.fc1": (256, 64), f"{block}.mlp.fc2": (64, 256)}
    modules |= dict.fromkeys((f"{block}.norm1", f"{block}.norm2", "layernorm"), (64,))
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("weights") / "dinov2.safetensors"
    safetensors.numpy.save_file({name: rng.normal(0, 0.2, shape).astype("f") for name, shape in shapes.items()}, path)
    return path
