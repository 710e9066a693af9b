"""NRDM's speed on the CPU beside PyTorch's. Run it with TF_ENABLE_ONEDNN_OPTS=1, and again with 0."""

import argparse
import functools
import os

import numpy as np
import tensorflow as tf
import torch

import tfadv
from tests.benchmarks import common
from tests.benchmarks.torch_nrdm import TorchNRDM, to_torch
from tfadv.io import hub

EXTRA_STEPS = 3


def step_times(peer, images, rounds):
    """Seconds for one step of the whole loop: a run of four steps less a run of one."""
    runs = []
    for steps in (1, 1 + EXTRA_STEPS):
        layer = tfadv.NRDM(epsilon=16, value_range=(0, 255), preset="ssp", steps=steps)
        layer(images[:1])
        runs += [functools.partial(layer, images), functools.partial(peer.attack, to_torch(images), [2.55] * steps)]
    ours_short, theirs_short, ours_long, theirs_long = common.race(runs, rounds)
    return (ours_long - ours_short) / EXTRA_STEPS, (theirs_long - theirs_short) / EXTRA_STEPS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 8])
    batches = parser.parse_args().batches
    print(f"TensorFlow {tf.__version__}, PyTorch {torch.__version__}, oneDNN {os.environ.get('TF_ENABLE_ONEDNN_OPTS')}")
    peer = TorchNRDM(hub.VGG16.load())
    photos, _ = common.imagenet(slice(40, 48))

    default = tfadv.NRDM(epsilon=16, value_range=(0, 255))
    print(f"default preset, first call: {common.seconds(lambda: default(photos[:1])):.1f} s")
    peer.attack(to_torch(photos[:1]), [2.55] * 2)
    ours, theirs = common.race([lambda: default(photos), lambda: peer.attack(to_torch(photos[:1]), [2.55] * 100)], 1)
    ours /= len(photos)
    print(f"default preset {ours:.2f} s per image, ssp in PyTorch {theirs:.1f} s: 1/{theirs / ours:.0f}")

    common.row("pixels", "batch", "tfadv, ms per image", "PyTorch, ms per image", "ratio")
    for size in (224, 299):
        for batch in batches:
            images = np.ascontiguousarray(photos[:batch, :size, :size])
            ours, theirs = step_times(peer, images, rounds=9 if batch == 1 else 3)
            common.row(size, batch, f"{1e3 * ours / batch:.0f}", f"{1e3 * theirs / batch:.0f}", f"{theirs / ours:.2f}")


if __name__ == "__main__":
    main()
