"""A network that learns an attack's objective, and then perturbs an image in one pass."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self, override

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tfadv.attacks.base import Attack
from tfadv.attacks.batch import Batch
from tfadv.attacks.nrdm import NRDM
from tfadv.core import arguments
from tfadv.core.tensors import unit_length
from tfadv.engine import hardware, views
from tfadv.engine.loop import Outcome
from tfadv.engine.tracing import Graph
from tfadv.threats import ranges
from tfadv.training.base import AttackModel
from tfadv.victims.graph.keras_internals import mark_higher_as_better

_STRIDE = 8
_LEARNING_RATE = 2e-3
# A saved generator rebuilds its default objective from these settings and that preset's weights, so keep both fixed.
OBJECTIVE: dict[str, Any] = {"preset": "dense", "sizes": (128, 160, 192), "amplification": 1, "smooth_pooling": False}


@dataclasses.dataclass
class _Teacher:
    """Hides the attack from Keras's tracking."""

    attack: Attack
    given: bool
    restored: bool  # An attack that did not come from a file holds the user's network, which loading must not change.


@keras.saving.register_keras_serializable("tfadv")
class Generator(Attack, AttackModel):
    """A small fully convolutional model that turns an image into an adversarial one, inside the budget by construction.

    >>> generator = tfadv.Generator(epsilon=16, value_range=(0, 255))
    >>> generator.fit(images, batch_size=4, epochs=5)
    >>> adversarial = generator(other_images)

    It comes compiled. Calls take what `NRDM`'s do.

    Args:
        epsilon, norm, threat, value_range: as for every `Attack`.
        attack: the attack whose objective `fit` raises. By default that is NRDM's `"dense"` preset, without
            amplification. For an attack that holds a model, `fit` may also get labels.
        size: the network sees the image as a square with this side, a multiple of 8. Its output is stretched back.
        width: the number of channels at the lowest resolution.
        seed: decides the first weights.
    """

    def __init__(
        self,
        *,
        value_range: Any,
        attack: Attack | None = None,
        size: int = 160,
        width: int = 64,
        **kwargs: Any,
    ) -> None:
        super().__init__(value_range=ranges.read(value_range, needed_by="A generator"), steps=1, **kwargs)
        budget: Any = {"threat": self.threat, "value_range": value_range}
        teacher = NRDM(**budget, **OBJECTIVE) if attack is None else arguments.restore(attack)
        if not isinstance(teacher, Attack) or teacher.value_range != self.value_range:
            raise ValueError(f"attack must be a tfadv attack with value_range={self.value_range}.")
        if arguments.whole_number("size", size, _STRIDE) % _STRIDE:
            raise ValueError(f"size must be a multiple of {_STRIDE}, not {size}.")
        self._teacher = _Teacher(teacher, attack is not None, isinstance(attack, dict))
        self._size, self._width = int(size), arguments.whole_number("width", width, 4)
        self.network = _network(self._size, self._width, self.seed)
        self.score = keras.metrics.Mean(name="score")
        mark_higher_as_better(self.score)
        self.compile(keras.optimizers.Adam(_LEARNING_RATE, beta_2=0.99))
        self.optimizer.build(self.trainable_weights)

    save = AttackModel.save  # type: ignore[assignment]  # A generator is a model itself, and needs none around it.

    @property
    def metrics(self) -> list[keras.Metric]:
        return [self.score]

    @override
    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        batch, weights = self._lesson(data)
        with tf.GradientTape() as tape:
            x = self._forward(batch)
            with tape.stop_recording():
                gradient = self._read(batch, x, weights)
            # Each image's gradient is scaled to length 1, and the mean is over the images of all replicas.
            pull = tf.reduce_sum(unit_length(gradient) * x, [1, 2, 3]) / ranges.width(self.value_range)
            count = tf.distribute.get_replica_context().all_reduce("sum", tf.cast(tf.shape(x)[0], tf.float32))
            loss = self.optimizer.scale_loss(-tf.reduce_sum(weights * pull) / count)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return self.get_metrics_result()

    @override
    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        batch, weights = self._lesson(data)
        self._read(batch, self._forward(batch), weights)
        return self.get_metrics_result()

    @override
    def get_config(self) -> dict[str, Any]:
        config = {name: value for name, value in super().get_config().items() if name != "steps"}
        teacher = self._teacher.attack if self._teacher.given else None
        return {**config, "attack": teacher, "size": self._size, "width": self._width}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    @override
    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self._teacher.given:
            self._teacher.attack.save_own_variables(store)

    @override
    def load_own_variables(self, store: Any) -> None:
        if self._teacher.restored:
            self._teacher.attack.load_own_variables(store)

    @override
    def _traced_parts(self) -> tuple[Attack, list[Any]]:
        return self, [self.network, *self._teacher.attack.get_config().values()]

    def teacher(self) -> Attack:
        # This is no property, since Keras's saving would follow one.
        return self._teacher.attack

    @override
    def check_shape(self, inputs: tf.Tensor) -> None:
        arguments.check_images("A generator", inputs)
        if inputs.shape[-1] not in (1, 3):
            raise ValueError(f"A generator needs grey or RGB images, but these have {inputs.shape[-1]} channels.")

    def _lesson(self, data: Any) -> tuple[Batch, tf.Tensor]:
        x, labels, weights = keras.utils.unpack_x_y_sample_weight(data)
        self.check_shape(x)
        batch = self._teacher.attack.read_batch(tf.cast(x, tf.float32), labels, epsilon=self.epsilon, seed=self.seed)
        return batch, arguments.per_example("sample_weight", 1.0 if weights is None else weights, x, tf.float32)

    def _read(self, batch: Batch, x: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        """The teacher's gradient at `x`. A replica may have no example at all."""
        step = tf.cast(self.optimizer.iterations, tf.int32)
        teach = Graph(self._teacher.attack.objective_gradient)
        gradient, score = tf.cond(tf.size(x) > 0, lambda: teach(batch, x, step), lambda: (x, weights))
        self.score.update_state(score, weights)
        return gradient

    def _forward(self, batch: Batch) -> tf.Tensor:
        low, high = (tf.constant(end, tf.float32) for end in self.value_range)
        small = views.resize(2 * (batch.x - low) / (high - low) - 1, self._size, self._size)
        small = tf.ensure_shape(small + tf.zeros(3), [None, self._size, self._size, 3])
        # oneDNN's convolutions return wrong shapes for an empty batch, so a replica with no image gets a blank one.
        examples = tf.shape(small)[0]
        small = tf.pad(small, [[0, tf.maximum(1 - examples, 0)], [0, 0], [0, 0], [0, 0]])
        raw = tf.cast(hardware.avoid_batch_of_one(self.network, small)[:examples], tf.float32)
        raw = raw if batch.x.shape[-1] == 3 else tf.reduce_mean(raw, -1, keepdims=True)
        raw = views.resize(raw, tf.shape(batch.x)[1], tf.shape(batch.x)[2])
        allowed = self.allowed(batch)
        return allowed.shifted(self.threat.squash(allowed.restrict(tf.ensure_shape(raw, batch.x.shape))))

    @override
    def perturb(self, batch: Batch, steps: tf.Tensor) -> Outcome:
        return Outcome.of(self.allowed(batch).snap(self._forward(batch)))

    @override
    def perturb_in_export(self, batch: Batch, steps: tf.Tensor) -> Outcome:
        # The weights become constants, for which oneDNN has far faster convolutions.
        with tf.init_scope():
            values = [(weight, weight.numpy()) for weight in self.network.weights]
        with keras.StatelessScope(values):
            return self.perturb(batch, steps)

    @override
    def network_shape(self) -> Sequence[int | None] | None:
        return self.teacher().network_shape()


def _network(size: int, width: int, seed: int) -> keras.Model:
    """Three halvings, four residual blocks and three doublings. Each image is normalised by itself."""
    seeds = iter(np.random.default_rng(seed).integers(2**31, size=32).tolist())

    def convolve(x: Any, filters: int, stride: int = 1) -> Any:
        initializer = keras.initializers.GlorotUniform(next(seeds))
        return layers.Conv2D(filters, 3, stride, "same", kernel_initializer=initializer)(x)

    def double(x: Any, filters: int) -> Any:
        side = x.shape[1]
        cells = layers.Reshape((side, side, 2, 2, filters))(convolve(x, 4 * filters))
        return layers.Reshape((2 * side, 2 * side, filters))(layers.Permute((1, 3, 2, 4, 5))(cells))

    def activate(x: Any) -> Any:
        return layers.LeakyReLU(0.1)(layers.GroupNormalization(1)(x))

    images = keras.Input((size, size, 3))
    half = activate(convolve(images, width // 4, 2))
    quarter = activate(convolve(half, width // 2, 2))
    x = convolve(quarter, width, 2)
    for _ in range(4):
        x = x + convolve(activate(convolve(activate(x), width)), width)
    x = activate(double(activate(x), width // 2) + quarter)
    x = activate(double(x, width // 4) + half)
    return keras.Model(images, double(x, 3), name="network")
