"""Figures 2 and 4 of the NRDM paper: feature distortion and transfer against the number of steps, at epsilon 16.

python examples/papers/nrdm_steps.py DATA --size 8
"""

import functools
import sys
from pathlib import Path
from typing import Any

import keras
import nrdm_experiment as shared
import numpy as np
import scipy.stats
from experiment import row
from matplotlib.figure import Figure
from nrdm_imagenet import BUDGET, load, model

import tfadv

# The source, the victim, and the attacks.
FIGURES = {
    "figure2": ("inception_v3", "inception_resnet_v2", ("IFGSM", "MIFGSM")),
    "figure4": ("vgg16", "inception_v3", ("IFGSM", "MIFGSM", "DIM", "NRDM paper", "NRDM dense")),
}


def attacked(name: str, source: str, steps: int, images: np.ndarray, labels: np.ndarray, path: Path) -> np.ndarray:
    if not path.exists():
        kind, _, preset = name.partition(" ")
        make: Any = getattr(tfadv, kind)
        attack = make(preset=preset, steps=steps, **BUDGET) if preset else make(model(source), steps=steps, **BUDGET)
        parts = [attack(images[start : start + 4], labels[start : start + 4]) for start in range(0, len(images), 4)]
        np.save(partial := path.with_name("partial.npy"), np.concatenate(parts))
        partial.replace(path)
    else:
        print(f"Using {path}. Delete it to attack again.", file=sys.stderr)
    return np.load(path)


def main() -> None:
    parser = shared.parser(__doc__, 8, list(FIGURES))
    parser.add_argument("--steps", type=int, nargs="+", default=[1, 4, 16])
    args = parser.parse_args()
    images, labels = load(args.data, args.size)
    count = len(images)
    (folder := args.out / f"steps-{count}").mkdir(parents=True, exist_ok=True)
    conv3_3 = keras.Model(model("vgg16").input, model("vgg16").get_layer("block3_conv3").output)
    features = functools.partial(conv3_3.predict, batch_size=4, verbose=0)
    clean = features(images).reshape(count, -1)

    figure = Figure(figsize=(8, 3.1 * len(args.parts)), layout="constrained")
    for part, (left, right) in zip(args.parts, figure.subplots(len(args.parts), 2, squeeze=False), strict=True):
        source, victim, names = FIGURES[part]
        scorer = tfadv.Scorer(model(victim), batch_size=4)
        shared.header(f"{part}, {count} images: top-1; distortion", *(f"{steps} steps" for steps in args.steps))
        for name in names:
            top1, distortion = [], []
            for steps in args.steps:
                x = attacked(name, source, steps, images, labels, folder / f"{part}-{name}-{steps}.npy")
                share = scorer(x, labels)["top1"]
                low, high = scipy.stats.binomtest(round(share * count), count).proportion_ci(method="wilson")
                top1.append({"value": share, "low": low, "high": high})
                change = features(x).reshape(count, -1) - clean
                distortion.append(np.mean(np.linalg.norm(change, axis=1) / np.linalg.norm(clean, axis=1)))
            row(name, *(f"{shared.cell(one)}; {size:.2f}" for one, size in zip(top1, distortion, strict=True)))
            left.plot(args.steps, [100 * one["value"] for one in top1], "o-", label=name)
            right.plot(args.steps, distortion, "o-", label=name)
        left.set(title=f"from {source} to {victim}", ylabel=f"top-1 of {count} images, %", ylim=(-3, 103))
        right.set(
            title="distortion of conv3_3, at 224 px", ylabel="share of the clean features' length", ylim=(0, None)
        )
        for axes in (left, right):
            axes.set(xscale="log", xlabel="steps", xticks=args.steps, xticklabels=args.steps)
            axes.minorticks_off()
        right.legend(frameon=False, fontsize="small")
    figure.savefig(args.out / "nrdm-steps.png", dpi=100)


if __name__ == "__main__":
    main()
