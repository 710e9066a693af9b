"""Tables 5 and 6 of the NRDM paper: MNIST at epsilon 0.3 and CIFAR-10 at 8/255, on the nets of its tables 1 and 2.

python examples/papers/nrdm_small.py DATA --size 200

Models that are not in OUT are trained first.
"""

import argparse
import functools
from typing import Any

import keras
import nrdm_experiment as shared
import small_nets

import tfadv

# The source, and the other victims.
NAMES = {"mnist": ("model_m", "res_m", "model_m_hardened"), "cifar10": ("model_c", "res_c", "small_c_hardened")}
# Which of the source's rectified convolutions NRDM distorts.
FEATURES = {"mnist": 2, "cifar10": 6}


def rectified(model: keras.Model) -> list[str]:
    rectifiers = [layer for layer in model.layers if isinstance(layer, keras.layers.ReLU)]
    return [
        layer.name for layer in rectifiers or model.layers if isinstance(layer, keras.layers.ReLU | keras.layers.Conv2D)
    ]


def evaluate(part: str, args: argparse.Namespace, **options: Any) -> tfadv.Report:
    models = {name: small_nets.trained(name, args.data, args.out) for name in NAMES[part]}
    source = models.pop(NAMES[part][0])
    budget = {"epsilon": small_nets.EPSILON[part], "value_range": (0, 1)}
    attacks = {kind.__name__: kind(source, **budget) for kind in (tfadv.FGSM, tfadv.IFGSM, tfadv.MIFGSM)}
    attacks["NRDM on the source"] = tfadv.NRDM(features=(source, rectified(source)[FEATURES[part]]), **budget)
    attacks["NRDM on VGG16"] = tfadv.NRDM(preset="dense", **budget)
    x, y = small_nets.load(args.data, part, "test")
    return tfadv.evaluate(source, (x[-args.size :], y[-args.size :]), attacks=attacks, victims=models, **options)


def main() -> None:
    parser = shared.parser(__doc__, 200, list(NAMES))
    args = parser.parse_args()
    for part in args.parts:
        results = shared.kept(args.out / f"{part}-{args.size}", functools.partial(evaluate, part, args))
        columns = {NAMES[part][0]: shared.by_attack(results), **shared.by_name(results["victims"])}
        shared.matrix(f"{part}, {results['examples']} images", columns, lambda metrics: shared.cell(metrics["top1"]))


if __name__ == "__main__":
    main()
