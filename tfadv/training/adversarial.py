"""Adversarial training, and TRADES."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self, override

import keras
import numpy as np
import tensorflow as tf

from tfadv.attacks.base import Attack
from tfadv.attacks.pgd import PGD
from tfadv.core import arguments
from tfadv.core.tensors import expand_like, require
from tfadv.tasks import Classification, Task, resolve
from tfadv.training import replicas
from tfadv.training.base import AttackModel
from tfadv.training.generator import Generator
from tfadv.victims import outputs
from tfadv.victims.keras_models import check_registered
from tfadv.victims.victim import Victim


@dataclasses.dataclass
class _Held:
    """Hides attacks from Keras's tracking: a generator's weights must not be trained with the model's."""

    given: Attack
    training: Attack
    restored: bool  # An attack that did not come from a file holds the user's network, which loading must not change.
    task: Task
    input: str | None


@dataclasses.dataclass(frozen=True)
class _Divergence(Classification):
    """A task whose loss is the divergence from the model's own distribution on the clean input."""

    def predict(self, outputs: tf.Tensor) -> tf.Tensor:
        return outputs

    def read_labels(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return labels

    def statistics(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return super().statistics(outputs, super().predict(labels)[:, None])

    def loss(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        clean = tf.nn.log_softmax(labels)
        return tf.reduce_sum(tf.exp(clean) * (clean - tf.nn.log_softmax(outputs)), [1, 2])


@keras.saving.register_keras_serializable("tfadv")
class AdversarialTraining(AttackModel):
    """Trains `model` on inputs that `attack` has perturbed against its current weights.

    >>> hardened = tfadv.AdversarialTraining(model, tfadv.PGD(model, epsilon=0.3, value_range=(0, 1), steps=10))
    >>> hardened.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    >>> hardened.fit(x, y, epochs=10)
    >>> model.save("hardened.keras")  # your plain model

    `evaluate` and validation are under attack too; calls and `predict` are not. Without a `loss`, `compile` uses the
    task's training loss. With a `Speech` task, the zeros that end a clip count as padding and are not attacked.

    Args:
        model: the Keras model, which is trained in place.
        attack: any tfadv attack, or a generator.
        task: for the default loss. By default the attack's, or classification.
        trades: train by TRADES with this weight, usually 6: the loss on the clean input, plus `trades` times the
            divergence between the model's answers to the clean and the perturbed input. For classifiers.
        warmup: the budget grows from nothing to epsilon over this many steps.
        input: the name of the input to attack, if the model has several and the attack does not say.
    """

    def __init__(
        self,
        model: keras.Model,
        attack: Attack,
        task: Task | None = None,
        *,
        trades: float | None = None,
        warmup: int = 0,
        input: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        restored = isinstance(attack, dict)
        self.model, attack = arguments.restore(model), arguments.restore(attack)
        if not isinstance(self.model, keras.Layer) or not isinstance(attack, Attack):
            raise TypeError("AdversarialTraining takes a Keras model and a tfadv attack, in that order.")
        if names := getattr(self.model, "output_names", None):
            self.output_names = names
        self.trades = None if trades is None else arguments.amount("trades", trades)
        self.warmup = arguments.whole_number("warmup", warmup, 0)
        input = input or (attack.victim.input if attack.victim else None)
        own_task = attack.teacher().task if isinstance(attack, Generator) else attack.task
        self._held = _Held(attack, attack, restored, resolve(task or own_task), input)
        if attack.victim and not self._holds_model and not restored:
            _check_foreign(attack.victim, self.model)
        if self.trades is not None:
            if not self._task.picks_one_class:
                raise ValueError("TRADES is for classifiers that pick one class.")
            self._held.training = self._diverging(attack)
        self.supports_jit = False
        self.built = True

    @property
    def attack(self) -> Attack:
        """The attack that was given. Its `epsilon`, `steps` and `seed` may be assigned between epochs."""
        return self._held.given

    @override
    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if (preprocess := self.victim_option("preprocess")) is not None:
            inputs = self._on_attacked(inputs, lambda x: preprocess(tf.cast(x, tf.float32)))
        return self.model(inputs, training=training)

    @override
    def train_step(self, data: Any) -> Any:
        x, y, weights, count = replicas.share(data)
        attack = self._held.training
        options: dict[str, Any] = {"training": True}
        if self.warmup:
            share = tf.minimum(tf.cast(self.optimizer.iterations + 1, tf.float32) / self.warmup, 1)
            options["epsilon"] = share * self.attack.epsilon
        attack.steps, attack.epsilon, attack.seed = self.attack.steps, self.attack.epsilon, self.attack.seed
        adversarial, moved = self._perturb(attack, x, y if attack is self.attack else None, **options)
        y = y if moved is None else moved
        with tf.GradientTape() as tape:
            if self.trades is None:
                attacked = self(adversarial, training=True)
                loss = self.compute_loss(adversarial, y, attacked, weights)
            else:
                clean = self(x, training=True)
                loss = self.compute_loss(x, y, clean, weights)
                task, attacked = _Divergence(from_logits=self._task.from_logits), self(adversarial, training=True)
                loss += self.trades * _mean(
                    task.loss(self._read(task, attacked, x), self._read(task, clean, x)), weights
                )
            loss = replicas.weigh(loss, count, self.loss)
            scaled = self.optimizer.scale_loss(loss)
        self.optimizer.apply(tape.gradient(scaled, self.trainable_weights), self.trainable_weights)
        replicas.average_statistics(self.model, count)
        return self._log(loss, count, adversarial, y, attacked, weights)

    @override
    def test_step(self, data: Any) -> Any:
        x, y, weights, count = replicas.share(data)
        adversarial, y = self._perturb(self.attack, x, y)
        attacked = self(adversarial, training=False)
        loss = replicas.weigh(self.compute_loss(adversarial, y, attacked, weights, training=False), count, self.loss)
        return self._log(loss, count, adversarial, y, attacked, weights)

    @override
    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> tf.Tensor:
        if self.loss is not None:
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        read = self._read(self._task, y_pred, x)
        loss = _mean(self._task.loss(read, self._task.read_labels(self._labels(y), read)), sample_weight)
        return loss + tf.nn.scale_regularization_loss(tf.add_n([0.0, *(tf.reduce_sum(part) for part in self.losses)]))

    @override
    def get_config(self) -> dict[str, Any]:
        self.attack.save_own_variables({})  # This raises for an attack that could not be loaded again.
        check_registered(type(self._task))
        # If the attack holds `self.model`, Keras stores that once, and restores it as one shared object.
        parts = {"model": self.model, "attack": self.attack, "task": self._task, "input": self._held.input}
        return {**super().get_config(), **parts, "trades": self.trades, "warmup": self.warmup}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    @override
    def save_own_variables(self, store: Any) -> None:
        own: dict[str, Any] = {}
        if not self._holds_model:
            with contextlib.suppress(ValueError):  # An attack on a function has no weights to save.
                self.attack.save_own_variables(own)
        for name, array in own.items():
            store[f"own_{name}"] = array
        for index, array in enumerate(self.attack.get_weights()):
            store[f"weight_{index}"] = array

    @override
    def load_own_variables(self, store: Any) -> None:
        if not self._held.restored:
            return
        if not self._holds_model:
            self.attack.load_own_variables({key[4:]: store[key] for key in list(store.keys()) if key[:4] == "own_"})
        self.attack.set_weights([np.asarray(store[f"weight_{index}"]) for index in range(len(self.attack.weights))])

    @override
    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: Any = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Exports what `predict` runs: the plain model, behind the attack's `preprocess` if it has one."""
        if self.victim_option("preprocess") is None:
            return self.model.export(filepath, format, verbose, input_signature, **kwargs)
        if input_signature is None and (shape := self.victim_option("likely_input_shape")):
            input_signature = [tf.TensorSpec([None, *shape])]
        return super().export(filepath, format, verbose, input_signature, **kwargs)

    @property
    def _task(self) -> Any:
        return self._held.task

    @property
    def _holds_model(self) -> bool:
        return self.attack.victim is not None and self.attack.victim.model is self.model

    @override
    def _traced_parts(self) -> tuple[Attack, list[Any]]:
        return self.attack, [self.model, *self.attack.get_config().values()]

    def _log(self, loss: tf.Tensor, count: tf.Tensor, *batch: Any) -> Any:
        """Updates the metrics, unless this replica's examples are borrowed."""
        self.track_loss(replicas.total(loss), count)
        # With one replica the metrics may still be unbuilt, and a branch cannot build them.
        if self.distribute_strategy.num_replicas_in_sync == 1:
            return self.compute_metrics(*batch)
        return tf.cond(count > 0, lambda: self.compute_metrics(*batch), self.get_metrics_result)

    def victim_option(self, name: str) -> Any:
        """An attribute of the attack's victim, such as `preprocess`, if the attack holds this model."""
        return getattr(self.attack.victim, name) if self._holds_model else None

    def _diverging(self, attack: Attack) -> Attack:
        """PGD and its subclasses raise TRADES's divergence. Other attacks, and transformations, keep their own."""
        if not isinstance(attack, PGD) or attack.threat.transformation:
            return attack
        changes = {"task": _Divergence(from_logits=self._task.from_logits), "random_start": True}
        return attack.from_config({**attack.get_config(), **changes})

    def _attacked(self, inputs: Any) -> Any:
        return arguments.split_inputs(inputs, self._held.input, Victim(self.model).input_names)[0]

    def _on_attacked(self, inputs: Any, function: Callable[[tf.Tensor], tf.Tensor]) -> Any:
        """Applies `function` to the attacked one of the model's inputs."""
        x = self._attacked(inputs)
        return tf.nest.map_structure(lambda part: function(part) if part is x else part, inputs)

    def _labels(self, y: Any) -> Any:
        """The labels of the attacked one of the model's outputs."""
        if isinstance(y, Mapping | list | tuple):
            output, names = self.victim_option("output"), list(getattr(self.model, "output_names", ()))
            if isinstance(y, Mapping):
                return y[names[output] if isinstance(output, int) else output or next(iter(y))]
            return y[names.index(output) if isinstance(output, str) else output or 0]
        return y

    def _perturb(self, attack: Attack, x: Any, y: Any, **options: Any) -> tuple[Any, Any]:
        """The attacked inputs, and the labels that are true of them."""
        if not self.model.built:  # Weights cannot be made inside the attack's loop.
            self(x)
        if "epsilon" in options:  # The warm-up's budget may be less than 1, so integer inputs are attacked as floats.
            x = self._on_attacked(x, lambda part: tf.cast(part, tf.float32))
            grid = self._task.grid(self._attacked(x).shape.rank, attack.value_range) or 0.0
            options["epsilon"] = tf.maximum(options["epsilon"], min(grid, attack.epsilon))
        if self._task.audio:
            options["region"] = _unpadded(self._attacked(x))
        # An attack without a task counts as one on a classifier, whose labels are never maps.
        has_maps = attack.task is None and any(len(getattr(part, "shape", ())) > 2 for part in tf.nest.flatten(y))
        if attack.threat.moves_labels and (self._task.spatial_labels or has_maps):
            return self._move(attack, x, y, **options)
        if attack.victim and attack.victim.input:
            return attack(x, self._labels(y), **options), y
        return self._on_attacked(x, lambda part: attack(part, self._labels(y), **options)), y

    def _move(self, attack: Attack, x: Any, y: Any, **options: Any) -> tuple[Any, Any]:
        if attack.task is None or tf.nest.is_nested(y):
            raise ValueError("To move labels with the image, give one array of them, and an attack on the model.")
        image, others = arguments.split_inputs(x, self._held.input, Victim(self.model).input_names)
        outcome = attack.run(image, y, others=others, **options)
        if self.loss is not None and y.dtype.is_floating:
            message = "What comes from outside the image gets the label NaN. Compile without a loss, to use the task's."
            require(~tf.math.is_nan(outcome.labels), message)
        return self._on_attacked(x, lambda _: outcome.x), outcome.labels

    def _read(self, task: Task, predictions: Any, inputs: Any) -> Any:
        """The task's reading of outputs that have been computed already."""
        names = getattr(self.model, "output_names", None) or ()
        chosen = outputs.read(predictions, self.victim_option("output"), names)
        x = tf.cast(self._attacked(inputs), tf.float32)
        return task.run(lambda given: chosen if given is x else outputs.read(self(given, training=False), None), x)


def _mean(losses: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
    if weights is not None and any(size != 1 for size in weights.shape[1:]):
        raise ValueError("The task's loss and TRADES take one weight for each example. Give compile a loss.")
    weights = 1.0 if weights is None else tf.reshape(tf.cast(weights, tf.float32), [-1])
    return tf.nn.compute_average_loss(losses * weights)


def _unpadded(clips: tf.Tensor) -> tf.Tensor:
    """False on the zeros that end each clip."""
    sounding = tf.reduce_any(clips != 0, list(range(2, clips.shape.rank)))
    return expand_like(tf.cumsum(tf.cast(sounding, tf.int32), 1, reverse=True) > 0, clips)


def _check_foreign(victim: Victim, model: keras.Layer) -> None:
    """Checks an attack that holds another model or a function. Its `preprocess` may not suit `model`."""
    if victim.preprocess is not None:
        raise ValueError("The attack has preprocess= but holds another model or a function. Build it on this model.")
    if isinstance(victim.model, keras.Layer) and not {*map(id, victim.model.weights)} & {*map(id, model.weights)}:
        warnings.warn("The attack holds another model, so it will not follow this one's training.", stacklevel=3)
