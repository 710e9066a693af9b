"""What Keras's public interface does not tell about a model."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import keras
from keras.src.backend.common import stateless_scope

in_stateless_scope = stateless_scope.in_stateless_scope


def is_layer(model: Any) -> bool:
    """Whether this is a layer or a model of Keras 2 or 3."""
    return hasattr(type(model), "_flatten_layers")


def all_layers(model: Any) -> list[Any]:
    """A layer and all that are nested in it. The list is empty for anything else."""
    return list(model._flatten_layers()) if is_layer(model) else []


def all_weights(model: Any) -> list[keras.Variable]:
    """Every weight of a Keras 3 layer, in an order that does not change when layers are frozen."""
    layers = all_layers(model) if isinstance(model, keras.Layer) else []
    layers = [layer for layer in layers if not isinstance(layer, keras.metrics.Metric)]
    return [weight for layer in layers for weight in (*layer._trainable_variables, *layer._non_trainable_variables)]


def input_structure(model: Any) -> Any:
    """A functional model's inputs, as the tensor, list or dict that it was built with."""
    return getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", None))


def before_last_activation(outputs: Any) -> Any:
    """What went into the softmax or sigmoid that made this tensor, or else the tensor. It works eagerly too."""
    return getattr(outputs, "_keras_logits", outputs)


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """Gives every LSTM and GRU the plain loop. Where Keras sees a GPU, it would trace an operation that CPUs lack."""
    plain = keras.layers.RNN.inner_loop
    with (
        mock.patch.object(keras.layers.LSTM, "inner_loop", plain),
        mock.patch.object(keras.layers.GRU, "inner_loop", plain),
    ):
        yield


def mark_higher_as_better(metric: keras.Metric) -> None:
    """Tells callbacks such as `EarlyStopping` in which direction a metric improves."""
    metric._direction = "up"


class TrainerHooks(keras.Model):
    """The private parts of Keras's trainer that a model with its own steps needs."""

    def track_loss(self, loss: Any, examples: Any) -> None:
        self._loss_tracker.update_state(loss, examples)

    @staticmethod
    def is_validation(kwargs: dict[str, Any]) -> bool:
        # `fit` passes this keyword to `evaluate` when it validates after an epoch.
        return bool(kwargs.get("_use_cached_eval_dataset"))

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        # Keras builds from the mean of the replicas' first batches, which fails if they differ in length.
        if iterator is not None and self.distribute_strategy.num_replicas_in_sync > 1:
            *_, batches = next(iter(iterator))
            iterator, data_batch = None, self.distribute_strategy.experimental_local_results(next(batches))[0]
        super()._maybe_symbolic_build(iterator, data_batch)
