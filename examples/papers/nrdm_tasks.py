"""Tables 7 and 8 of the NRDM paper: segmentation and detection as black boxes, at epsilon 8 and 16.

python examples/papers/nrdm_tasks.py DATA --size 49

The segmentation model is OUT/camvid.keras, from camvid.py.
"""

import functools
from pathlib import Path
from typing import Any

import black_boxes
import camvid
import nrdm_experiment as shared
from experiment import row

import tfadv

TUNING = 16  # The COCO images with the lowest ids, which helped to choose NRDM's presets.
METRICS = {"segmentation": "pixel_accuracy", "detection": "ap50"}


def segmentation(data: Path, runs: Path, size: int) -> tuple[Any, ...]:
    images, masks = camvid.load(data / "camvid/test")
    task = tfadv.tasks.Segmentation(ignore_class=camvid.VOID)
    return tfadv.load_model(runs / "camvid.keras"), (images[:size], masks[:size]), task


def detection(data: Path, runs: Path, size: int) -> tuple[Any, ...]:
    coco = tfadv.data.read(data / "coco", classes="ids").for_model((None, None, 3), 91)
    held_out = sorted(name for name, _, _ in coco)[TUNING:]
    chosen = [(x, boxes) for name, x, boxes in coco if name in held_out][:size]
    return black_boxes.detr(), tuple(map(list, zip(*chosen, strict=True))), tfadv.tasks.Detection(metric="ap50")


def attack(preset: str, epsilon: int) -> Any:
    """NRDM with that preset, or the generator in that `.keras` file."""
    if not preset.endswith(".keras"):
        return tfadv.NRDM(preset=preset, epsilon=epsilon, value_range=shared.PIXELS)
    generator = tfadv.load_model(preset)
    generator.epsilon = epsilon
    return generator


def evaluate(part: str, args: Any, **options: Any) -> tfadv.Report:
    attacks = {
        f"NRDM {Path(preset).stem}, epsilon {epsilon}": attack(preset, epsilon)
        for preset in args.presets
        for epsilon in args.epsilons
    }
    subject = {"segmentation": segmentation, "detection": detection}[part](args.data, args.out, args.size)
    defenses = [] if args.no_defenses else shared.DEFENSES
    return tfadv.evaluate(*subject, attacks=attacks, defenses=defenses, **options)


def main() -> None:
    parser = shared.parser(__doc__, 49, list(METRICS))
    parser.add_argument("--presets", nargs="+", default=["dense"], help="NRDM's, or the files of generators")
    parser.add_argument("--epsilons", nargs="+", type=int, default=[8, 16])
    parser.add_argument("--no-defenses", action="store_true", help="scoring takes a seventh of the time")
    args = parser.parse_args()
    for part in args.parts:
        presets = [Path(preset).stem for preset in args.presets]
        name = "-".join(map(str, [part, args.size, *presets, *args.epsilons, *["bare"] * args.no_defenses]))
        results = shared.kept(args.out / name, functools.partial(evaluate, part, args))
        bare, metric = shared.by_attack(results), METRICS[part]
        columns = {"no defence": bare, **shared.by_name(results["defenses"])}
        title = f"{metric}, {results['examples']} images"
        shared.matrix(title, columns, lambda metrics, metric=metric: shared.cell(metrics[metric]))
        shared.header("attack", "share of the clean figure that is left, %")
        for title, metrics in bare["attacks"].items():
            row(title, f"{100 * metrics[metric]['value'] / bare['clean'][metric]['value']:.0f}")


if __name__ == "__main__":
    main()
