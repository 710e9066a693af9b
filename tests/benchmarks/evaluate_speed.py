"""`evaluate` beside Foolbox, ART and CleverHans: PGD where it succeeds and where it fails, and the default set."""

import argparse
import functools
import os

import numpy as np

import tfadv
from tests.benchmarks import common, mnist, peers


def cases(name, size):
    """The model, the data, the range's top, epsilon, the steps, and the peers' batch size."""
    if name != "resnet50":
        data = tuple(part[-(size or 1000) :] for part in mnist.digits("test"))
        if name == "hardened":
            yield "model-m, hardened", mnist.hardened(), data, 1.0, 0.3, 40, 128
        else:
            yield "model-m", mnist.natural(), data, 1.0, 0.3, 40, 128
            yield "model-m", mnist.natural(), data, 1.0, 0.02, 40, 128
    else:
        images, labels = common.imagenet(slice(40, 40 + (size or 8)))
        data, model = (np.ascontiguousarray(images[:, 37:261, 37:261], "f"), labels), tfadv.zoo.load("resnet50")
        yield "ResNet-50", model, data, 255.0, 4.0, 20, 4
        yield "ResNet-50", model, data, 255.0, 0.02, 20, 4


def compare(title, data, runs, rounds, warm):
    """Each run returns an accuracy. Ours comes first, and its time includes tracing, its checks and its report."""
    for run in list(runs.values())[1:] if warm else ():
        run(*(part[:warm] for part in data))
    left = {}
    calls = [lambda name=name: left.update({name: runs[name](*data)}) for name in runs]
    ours, *_ = times = common.race(calls, rounds)
    for name, time in zip(runs, times, strict=True):
        common.row(title, name, f"{100 * left[name]:.1f}", f"{time:.1f}", f"{time / ours:.2f}")


def ours(model, x, y, **options):
    return tfadv.evaluate(model, (x, y), **options).worst_case


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["mnist", "hardened", "resnet50"])
    parser.add_argument("--parts", nargs="+", default=["pgd", "default"], choices=["pgd", "default"])
    parser.add_argument("--size", type=int)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--peers", nargs="+", help="only these peers")
    args = parser.parse_args()
    print(f"oneDNN {os.environ.get('TF_ENABLE_ONEDNN_OPTS')}")
    common.row("case", "library", "top-1 left, %", "seconds", "time over ours")
    for name, model, data, high, epsilon, steps, batch in cases(args.model, args.size):
        shape, budget, step = data[0].shape[1:], {"epsilon": epsilon, "value_range": (0, high)}, 2.5 * epsilon / steps
        if "pgd" in args.parts:
            attack = tfadv.PGD(model, steps=steps, step_size=step, random_start=False, **budget)
            others = peers.pgd(model, shape, high, epsilon, step, steps, batch)
            runs = {"tfadv": functools.partial(ours, model, attacks=[attack])}
            runs |= {peer: others[peer] for peer in args.peers or others}
            compare(f"PGD-{steps}, {name}, epsilon {epsilon:g}", data, runs, args.rounds, batch + len(data[0]) % batch)
        if "default" in args.parts and epsilon >= 0.3:
            runs = {"tfadv": functools.partial(ours, model, **budget)}
            runs["ART's APGD pair"] = peers.apgd_pair(model, shape, high, epsilon, batch)
            compare(f"default set, {name}, epsilon {epsilon:g}", data, runs, 1, 0)


if __name__ == "__main__":
    main()
