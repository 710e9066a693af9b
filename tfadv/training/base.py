"""What the generator and adversarial training share: steps that follow the model, and saving that loses no file."""

import functools
import operator
from collections.abc import Callable
from typing import Any, override

from tfadv.attacks.base import Attack
from tfadv.attacks.saving import save_whole
from tfadv.victims.graph.keras_internals import TrainerHooks, all_layers


class AttackModel(TrainerHooks):
    """A Keras model whose steps run an attack.

    A traced step freezes everything but variables, such as a Normalization layer's statistics. So each `fit` and
    `evaluate` traces its step afresh. Tracing is too slow for every batch, so `train_on_batch` and its kin trace again
    when a setting of the attack or an attribute of a layer has been assigned.
    """

    def _traced_parts(self) -> tuple[Attack, list[Any]]:
        """The attack whose settings the steps read, and the objects that they run."""
        raise NotImplementedError

    @override
    def fit(self, *args: Any, **kwargs: Any) -> Any:
        self.train_function = self.test_function = None
        return super().fit(*args, **kwargs)

    @override
    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_validation(kwargs):
            self.test_function = None
        return super().evaluate(*args, **kwargs)

    @override
    def make_train_function(self, force: bool = False) -> None:
        self._follow("train_function", super().make_train_function, force)

    @override
    def make_test_function(self, force: bool = False) -> None:
        self._follow("test_function", super().make_test_function, force)

    @override
    def make_predict_function(self, force: bool = False) -> None:
        self._follow("predict_function", super().make_predict_function, force)

    @override
    def save(self, filepath: Any, overwrite: bool = True, zipped: bool | None = None, **kwargs: Any) -> None:
        """As in Keras, but a save that is refused or fails leaves the old file whole."""
        self.save_own_variables({})  # This refuses a held function by its name, before Keras fails to write it as JSON.
        save_whole(functools.partial(super().save, zipped=zipped, **kwargs), filepath, overwrite)

    @override
    def save_weights(self, filepath: Any, overwrite: bool = True, max_shard_size: float | None = None) -> None:
        """As in Keras, but a save that is refused or fails leaves the old file whole."""
        save_whole(functools.partial(super().save_weights, max_shard_size=max_shard_size), filepath, overwrite)

    def _follow(self, name: str, make: Callable[[bool], Any], force: bool) -> None:
        """Sets Keras's step function `name` to one that is traced again after a setting has been assigned."""
        if getattr(self, name) is not None and not force:
            return
        attack, parts = self._traced_parts()
        step: Any = None
        settings, attributes = None, _attributes(parts)

        def function(*args: Any) -> Any:
            nonlocal step, settings, attributes
            now = (attack.epsilon, attack.steps, attack.seed)
            if now != settings or not all(map(operator.is_, _attributes(parts), attributes)):
                make(True)
                step, settings = getattr(self, name), now
                setattr(self, name, function)
            results = step(*args)
            attributes = _attributes(parts)  # They are read afterwards, since a layer may set some when it is traced.
            return results

        setattr(self, name, function)


def _attributes(parts: list[Any]) -> list[Any]:
    """The values of the public attributes of every Keras layer in `parts`."""
    layers = [layer for part in parts for layer in all_layers(part)]
    public = [value for layer in layers for name, value in vars(layer).items() if not name.startswith("_")]
    return [*public, *(layer.trainable for layer in layers)]
