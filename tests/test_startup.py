"""The package is whole however it is imported, and says which backend it needs."""

import os
import subprocess
import sys

import numpy as np
import pytest

MODEL = """
import keras, tfadv
assert all(getattr(tfadv, name) is not None for name in tfadv.__all__) and len(tfadv.__all__) > 30
member = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, kernel_initializer="identity")])
net = tfadv.Ensemble([member, member])
"""


def run(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


def test_a_users_file_can_use_tfadv_under_a_command(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    np.savez(tmp_path / "data.npz", x=np.eye(2), y=[0, 1])
    arguments = "evaluate model.py:net data.npz --trust --attack fgsm --epsilon 0.6 --value-range 0 1 --out report"
    done = run("-m", "tfadv", *arguments.split(), cwd=tmp_path)
    assert done.returncode == 0 and "falls from 100.0% to 0.0%" in done.stdout, done.stderr


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_another_backend_is_explained(backend):
    done = run("-c", "import tfadv; tfadv.PGD", env={**os.environ, "KERAS_BACKEND": backend})
    assert f"set to {backend}. Set the environment variable KERAS_BACKEND=tensorflow" in done.stderr
