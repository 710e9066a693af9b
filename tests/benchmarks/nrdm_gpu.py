"""Runs the XLA programs that TensorFlow would compile for a GPU, on a GPU machine that has JAX and PyTorch only.

`export DIR` needs TensorFlow and no GPU. `run DIR OUT` times the gradient beside PyTorch's, in float32 and in
bfloat16, and runs whole attacks on the test images, for `nrdm_transfer --saved OUT`.
"""

import argparse
import functools
import itertools
from pathlib import Path
from unittest import mock

import numpy as np

from tests.benchmarks import common

SHAPES = [(batch, 224, 224, 3) for batch in (1, 8, 64)]
# XLA cannot compile the whole loop of a preset whose views change in size.
ATTACKS = {preset: {"preset": preset} for preset in ("paper", "paper-dim", "ssp")}
ATTACKS["paper-dim-bfloat16"] = {"preset": "paper-dim", "mixed_precision": True}
PRECISIONS = ("float32", "bfloat16")
BATCH = 16


def export(folder):
    import safetensors.numpy
    import tensorflow as tf

    import tfadv
    from tfadv.attacks.batch import Batch
    from tfadv.core import randomness
    from tfadv.engine import hardware
    from tfadv.io import hub
    from tfadv.objectives.distortion import Distortion

    def save(name, function, *args):
        compiled = tf.function(function, jit_compile=True, autograph=False)
        (folder / f"{name}.mlir").write_text(compiled.experimental_get_compiler_ir(*args)(stage="stablehlo"))
        np.savez(folder / f"{name.split('_')[0]}.npz", *compiled.get_concrete_function(*args).captured_inputs)

    def gradient(layer, x, clean):
        return Distortion(layer._features, tf.constant(0.0), tf.constant(255.0), None).read(x, (clean,), None).gradient

    def whole_attack(layer, x, keys):
        # XLA needs sizes that are constants, so the search runs on the whole batch and not in chunks.
        allowed = layer.allowed(Batch(x, tf.uint8, tf.fill([BATCH], 16.0), keys, {}))
        return layer._search().run(allowed, keys, tf.constant(layer.steps)).x

    folder.mkdir(parents=True, exist_ok=True)
    images = tf.cast(common.imagenet(common.TEST)[0], tf.float32)
    keys = randomness.example_keys(images, tf.zeros(len(images), tf.int64))
    np.save(folder / "keys.npy", keys)
    head = {name: array for name, array in hub.VGG16.load().items() if name.startswith("features") and array.size < 6e5}
    safetensors.numpy.save_file(head, folder / "vgg16.safetensors")
    with mock.patch.object(hardware, "current", return_value=hardware.Device.GPU):
        for name, settings in ATTACKS.items():
            layer = tfadv.NRDM(epsilon=16, value_range=(0, 255), **settings)
            save(name, functools.partial(whole_attack, layer), images[:BATCH], keys[:BATCH])
        for precision, (batch, size, *_) in itertools.product(PRECISIONS, SHAPES):
            layer = tfadv.NRDM(epsilon=16, value_range=(0, 255), preset="ssp", mixed_precision=precision == "bfloat16")
            zeros = tf.zeros((batch, size, size, 3)), tf.zeros((batch, size // 4, size // 4, 256))
            save(f"{precision}_{batch}_{size}", functools.partial(gradient, layer), *zeros)


def run(folder, out):
    import jax
    import jax.extend
    import safetensors.numpy
    import torch

    from tests.benchmarks.torch_nrdm import TorchNRDM, to_torch

    def load(name):
        program = jax.extend.backend.get_backend().compile_and_load(
            (folder / f"{name}.mlir").read_text(), jax.devices()[:1]
        )
        captured = [jax.device_put(array) for array in np.load(folder / f"{name.split('_')[0]}.npz").values()]
        return lambda *args: program.execute([*args, *captured])[0]

    def repeat(function, wait):
        for _ in range(20):
            result = function()
        wait(result)

    jax.config.update("jax_enable_x64", True)
    torch.backends.cudnn.benchmark = True
    print(torch.cuda.get_device_name(), "JAX", jax.__version__, "PyTorch", torch.__version__)
    images = common.imagenet(common.TEST)[0].astype(np.float32)
    peer = TorchNRDM(safetensors.numpy.load_file(folder / "vgg16.safetensors"), "cuda")
    compiled = torch.compile(peer.features, dynamic=False)
    common.row(
        "precision", "batch", "XLA, ms", "PyTorch eager, ms", "torch.compile, ms", "signs as PyTorch's in float32"
    )
    for precision, (batch, size, *_) in itertools.product(PRECISIONS, SHAPES):
        x = np.ascontiguousarray(images[:batch, :size, :size])
        clean = peer.features(to_torch(np.clip(x + np.random.default_rng(0).uniform(-16, 16, x.shape), 0, 255), "cuda"))
        arrays = map(jax.device_put, (x, clean.permute(0, 2, 3, 1).cpu().numpy()))
        ours = functools.partial(load(f"{precision}_{batch}_{size}"), *arrays)
        theirs = [functools.partial(peer.gradient, to_torch(x, "cuda"), clean, features=f) for f in (None, compiled)]
        runs = [functools.partial(repeat, ours, jax.block_until_ready)]
        runs += [functools.partial(repeat, one, lambda _: torch.cuda.synchronize()) for one in theirs]
        signs = np.mean(np.sign(ours()) == theirs[0]().sign().permute(0, 2, 3, 1).cpu().numpy())
        with torch.autocast("cuda", torch.bfloat16, precision == "bfloat16"):
            common.race(runs, 1)
            times = common.race(runs, 5)
        common.row(precision, batch, *(f"{1e3 * time / 20:.2f}" for time in times), f"{signs:.1%}")

    keys = np.load(folder / "keys.npy")
    for name in ATTACKS:
        attack, starts = load(name), range(0, len(images), BATCH)
        parts = [attack(*(jax.device_put(array[at : at + BATCH]) for array in (images, keys))) for at in starts]
        np.savez_compressed(out / f"{name}.npz", change=(np.concatenate(parts) - images).astype(np.int8))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["export", "run"])
    parser.add_argument("folders", type=Path, nargs="+")
    args = parser.parse_args()
    {"export": export, "run": run}[args.action](*args.folders)
