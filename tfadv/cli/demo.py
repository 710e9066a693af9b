"""Attack a few sample photos, and draw what a classifier makes of them."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tfadv.cli.startup import load_tensorflow
from tfadv.io.files import atomic_write
from tfadv.io.terminal import printable

_EPSILON = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", default=Path("demo"), type=Path, metavar="DIR", help="gets demo.png (default: demo)")


def run(args: argparse.Namespace) -> int:
    args.out.mkdir(parents=True, exist_ok=True)
    print("Attacking three photos with NRDM. The first run downloads 650 MB of weights.", flush=True)
    load_tensorflow()
    import scipy.special
    import skimage.data

    from tfadv import zoo
    from tfadv.attacks.nrdm import NRDM
    from tfadv.io import hub

    photos = skimage.data.chelsea(), skimage.data.coffee(), skimage.data.rocket()
    clean = np.array([ImageOps.fit(Image.fromarray(photo), (299, 299)) for photo in photos])
    adversarial = NRDM(epsilon=_EPSILON, value_range=(0, 255))(clean).numpy()

    victim, names = zoo.load("inception_v3"), hub.imagenet_classes()
    before, after = (
        [f"{names[row.argmax()]} ({row.max():.0%})" for row in scipy.special.softmax(victim.predict_on_batch(batch), 1)]
        for batch in (clean, adversarial)
    )
    for old, new in zip(before, after, strict=True):
        print(f"Inception-v3: {old} -> {new}")
    _draw(args.out / "demo.png", clean, adversarial, before, after)
    print(printable(f"Wrote {args.out / 'demo.png'}"))
    return 0


def _draw(path: Path, clean: np.ndarray, adversarial: np.ndarray, before: Sequence[str], after: Sequence[str]) -> None:
    from matplotlib.figure import Figure

    change = (adversarial.astype(float) - clean) / (2 * _EPSILON) + 0.5
    columns = (
        (clean, [f"clean: {label}" for label in before]),
        (change, [f"perturbation, magnified {255 / (2 * _EPSILON):.0f} times"] * len(clean)),
        (adversarial, [f"adversarial: {label}" for label in after]),
    )
    figure = Figure(figsize=(9.6, 3.4 * len(clean)), layout="constrained")
    figure.suptitle(f"NRDM at epsilon {_EPSILON}. The labels are from Inception-v3, which the attack has never seen.")
    for column, (pictures, titles) in zip(figure.subplots(len(clean), 3).T, columns, strict=True):
        for axes, picture, title in zip(column, pictures, titles, strict=True):
            axes.imshow(picture)
            axes.set_title(title, fontsize=11)
            axes.set_axis_off()
    with atomic_write(path) as file:
        figure.savefig(file, format="png")
