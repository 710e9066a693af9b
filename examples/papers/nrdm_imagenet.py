"""Tables 3, 4 and 9 of the NRDM paper: transfer to ImageNet classifiers, and through defences, at epsilon 16.

python examples/papers/nrdm_imagenet.py DATA --size 20

Each part is a group of attacks. Cells are top-1 with its 95% interval, and then top-5. An attack "on" a
model is a white-box attack in that model's column. NRDM holds part of VGG16, and its
dense preset was fitted against ResNet-18.
"""

import csv
import functools
from pathlib import Path
from typing import Any

import black_boxes
import nrdm_experiment as shared
import numpy as np
from PIL import Image

import tfadv

BUDGET = {"epsilon": 16, "value_range": shared.PIXELS}
TUNING = 40  # The first images, which chose NRDM's presets.
FAMILY = tfadv.FGSM, tfadv.RFGSM, tfadv.IFGSM, tfadv.MIFGSM, tfadv.TAP, tfadv.DIM
PRESETS = {"nrdm": ("dense",), "nrdm-paper": ("paper", "paper-dim")}

model = functools.cache(tfadv.zoo.load)


def load(data: Path, size: int) -> tuple[np.ndarray, np.ndarray]:
    with (data / "imagenet/labels.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))[TUNING:][:size]
    images = [Image.open(data / "imagenet" / row["file"]).convert("RGB") for row in rows]
    return np.stack(images), np.array([int(row["label"]) for row in rows])


def attacks(part: str) -> dict[str, Any]:
    if part in PRESETS:
        return {f"NRDM {preset}": tfadv.NRDM(preset=preset, **BUDGET) for preset in PRESETS[part]}
    made = {f"{kind.__name__} on {part}": kind(model(part), **BUDGET) for kind in FAMILY}
    if part == "vgg16":
        made["FFF on vgg16"] = tfadv.FFF(model(part), **BUDGET)
    return made


def evaluate(part: str, data: tuple[np.ndarray, np.ndarray], **options: Any) -> tfadv.Report:
    victims = {name: model(name) for name in ("inception_resnet_v2", "resnet50", "resnet18", "vgg16")}
    return tfadv.evaluate(
        model("inception_v3"),
        data,
        attacks=attacks(part),
        victims={**victims, "ViT-B": black_boxes.vit()},
        defenses=[] if part == "resnet50" else shared.DEFENSES,
        metrics=["top5"],
        batch_size=4,
        **options,
    )


def show(metrics: dict[str, Any]) -> str:
    return f"{shared.cell(metrics['top1'])} / {100 * metrics['top5']['value']:.0f}"


def main() -> None:
    args = shared.parser(__doc__, 20, ["vgg16", "resnet50", *PRESETS]).parse_args()
    data = load(args.data, args.size)
    count = len(data[0])
    for part in args.parts:
        results = shared.kept(args.out / f"imagenet-{part}-{count}", functools.partial(evaluate, part, data))
        victims = shared.by_name(results["victims"])
        shared.matrix(f"tables 3 and 4, {count} images", {"inception_v3": shared.by_attack(results), **victims}, show)
        if results["defenses"]:
            shared.matrix(f"table 9, {count} images", shared.by_name(results["defenses"]), show)


if __name__ == "__main__":
    main()
