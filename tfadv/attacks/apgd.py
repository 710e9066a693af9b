"""APGD and Square: attacks that need no step size, because they compare one step's score with the last."""

import dataclasses
from typing import Any, override

import keras
import tensorflow as tf

from tfadv.attacks.batch import Batch
from tfadv.attacks.stepping import Stepping
from tfadv.attacks.white_box import WhiteBox
from tfadv.core import arguments
from tfadv.core.tensors import take
from tfadv.engine.apgd import apgd
from tfadv.engine.loop import Search
from tfadv.engine.square import coordinates, square, stripes
from tfadv.objectives import margins
from tfadv.objectives.metric import MetricObjective
from tfadv.tasks import Task, choices

_LOSSES = ("ce", "dlr", "targeted-dlr")
_STEPPING = {field.name for field in dataclasses.fields(Stepping)}


class _SelfTuned(WhiteBox):
    """An attack that takes none of the settings of `Stepping`."""

    def __init__(self, model: Any, task: Task | None, **kwargs: Any) -> None:
        if given := sorted(_STEPPING & set(kwargs)):
            raise ValueError(f"{type(self).__name__} chooses its own steps, so it takes no {given[0]}.")
        super().__init__(model, task, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {name: value for name, value in super().get_config().items() if name not in _STEPPING}


@keras.saving.register_keras_serializable("tfadv")
class APGD(_SelfTuned):
    """PGD with momentum that halves its step whenever progress stalls. It returns the most damaging iterate.

    Reference: Croce and Hein, "Reliable evaluation of adversarial robustness with an ensemble of diverse parameter-free
    attacks".

    Args:
        loss: `"ce"` is cross-entropy, or any other task's training loss. `"dlr"` is the difference-of-logits ratio.
            `"targeted-dlr"` aims each restart at one wrong class, starting with the likeliest.
        **kwargs: the arguments of `WhiteBox`.
    """

    def __init__(self, model: Any, task: Task | None = None, *, loss: str = "ce", **kwargs: Any) -> None:
        super().__init__(model, task, **{"steps": 100, "random_start": True, "keep_best": True, **kwargs})
        if loss not in _LOSSES:
            raise ValueError(f"loss must be one of {', '.join(_LOSSES)}, not {loss!r}.")
        if loss != "ce" and not self.task.picks_one_class:
            raise ValueError(f'loss="{loss}" is for classifiers that pick one class. Use "ce", the training loss.')
        self._loss = loss

    @override
    def score(self, outputs: Any, labels: Any, targeted: bool, progress: tf.Tensor) -> tf.Tensor:
        sign = -1 if targeted else 1
        if self._loss == "ce":
            return sign * self.task.steady_loss(outputs, labels)
        return sign * margins.ratio(choices.gap(outputs, labels)[:, 0], outputs, (3, 4) if targeted else (3,))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "loss": self._loss}

    @override
    def objective(self, targeted: bool, restart: tf.Tensor | int) -> MetricObjective:
        if self._loss == "targeted-dlr" and not targeted:
            return margins.TowardsRival(self.victim, self.task, self.score, rank=restart)
        return super().objective(targeted, restart)

    @override
    def search(self, objective: MetricObjective) -> Search:
        return dataclasses.replace(super().search(objective), update=apgd(), nudge=True)


@keras.saving.register_keras_serializable("tfadv")
class Square(_SelfTuned):
    """A random search over windows of the input. It needs the model's scores and no gradient; `steps` counts queries.

    Reference: Andriushchenko, Croce, Flammarion and Hein, "Square Attack: a query-efficient black-box adversarial
    attack via random search". In an L2 ball it adds a window and projects, which is simpler than the paper's rule.

    Args:
        window: the share of the input that the first window covers.
        **kwargs: the arguments of `WhiteBox`.
    """

    uses_gradients = False

    def __init__(self, model: Any, task: Task | None = None, *, window: float = 0.8, **kwargs: Any) -> None:
        super().__init__(model, task, **{"steps": 5000, "random_start": True, "keep_best": False, **kwargs})
        self._window = arguments.amount("window", window, 1)

    @override
    def score(self, outputs: Any, labels: Any, targeted: bool, progress: tf.Tensor) -> tf.Tensor:
        return (-1 if targeted else 1) * self.task.margin(outputs, labels)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "window": self._window}

    @override
    def search(self, objective: MetricObjective) -> Search:
        search = Search(objective, square(self._window))
        return dataclasses.replace(search, start=stripes) if self._random_start else search

    @override
    def _revision(self, batch: Batch) -> object:
        # Square can attack any Python callable, so its first call finds out whether the model can be traced.
        if tf.executing_eagerly() and not self._graph.trace_count and not self.victim.runs_in_python:
            self.victim.prepare(*take((batch.x, batch.others), tf.range(1)))
        return super()._revision(batch)


class CoordinateSearch(Square):
    """A random search that changes one value at a time. On a small input it finds a worst point that is no corner."""

    @override
    def search(self, objective: MetricObjective) -> Search:
        return Search(objective, coordinates())
