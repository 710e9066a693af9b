"""`evaluate`'s search beside long runs of APGD, and beside PGD with as many steps, on tasks with graded metrics.

python examples/papers/search_tasks.py segmentation runs/camvid.keras DATA/camvid --epsilon 1
python examples/papers/search_tasks.py pose runs/lsp.keras DATA/lsp --epsilon 1
python examples/papers/search_tasks.py speech zoo:wav2vec2 DATA/librispeech --epsilon 0.0005
"""

import argparse
import functools
import time
from pathlib import Path
from typing import Any

import camvid
import experiment
import houdini_pose
import lsp
import numpy as np
from baselines import SEAPart

import tfadv

# SEA starts within a larger budget, and shrinks it. These are the multiples of epsilon, and their shares of the steps.
RADII = ((2, 0.3), (1.5, 0.3), (1, 0.4))


def segmentation(model: Any, folder: Path) -> tuple[Any, ...]:
    """Returns the task, the value range, examples to tune on, and examples to report on."""
    stride = camvid.SHAPE[0] // model.input_shape[1]
    train, test = ([part[:, ::stride, ::stride] for part in camvid.load(folder / name)] for name in ("train", "test"))
    task = tfadv.tasks.Segmentation(ignore_class=camvid.VOID)
    return task, (0, 255), (train[0][::184].astype("f"), train[1][::184]), (test[0].astype("f"), test[1])


def pose(model: Any, folder: Path) -> tuple[Any, ...]:
    train, test = (houdini_pose.with_heads(*lsp.load(folder / name)) for name in ("train", "test"))
    return tfadv.tasks.Pose(head=lsp.HEAD, spread=lsp.SPREAD / 4), (0, 255), [part[-4:] for part in train], test


def speech(model: Any, folder: Path) -> tuple[Any, ...]:
    """The clips are of one second, and their labels are the model's own transcripts."""
    task, parts = tfadv.zoo.task("wav2vec2"), []
    for name, count in (("test-other", 1), ("test-clean", None)):
        files = sorted((folder / name).rglob("*.flac"))[:count]
        clips = np.stack([tfadv.audio.read_audio(file)[8000:24000] for file in files])
        parts.append((clips, np.array(tfadv.Scorer(model, task).predict(clips), object)))
    return task, (-1, 1), *parts


def with_shrinking_radius(attack: Any, x: np.ndarray, y: Any, epsilon: float, steps: int) -> np.ndarray:
    start = x
    for factor, share in RADII:
        start = attack.run(x, y, epsilon=factor * epsilon, steps=round(share * steps), start=start).x
    return np.asarray(start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["segmentation", "pose", "speech"])
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--epsilon", type=float, required=True)
    parser.add_argument("--size", type=int, default=8, help="the number of test examples, evenly spread")
    parser.add_argument("--steps", type=int, default=300, help="of each run of APGD")
    args = parser.parse_args()
    model = tfadv.load_model(args.model)
    task, value_range, tuning, test = globals()[args.task](model, args.data)
    x, y = (part[np.arange(args.size) * len(part) // args.size] for part in test)
    scorer, budget = tfadv.Scorer(model, task), {"epsilon": args.epsilon, "value_range": value_range}
    sign, started = 1 if task.higher_is_better else -1, time.perf_counter()

    def show(name: str, metrics: dict[str, float], calls: float) -> None:
        nonlocal started
        figures = (f"{name} {100 * value:.1f}" for name, value in metrics.items())
        experiment.row(name, *figures, f"{calls:.0f} calls", f"{time.perf_counter() - started:.0f} s")
        started = time.perf_counter()

    show("clean", scorer(x, y), 0)
    results = tfadv.evaluate(model, (x, y), task, curve=[], **budget).results
    calls = round(results["model_calls"] / len(x))
    show("search", {name: estimate["value"] for name, estimate in results["worst_case"].items()}, calls)

    def cost(steps: int, settings: dict[str, Any]) -> float:
        attack = tfadv.PGD(model, task, steps=steps, **budget, **settings)
        return sign * next(iter(scorer(attack(*tuning), tuning[1]).values()))

    grid = [{"relative_step": (first, first / 10), "momentum": decay} for first in (0.25, 1) for decay in (0, 0.7)]
    settings = experiment.tune("PGD", functools.partial(cost, calls), grid)
    show("PGD", scorer(tfadv.PGD(model, task, steps=calls, **budget, **settings)(x, y), y), calls)

    attacks = {"training loss": tfadv.APGD(model, task, **budget)}
    if args.task == "segmentation":
        worth = 1 / np.maximum(np.bincount(test[1].ravel())[: camvid.CLASSES], 1)
        kinds = "masked", "balanced", "Jensen-Shannon"
        attacks = {kind: SEAPart(model, task, kind=kind, worth=worth / worth.mean(), **budget) for kind in kinds}
    versions = []
    for name, attack in attacks.items():
        versions.append(with_shrinking_radius(attack, x, y, args.epsilon, args.steps))
        show(f"APGD, {name}", scorer(versions[-1], y), args.steps)
    if len(versions) > 1:
        show("SEA", worst_mixture(scorer, np.stack(versions), y), len(versions) * args.steps)


def worst_mixture(scorer: tfadv.Scorer, versions: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """Chooses among each image's versions, one image at a time, so as to lower the whole set's mIoU, as SEA does."""
    rows = np.arange(len(y))
    starts = [np.full(len(y), index) for index in range(len(versions))]
    chosen = min(starts, key=lambda choice: scorer(versions[choice, rows], y)["miou"])
    for row in rows:
        options = [np.where(rows == row, index, chosen) for index in range(len(versions))]
        chosen = min(options, key=lambda choice: scorer(versions[choice, rows], y)["miou"])
    return scorer(versions[chosen, rows], y)


if __name__ == "__main__":
    main()
