"""What all attack layers share: the threat, checks on entry, dtypes, seeds, and the one way in which they run."""

import abc
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from tfadv import threats
from tfadv.attacks.batch import Batch, check_epsilon, in_dtype_of
from tfadv.attacks.saving import save_whole
from tfadv.core import arguments, randomness
from tfadv.engine.loop import Outcome
from tfadv.engine.memory import MemoryLimit
from tfadv.engine.tracing import Graph
from tfadv.serving.export import export
from tfadv.tasks import Task
from tfadv.threats import Threat, ranges, regions
from tfadv.threats.allowed import AllowedSet
from tfadv.victims.keras_models import check_registered
from tfadv.victims.victim import Victim

_ASSIGNABLE = ("epsilon", "steps", "seed", "name", "trainable", "dtype")


class Attack(keras.layers.Layer, abc.ABC):
    """A layer that returns its input, changed by at most `epsilon`, in the same shape and dtype.

    Args:
        epsilon: the budget, in the input's own units.
        norm: `"inf"`, the default, bounds each value's change, `2` the length of an example's whole change, `1` its
            sum, and `0` the number of changed pixels.
        threat: from `tfadv.threats` or your own, in place of `epsilon` and `norm`.
        value_range: `(low, high)` of valid inputs; each a number, or one number for each channel. Only
            `threats.Columns` needs none.
        steps: the number of gradients.
        seed: with the example itself, decides all randomness.

    Call arguments, where each of `epsilon` and `seed` is one number or one for each example:
        inputs: a batch. Integers come back as integers, within the budget after rounding.
        labels: an attack that holds no model ignores them, so that it can stand in for any other.
        epsilon, seed: replace the layer's own.
        region: nonzero where the input may change. It may lack the batch axis and the channel axis.
        training: if true, every call draws new random numbers.
    """

    # These are the call arguments that the attack understands, beside `epsilon`, `seed` and `training`.
    keywords: ClassVar[tuple[str, ...]] = ("region",)
    # If this is true, one trace serves inputs of every size.
    takes_any_size: ClassVar[bool] = True

    def __init__(
        self,
        *,
        steps: int,
        value_range: Any = None,
        epsilon: float | None = None,
        norm: str | int | None = None,
        threat: Threat | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.supports_jit = False  # The layer chooses what XLA compiles, so a model around it must not.
        self.steps = arguments.whole_number("steps", steps, 1)
        self.seed = arguments.whole_number("seed", seed, 0)
        self._threat = threats.resolve(threat, epsilon, norm)
        self._bounds = np.array(threats.value_range_for(self.threat, value_range))
        with tf.init_scope():
            self.threat.check_epsilon(tf.constant(self.epsilon), ranges.width(self.value_range))
        if self.value_range == (0, 255) and 0 < self.epsilon < 0.1:
            advice = f"If you counted in 0..1, use {255 * self.epsilon:.3g}."
            warnings.warn(f"epsilon={self.epsilon:g} is a tiny share of 0..255. {advice}", stacklevel=4)
        self._training_calls = keras.random.SeedGenerator(0)
        self._memory = MemoryLimit()
        self.forget_traces()
        self.built = True

    @property
    def threat(self) -> Threat:
        """What the attack may do to an input."""
        return self._threat

    @property
    def epsilon(self) -> float:
        """The threat's budget. It may be assigned."""
        return self.threat.epsilon

    @epsilon.setter
    def epsilon(self, epsilon: float) -> None:
        self._threat = self.threat.with_epsilon(epsilon)

    @property
    def norm(self) -> str:
        """`"inf"`, `"2"`, `"1"`, `"0"`, or the name of another threat."""
        return self.threat.name

    @property
    def value_range(self) -> tuple[Any, Any]:
        """`(low, high)`, each a float or a list with one for each channel."""
        low, high = self._bounds.tolist()
        return low, high

    @property
    def victim(self) -> Victim | None:
        """The model under attack, if the attack holds one."""
        return None

    @property
    def task(self) -> Task | None:
        """The task that reads that model's outputs and the labels."""
        return None

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # Keras would take a list for several inputs, and refuses numbers and strings by position.
        args, kwargs = (*map(arguments.as_tensor, args),), {k: arguments.as_tensor(v) for k, v in kwargs.items()}
        victim = self.victim
        if victim is None or (victim.input is None and not isinstance(inputs, Mapping)):
            return super().__call__(arguments.as_tensor(inputs), *args, **kwargs)
        x, others = arguments.split_inputs(inputs, victim.input, victim.input_names)
        # A Keras model refuses a mixture of arrays and tensors, so all that is returned is a tensor.
        others = {name: tf.constant(part) if isinstance(part, np.ndarray) else part for name, part in others.items()}
        attacked = super().__call__(arguments.as_tensor(x), *args, others=others, **kwargs)
        if isinstance(inputs, Mapping):
            return {key: others.get(key, attacked) for key in inputs}
        return [others.get(key, attacked) for key in victim.input_names] if others else attacked

    def call(
        self,
        inputs: tf.Tensor,
        labels: tf.Tensor | None = None,
        *,
        target: tf.Tensor | None = None,
        level: Any = None,
        lengths: tf.Tensor | None = None,
        epsilon: Any = None,
        seed: Any = None,
        region: tf.Tensor | None = None,
        start: tf.Tensor | None = None,
        others: dict[str, tf.Tensor] | None = None,
        training: bool | None = None,
    ) -> tf.Tensor:
        if (
            self.threat.moves_labels
            and self.task
            and self.task.spatial_labels
            and len(getattr(labels, "shape", ())) > 2
        ):
            raise ValueError("These labels move with the image. Call attack.run(inputs, labels), which returns both.")
        goal = {"target": target, "level": level}
        limits = {"epsilon": epsilon, "region": region, "lengths": lengths}
        return self.run(
            inputs, labels, seed=seed, start=start, others=others, training=training, **goal, **limits
        ).checked()

    def run(self, inputs: Any, labels: Any = None, *, steps: int | None = None, **keywords: Any) -> Outcome:
        """Attacks a batch. Calls of the layer, `evaluate`, training and exports all come through here.

        It takes a call's arguments, and `steps` in place of the layer's own. The outcome's `x` is the attacked batch.
        An example without a gradient is marked in the outcome's `no_gradient`, where a call would raise an error.
        """
        inputs = tf.convert_to_tensor(inputs)
        if inputs.shape.rank and inputs.shape[0] == 0:
            return Outcome.of(inputs)
        batch = self.read_batch(inputs, labels, **keywords)
        count = tf.constant(arguments.whole_number("steps", self.steps if steps is None else steps, 1))

        def perturb() -> Outcome:
            revision = self._revision(batch)
            return self._memory.run(lambda part: self._graph(part, count, revision=revision), batch)

        def nothing() -> Outcome:
            has_labels = self.threat.transformation and batch.labels is not None
            return Outcome.of(batch.x)._replace(labels=batch.labels if has_labels else ())

        # A batch may turn out to be empty only when the graph runs, as a replica's share of the last one does.
        outcome = perturb() if inputs.shape[0] else tf.cond(tf.size(inputs) > 0, perturb, nothing)
        return outcome._replace(x=in_dtype_of(inputs, outcome.x, self.value_range))

    @abc.abstractmethod
    def perturb(self, batch: Batch, steps: tf.Tensor) -> Outcome:
        """The attack itself, in float32. `run` traces it."""

    def read_batch(
        self,
        inputs: tf.Tensor,
        labels: Any = None,
        *,
        epsilon: Any = None,
        seed: Any = None,
        training: bool | None = None,
        others: Mapping[str, Any] | None = None,
        **given: Any,
    ) -> Batch:
        """Checks a call's arguments."""
        given = {name: value for name, value in given.items() if value is not None}
        if unknown := [name for name in given if name not in self.keywords]:
            raise TypeError(f"{type(self).__name__} takes no argument {unknown[0]!r}.")
        if not (inputs.dtype.is_floating or inputs.dtype.is_integer) or (inputs.shape.rank or 0) < 2:
            raise ValueError(f"The inputs must be a batch of numbers, not {inputs.dtype.name} of shape {inputs.shape}.")
        self.check_shape(inputs)
        self.threat.check_shape(inputs.shape)
        x = tf.stop_gradient(tf.cast(inputs, tf.float32))
        ranges.check_inputs(x, self.value_range)
        if epsilon is None and inputs.dtype.is_integer and (whole := self.threat.for_integers().epsilon) < self.epsilon:
            warnings.warn(
                f"Integers change by whole numbers, so epsilon={self.epsilon:g} allows {whole:g}.", stacklevel=2
            )
        epsilon = arguments.per_example("epsilon", self.epsilon if epsilon is None else epsilon, x, tf.float32)
        check_epsilon(
            epsilon, x, inputs.dtype, self.grid(x.shape.rank, inputs.dtype) if self.threat.is_in_input_units else None
        )
        self.threat.check_epsilon(epsilon, ranges.width(self.value_range))

        seeds = arguments.per_example("seed", tf.constant(self.seed, tf.int64) if seed is None else seed, x, tf.int64)
        if training:
            seeds += (tf.cast(self._training_calls.next()[1], tf.int64) + 1) * 2**32
        lengths = arguments.lengths(given["lengths"], x) if "lengths" in given else None
        return Batch(
            x,
            inputs.dtype,
            epsilon,
            randomness.example_keys(x, seeds, lengths),
            {name: arguments.labels(f"the input {name}", part, x) for name, part in (others or {}).items()},
            regions.combine(x, given.get("region"), lengths, self.victim and self.victim.padding(x)),
            arguments.labels("labels", labels, x) if "labels" in self.keywords else None,
            arguments.labels("target", given.get("target"), x),
            arguments.per_example("level", given["level"], x, tf.float32) if "level" in given else None,
            lengths,
            tf.cast(given["start"], tf.float32) if "start" in given else None,
            given.get("table"),
        )

    def allowed(self, batch: Batch) -> AllowedSet:
        """The inputs that the attack may return for this batch."""
        grid = self.grid(batch.x.shape.rank, batch.dtype)
        return AllowedSet(self.threat, batch.x, batch.epsilon, self.value_range, batch.region, grid, batch.dtype)

    def grid(self, rank: int, dtype: tf.DType) -> float | None:
        """The smallest step that a result can store: 1 for integers, the task's for audio, or else `None`."""
        return 1.0 if dtype.is_integer else self.task.grid(rank, self.value_range) if self.task else None

    def check_shape(self, inputs: tf.Tensor) -> None:
        """Refuses inputs that the attack cannot work on."""

    def input_shape(self) -> Sequence[int | None]:
        """The shape of one example in an export, unless another is given."""
        is_grey = tuple(self.network_shape() or ())[-1:] == (1,) and np.size(self.value_range[0]) == 1
        return None, None, 1 if is_grey else 3

    def network_shape(self) -> Sequence[int | None] | None:
        """The shape of one example for the user's network, if the attack holds one that tells."""
        return self.victim.likely_input_shape if self.victim else None

    def source(self) -> str:
        """What a report shows after "transfer from"."""
        return "an earlier fit"

    def objective_gradient(self, batch: Batch, x: tf.Tensor, step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The gradient and the score of the attack's objective at `x`, from which a generator learns."""
        raise ValueError(f"{type(self).__name__} has no gradient that a generator could learn from.")

    def copy(self) -> Self:
        """A twin that shares the networks and has its own traces. Python's `copy` would have Keras save and load it."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        twin.forget_traces()
        return twin

    def copy_for_export(self) -> Self:
        """A twin whose traces keep the shapes that they are given."""
        twin = self.copy()
        twin._graph = Graph(twin.perturb_in_export)
        return twin

    def perturb_in_export(self, batch: Batch, steps: tf.Tensor) -> Outcome:
        """What an export traces in place of `perturb`."""
        return self.perturb(batch, steps)

    def forget_traces(self) -> None:
        """Makes the next call trace the attack anew."""
        self._graph = Graph(self.perturb, any_size=self.takes_any_size)

    def save(self, filepath: str | os.PathLike[str], overwrite: bool = True) -> None:
        """Writes a `.keras` model whose only layer is this attack. A refused save leaves the old file whole."""
        self.save_own_variables({})  # This refuses a held function by its name, before Keras fails to write it as JSON.
        model = keras.Sequential([self])
        model.built = True  # The model has no weights to build, and takes whatever the attack takes.
        save_whole(model.save, filepath, overwrite)

    def export(
        self,
        filepath: str | os.PathLike[str],
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **options: Any,
    ) -> None:
        """Writes a SavedModel of the whole attack, which TF Serving runs without tfadv.

        >>> attack.export("serving/nrdm/1")

        Args:
            filepath: a new folder. It appears whole or not at all.
            format, verbose: as for `keras.Model.export`. The only format is `"tf_saved_model"`.
            input_signature: specs to use in place of the usual ones: a list that starts with the attacked input and
                goes on with `keywords`, or a dict by the inputs' names.
            **options: `keywords` lists what each request brings beside the attacked input, from `"labels"`,
                `"target"`, `"lengths"`, `"level"` and `"region"`. `xla=True` is for a server that has XLA turned on.
        """
        if format != "tf_saved_model":
            raise ValueError(f'An attack can be exported only with format="tf_saved_model", not {format!r}.')
        export(self, filepath, input_signature, verbose=verbose is None or bool(verbose), **options)

    def save_own_variables(self, store: Any) -> None:
        if "threat" in self.threat.as_arguments():
            check_registered(type(self.threat))

    def compute_output_spec(self, inputs: keras.KerasTensor, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        return keras.KerasTensor(inputs.shape, inputs.dtype)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        settings = {"value_range": self.value_range, "steps": self.steps, "seed": self.seed}
        return {**super().get_config(), **self.threat.as_arguments(), **settings}

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _ASSIGNABLE and not name.startswith("_") and self.__dict__.get("_graph"):
            # The constructor's settings cannot be assigned, because the attack keeps them elsewhere.
            if name not in self.__dict__ and name in self._setting_names():
                raise AttributeError(f"{name} is fixed when the attack is made. Make a new one with {name}=.")
            if tf.executing_eagerly():  # A subclass may read its own attribute while it is traced.
                self.forget_traces()
        super().__setattr__(name, value)

    def _setting_names(self) -> Iterable[str]:
        try:
            return self.get_config()
        except AttributeError:  # A subclass is still setting itself up.
            return ()

    def _revision(self, batch: Batch) -> object:
        """Changes whenever the user's network has changed in a way that this layer's traces do not follow."""
        return None
