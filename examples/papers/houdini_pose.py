"""Houdini against the heatmap MSE on Leeds Sports Pose: figures 2 and 3 of the paper."""

import functools
from typing import Any

import experiment
import keras
import lsp
import numpy as np

import tfadv
from tfadv import perceptibility

RANGE = (0, 255)
PEOPLE = 32


def with_heads(images: np.ndarray, joints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scored = (joints[:, lsp.HEAD, 2] > 0).all(1)
    return images[scored].astype(np.float32), joints[scored]


def main() -> None:
    args = experiment.parse(__doc__, ("speed", "budgets", "smallest", "transfer"), "model", "data")
    model, task = keras.saving.load_model(args.model), tfadv.tasks.Pose(head=lsp.HEAD, spread=lsp.SPREAD / 4)
    scorer = tfadv.Scorer(model, task)
    tuning = [part[:8] for part in with_heads(*(part[-lsp.HELD_OUT :] for part in lsp.load(args.data / "train")))]
    images, joints = with_heads(*lsp.load(args.data / "test"))
    print(f"clean, all {len(images)} test people with a visible head: {scorer(images, joints)}")
    images, joints = images[:PEOPLE], joints[:PEOPLE]
    print(f"clean, the {len(images)} attacked ones: {scorer(images, joints)}")

    def report(name: str, attacked: np.ndarray, labels: np.ndarray) -> None:
        rms, ssim = (f(images, attacked, value_range=RANGE).mean() for f in (perceptibility.rms, perceptibility.ssim))
        experiment.row(name, f"{100 * scorer(attacked, labels)['pckh']:.2f}", f"{rms:.5f}", f"{ssim:.4f}")

    if "speed" in args.parts:
        experiment.compare_step_times(model, task, images[:4], joints[:4], epsilon=1, value_range=RANGE, steps=20)

    if "budgets" in args.parts:

        def tuning_pckh(settings: dict[str, Any]) -> float:
            attack = tfadv.PGD(model, task, epsilon=1, value_range=RANGE, steps=20, **settings)
            return scorer(attack(*tuning), tuning[1])["pckh"]

        curves = {}
        for name, kind, settings in (
            ("MSE", tfadv.PGD, experiment.tune("MSE", tuning_pckh)),
            ("Houdini", tfadv.Houdini, {}),
        ):
            log: list[np.ndarray] = []
            attack = experiment.recording(kind, log)(model, task, epsilon=1, value_range=RANGE, **settings)
            for attack.epsilon, attack.steps in ((1, 20), (4, 100)):
                log.clear()
                report(f"{name}, epsilon {attack.epsilon}, {attack.steps} steps", attack(images, joints), joints)
            curves[name] = experiment.curve(task, log, attack.steps)
        experiment.plot(args.out / "pose.png", curves, "PCKh", "Leeds Sports Pose, epsilon 4")

    if "smallest" in args.parts:

        def smallest(kind: type, share: float, images: np.ndarray, joints: np.ndarray, settings: Any) -> np.ndarray:
            limit = 8 * np.sqrt(images[0].size)
            attack = kind(model, task, epsilon=limit, value_range=RANGE, norm=2, steps=50, **settings)
            return attack(images, joints, level=share * scorer.each(images, joints)["pckh"])

        def tuning_size(share: float, settings: dict[str, Any]) -> float:
            return perceptibility.rms(
                tuning[0], smallest(tfadv.PGD, share, *tuning, settings), value_range=RANGE
            ).mean()

        tuned = experiment.tune("MSE", functools.partial(tuning_size, 0), experiment.FINE_GRID)
        for share in (0.5, 0):
            for name, kind, settings in (("MSE", tfadv.PGD, tuned), ("Houdini", tfadv.Houdini, {})):
                report(f"{name}, down to {share:.0%} of clean", smallest(kind, share, images, joints, settings), joints)

    if "transfer" in args.parts:
        targets = np.roll(joints, 1, 0)
        report("before the transfer", images, targets)
        attack = tfadv.Houdini(model, task, epsilon=16, value_range=RANGE, steps=100)
        report("Houdini, pose transfer", attack(images.astype(np.uint8), target=targets), targets)


if __name__ == "__main__":
    main()
