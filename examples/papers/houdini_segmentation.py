"""Houdini against NLL, SegPGD and CosPGD on CamVid: table 1 and figure 4 of the paper."""

import functools
from typing import Any

import camvid
import experiment
import keras
import numpy as np
from baselines import CosPGD, SegPGD

import tfadv
from tfadv import perceptibility

RANGE = (0, 255)
BUDGETS = (0.5, 1, 2)
STEPS = 20
METHODS = {"NLL": tfadv.PGD, "SegPGD": SegPGD, "CosPGD": CosPGD, "Houdini": tfadv.Houdini}
METHODS["Houdini, defaults"] = tfadv.Houdini


def main() -> None:
    args = experiment.parse(__doc__, ("speed", "budgets", "halving", "targeted"), "model", "data")
    model, task = keras.saving.load_model(args.model), tfadv.tasks.Segmentation(ignore_class=camvid.VOID)
    scorer = tfadv.Scorer(model, task)
    tuning_images, tuning_masks = (part[::92].astype(np.float32) for part in camvid.load(args.data / "train"))
    images, masks = (part.astype(np.float32) for part in camvid.load(args.data / "test"))
    print(f"clean, all {len(images)} test images: {scorer(images, masks)}")
    images, masks = images[::2], masks[::2]
    print(f"clean, the {len(images)} attacked ones: {scorer(images, masks)}")

    def run(attack: Any, images: np.ndarray, **keywords: Any) -> np.ndarray:
        parts = [slice(start, start + 4) for start in range(0, len(images), 4)]
        return np.concatenate([attack(images[part], **{k: v[part] for k, v in keywords.items()}) for part in parts])

    def sizes(attacked: np.ndarray) -> list[str]:
        rms, ssim = (f(images, attacked, value_range=RANGE).mean() for f in (perceptibility.rms, perceptibility.ssim))
        return [f"{rms:.5f}", f"{ssim:.4f}"]

    if "speed" in args.parts:
        experiment.compare_step_times(model, task, images[:2], masks[:2], epsilon=1, value_range=RANGE, steps=STEPS)

    if "budgets" in args.parts:

        def tuning_miou(kind: type, settings: dict[str, Any]) -> float:
            attack = kind(model, task, epsilon=1, value_range=RANGE, steps=STEPS, **settings)
            return scorer(attack(tuning_images, tuning_masks), tuning_masks)["miou"]

        curves = {}
        for name, kind in METHODS.items():
            settings = {} if "default" in name else experiment.tune(name, functools.partial(tuning_miou, kind))
            log: list[np.ndarray] = []
            attack = experiment.recording(kind, log)(model, task, epsilon=1, value_range=RANGE, steps=STEPS, **settings)
            cells = []
            for attack.epsilon in BUDGETS:
                log.clear()
                cells.append(f"{100 * scorer(run(attack, images, labels=masks), masks)['miou']:.1f}")
                if attack.epsilon == 1:  # Houdini's defaults come last, and are what is drawn.
                    curves[name.split(",")[0]] = experiment.curve(task, log, STEPS)
            experiment.row(name, *cells)
        experiment.plot(args.out / "segmentation.png", curves, "mIoU", "CamVid, epsilon 1")

    if "halving" in args.parts:

        def halve(kind: type, images: np.ndarray, masks: np.ndarray, settings: dict[str, Any]) -> np.ndarray:
            limit = 4 * np.sqrt(images[0].size)
            attack = kind(model, task, epsilon=limit, value_range=RANGE, norm=2, steps=40, **settings)
            return run(attack, images, labels=masks, level=scorer.each(images, masks)["miou"] / 2)

        def tuning_size(settings: dict[str, Any]) -> float:
            attacked = halve(tfadv.PGD, tuning_images, tuning_masks, settings)
            return perceptibility.rms(tuning_images, attacked, value_range=RANGE).mean()

        for name, settings in (("NLL", experiment.tune("NLL", tuning_size, experiment.FINE_GRID)), ("Houdini", {})):
            attacked = halve(METHODS[name], images, masks, settings)
            halved = scorer.each(attacked, masks)["miou"] <= scorer.each(images, masks)["miou"] / 2
            experiment.row(name, f"{halved.sum()} halved", *sizes(attacked))

    if "targeted" in args.parts:
        targets = np.roll(masks, len(masks) // 2, 0)
        print(f"pixels that match before the attack: {scorer(images, targets)['pixel_accuracy']:.1%}")
        pixels = tfadv.tasks.Segmentation(ignore_class=camvid.VOID, metric="pixel_accuracy")
        attack = tfadv.Houdini(model, pixels, epsilon=16, value_range=RANGE, steps=100)
        attacked = run(attack, images.astype(np.uint8), target=targets)
        experiment.row("Houdini, targeted", scorer(attacked, targets), *sizes(attacked))


if __name__ == "__main__":
    main()
