"""The Houdini attack."""

import dataclasses
from typing import Any, Self, override

import keras
import numpy as np
import tensorflow as tf

from tfadv.attacks.batch import Batch
from tfadv.attacks.white_box import WhiteBox
from tfadv.core import arguments
from tfadv.engine.loop import Search
from tfadv.objectives.houdini import houdini, score_scale
from tfadv.objectives.metric import MetricObjective
from tfadv.objectives.sides import TowardsSide
from tfadv.objectives.softened import Softened
from tfadv.tasks import Task
from tfadv.tasks.base import WIDE_SIGMA

# A unit that the attack has won gets this share of sigma, so its gradient is large only near the boundary.
_WON_SIGMA = 1 / 3


@keras.saving.register_keras_serializable("tfadv")
class Houdini(WhiteBox):
    """Attacks the task's real metric, and returns each example's best iterate by that metric.

    Raises `sum(Phi(gap / sigma) * loss)` over the task's units, or lowers it with a target. The effort thus goes to the
    pixels, joints or frames that are closest to flipping and that the metric values most. An error that can grow on
    either side of the truth gets half of the steps for each side.

    >>> task = tfadv.tasks.Segmentation(ignore_class=11)
    >>> adversarial = tfadv.Houdini(model, task, epsilon=1, value_range=(0, 255))(images, masks)

    Reference: Cisse, Adi, Neverova and Keshet, "Houdini: Fooling Deep Structured Visual and Speech Recognition Models
    with Adversarial Examples".

    Args:
        sigma: a fixed scale of the scores; the paper's is 1. `None` takes it from each example's own gaps on each step.
        relative_sigma: that sigma on the first step and on the last, as shares of the gaps that are yet to close. By
            default they are the task's, or 1 and 0.3 with a target.
        **kwargs: the arguments of `WhiteBox`.
    """

    def __init__(
        self,
        model: Any,
        task: Task | None = None,
        *,
        steps: int = 20,
        sigma: float | None = None,
        relative_sigma: tuple[float, float] | None = None,
        random_start: bool = False,
        keep_best: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, task, steps=steps, random_start=random_start, keep_best=keep_best, **kwargs)
        if sigma == 0:
            raise ValueError("sigma must be above 0, or None to take it from the model's scores.")
        self._sigma = sigma if sigma is None else arguments.amount("sigma", sigma)
        self._relative_sigma = relative_sigma and tuple(
            arguments.amount("relative_sigma", one) for one in relative_sigma
        )
        if self._relative_sigma is not None and (len(self._relative_sigma) != 2 or not all(self._relative_sigma)):
            raise ValueError("relative_sigma must be a pair (first, last) of numbers above 0.")

    @staticmethod
    @override
    def default_stepping(steps: int) -> dict[str, Any]:
        """A long run gains from smaller steps and a longer memory, above all on rough losses such as speech models'."""
        first, momentum = (np.interp(steps, (20, 40, 200), values) for values in ((1, 0.5, 0.2), (0.5, 0.5, 0.95)))
        return {"relative_step": (first, first / 10), "momentum": momentum}

    @override
    def score(self, outputs: Any, labels: Any, targeted: bool, progress: tf.Tensor) -> tf.Tensor:
        gap, loss = self.task.terms(outputs, labels, targeted)
        lead = -gap if targeted else gap  # The lead is positive where the attacker has won.
        if self._sigma is not None:
            return houdini(lead, loss, self._sigma, rescale=True)
        first, last = self._relative_sigma or (WIDE_SIGMA if targeted else self.task.relative_sigma)
        return adaptive_score(lead, loss, first + (last - first) * progress)

    @override
    def objective(self, targeted: bool, restart: tf.Tensor | int) -> MetricObjective:
        if self.task.two_sided and not targeted:
            return TowardsSide(self.victim, self.task, self.score, number=restart)
        return super().objective(targeted, restart)

    @override
    def _runs_in_a_restart(self, batch: Batch) -> int:
        # A table of steps names its own side.
        return 2 if self.task.two_sided and batch.target is None and batch.table is None else 1

    @override
    def search(self, objective: MetricObjective) -> Search:
        softened = Softened(objective, self.task.softness) if self.task.softness else objective
        return dataclasses.replace(super().search(objective), objective=softened, nudge=True)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "sigma": self._sigma, "relative_sigma": self._relative_sigma}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        # A file that lacks this setting was saved when all tasks had the wide sigma, and keeps its results.
        return super().from_config({"relative_sigma": WIDE_SIGMA, **config})


def adaptive_score(lead: tf.Tensor, loss: tf.Tensor, sigma: tf.Tensor) -> tf.Tensor:
    """Houdini's objective, with `sigma` as a share of the gaps that each example has yet to close."""
    remaining = tf.where(lead <= 0, loss, 0.0)
    scale = score_scale(lead, tf.where(tf.reduce_any(remaining > 0, -1, keepdims=True), remaining, loss))
    share = tf.where(lead > 0, _WON_SIGMA, 1.0)
    # The gradient is proportional to loss / sigma, so scaling both changes only its width.
    return houdini(lead, loss * share, scale * sigma * share, rescale=True)
