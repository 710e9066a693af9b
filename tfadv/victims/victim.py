"""A user's model or function, held where Keras does not track it."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import tensorflow as tf

from tfadv.core.arguments import restore
from tfadv.core.tensors import take
from tfadv.engine.tracing import Tracer, concrete
from tfadv.victims import keras_models, outputs
from tfadv.victims.conventions import Convention, convention
from tfadv.victims.graph import inlining, keras_internals, operations
from tfadv.victims.graph.fixed_batch import in_batches
from tfadv.victims.outputs import Outputs
from tfadv.victims.staleness import Revision

type Others = Mapping[str, Any]


class Victim:
    """Calls a model in inference mode, and reads float32 from it.

    An attack holds its model through this plain object. Were the model one of its sublayers, freezing the attack would
    freeze the owner's model.

    A detector gives a dict. Either "boxes" `(batch, n, 4)` come with "scores" and "classes" `(batch, n)`, where
    class -1 marks padding, or they are candidates with "scores" `(batch, n, classes)`. Boxes are xyxy, in input pixels.

    Args:
        model: a Keras model or layer, a loaded SavedModel or one of its signatures, or any function.
        preprocess: applied to the input first, so that epsilon stays in the input's own units.
        output: the name or position of the output to use, if the model has several.
        input: the name of the attacked input, if the model has several. `bind` gives the others.

    Attributes:
        reveals: what an attacker gets from the model, as `prepare` has found: its gradients, only its scores because
            it cannot be traced, or only the labels that it picks.
        shipped: if set, this victim only lends its gradients, and that one's answers are the ones that count.
        label_width: if set, a model that returns class indices gives scores for so many classes in their place.
        python_calls: the number of examples that the model has been given from Python.
    """

    def __init__(
        self,
        model: Any,
        preprocess: Callable[[tf.Tensor], tf.Tensor] | None = None,
        output: str | int | None = None,
        input: str | None = None,
    ) -> None:
        self.model, self.preprocess = restore(model), restore(preprocess)
        self.output, self.input = output, input
        self.reveals: Literal["gradients", "scores", "labels"] = "gradients"
        keras_models.refuse_stateful(self.model)
        self._convention = convention(self.model)
        self._preprocess = None if self.preprocess is None else convention(self.preprocess)
        self._defense: Callable[[tf.Tensor], tf.Tensor] = lambda x: x
        self._batch_size = spec.shape[0] if (spec := self._model_spec) is not None and spec.shape.rank else None
        self._output_shapes: Any = None  # They are kept only where the graph cannot tell them.
        self._to_argument: Callable[[Any], Any] | None = None  # It is set for a model that must be called in Python.
        self._tracers: weakref.WeakKeyDictionary[Any, Tracer] = weakref.WeakKeyDictionary()
        self._revision: Revision | None = None
        self._is_snapshot = self._returns_labels = False
        self.shipped: Victim | None = None
        self.label_width: int | None = None
        self.python_calls = 0
        self._failure: list[Exception] = []  # Copies of this victim share the list.
        if input is not None:
            self._model.attacked(input)

    @classmethod
    def of(cls, model: Any, *options: Any) -> "Victim":
        """The same as the constructor, but a model that is a victim already is returned as it is."""
        is_ready = isinstance(model, Victim) and all(option is None for option in options)
        return model if is_ready else cls(model, *options)

    def snapshot(self) -> "Victim":
        """A victim for one job, during which the model does not change. It traces the model anew, and only once."""
        fresh = Victim(self.model, self.preprocess, self.output, self.input)
        fresh._is_snapshot = True
        return fresh

    def behind(self, defense: Callable[[tf.Tensor], tf.Tensor]) -> Self:
        """The same victim, with `defense` applied to every input first."""
        defended = copy.copy(self)
        defended._defense, defended.shipped = defense, self.shipped and self.shipped.behind(defense)
        return defended

    def without_shipped(self) -> Self:
        """The surrogate alone."""
        alone = copy.copy(self)
        alone.shipped = None
        return alone

    @property
    def judged(self) -> "Victim":
        """The victim whose answers count."""
        return self.shipped or self

    @contextlib.contextmanager
    def raising_own_errors(self) -> Iterator[None]:
        """Raises what a model in Python has raised, which TensorFlow wraps in an error of its own."""
        try:
            yield
        except tf.errors.OpError:
            if not self.judged._failure:
                raise
            raise self.judged._failure[0] from None

    @property
    def name(self) -> str:
        if self.shipped:
            return self.shipped.name
        name = getattr(self.model, "__name__", None) or getattr(self.model, "name", None)
        return name if isinstance(name, str) else type(self.model).__name__.strip("_")

    @property
    def is_remote(self) -> bool:
        """Whether the answers that count come over a network."""
        return getattr(self.judged.model, "is_remote", False)

    @property
    def output_names(self) -> Sequence[str]:
        return getattr(self.model, "output_names", None) or ()

    @property
    def input_names(self) -> list[str]:
        """The names of all the model's inputs. The list is empty if they are not known."""
        return list(self._model.inputs)

    @property
    def other_inputs(self) -> dict[str, tf.TensorSpec | None]:
        """The spec, where it is known, of each input that is not attacked."""
        attacked = self._model.attacked(self.input)
        return {name: spec for name, spec in self._model.inputs.items() if name != attacked}

    @property
    def input_shape(self) -> tuple[int | None, ...] | None:
        """One example's shape, with `None` where any size will do. It is not known behind a preprocessing function."""
        return _example_shape(self._model_spec if self._preprocess is None else self._preprocess_spec)

    @property
    def model_input_shape(self) -> tuple[int | None, ...] | None:
        """The same for what the preprocessing gives the model."""
        return _example_shape(self._model_spec)

    @property
    def likely_input_shape(self) -> tuple[int | None, ...] | None:
        """The first of those two that is known. Preprocessing seldom changes the shape."""
        return self.input_shape or self.model_input_shape

    @property
    def takes_any_length(self) -> bool:
        """False if the model is known to need one size along its first axis after the batch."""
        return not self.likely_input_shape or self.likely_input_shape[0] is None

    def is_same(self, other: "Victim") -> bool:
        """Whether both hold one model, with the same preprocessing, input and output."""
        options = [(victim.preprocess, victim.output, victim.input) for victim in (self, other)]
        return self.model is other.model and options[0] == options[1]

    def padding(self, x: tf.Tensor) -> tf.Tensor | None:
        """True where the model masks its input as padding; `None` for a model that does not."""
        find = keras_models.padding_rule(self.model, self.input)
        return find and find(x if self._preprocess is None else self._preprocess(x))

    def __call__(self, x: tf.Tensor) -> Outputs:
        return self._run(x, {})

    def bind(self, others: Others) -> Callable[[tf.Tensor], Outputs]:
        """The model as a function of the attacked input alone. `others` are its other inputs, each batch first."""

        def run(x: tf.Tensor) -> Outputs:
            # A task may probe the model with a batch of another size, for which the other inputs are repeated.
            rows = tf.range(tf.shape(x)[0])
            return self._run(x, {name: take(part, rows % tf.shape(part)[0]) for name, part in _tensors(others).items()})

        return run

    def read_labels_as_scores(self, width: int) -> None:
        """Sets `label_width`, also for a model that has been traced already."""
        self.label_width, self._to_argument = width, None
        self._tracers.clear()

    def prepare(self, x: Any, others: Others | None = None) -> None:
        """Finds out from a small batch how the model can run in a graph. If it cannot be traced, Python is called."""
        x, others = tf.cast(x, tf.float32), _tensors(others or {})
        self.reveals, self._output_shapes, self._to_argument = "gradients", None, None
        self._model.attacked(self.input)
        if self.shipped and not self.shipped.runs_in_python:  # Preparing it again would be a query that nobody counts.
            self.shipped.prepare(x, others)
        if self._is_stock:
            return
        for size in [self._batch_size] if self._batch_size else [None, 1]:  # Some code needs to know the batch size.
            try:
                trace = self._trace(*_specs((x, others), size))
            except (
                Exception
            ):  # If the fault is the model's own, the Python call below raises it without tracing's noise.
                continue
            if operations.uses_first_input(trace):
                self._batch_size = size
                if any(tensor.shape.rank is None for tensor in trace.outputs):
                    self._output_shapes = outputs.lasting_shapes(self._run(x, others))
                self.reveals = "labels" if self._returns_labels else "gradients"
                return
        self._output_shapes = outputs.lasting_shapes(self._first_python_call(x, others))
        self.reveals = "labels" if self._returns_labels else "scores"

    @property
    def runs_in_python(self) -> bool:
        """Whether `prepare` has found that the model cannot be traced."""
        return self._to_argument is not None

    def classes(self, x: tf.Tensor) -> int | None:
        """The number of classes or joints that the model scores on such an input; `None` if it does not tell."""
        self.prepare(x)
        if self.reveals == "labels":
            return None
        found = concrete(tf.function(self, autograph=False), x).structured_outputs
        if isinstance(found, dict):
            return None if "classes" in found else found["scores"].shape[-1]
        return found.shape[-1] if found.shape.rank > 1 else 1

    def revision(self, x: tf.Tensor, others: Others | None = None) -> object:
        """An object that stays the same for as long as traces of the model are right. `x` is a float32 batch."""
        is_graph = isinstance(self.model, tf.types.experimental.ConcreteFunction) and self.preprocess is None
        if self._is_snapshot or self._to_argument or is_graph:
            return None
        if not tf.executing_eagerly():  # The model cannot be run to compare, so each new graph traces it anew.
            return object()
        others = _tensors(others or {})
        if self._revision is None:
            self._revision = Revision(self._run if self._batch_size else self._compute, x, others)
        elif inlining.writes_weights(self._revision.trace):  # Running it eagerly would change it.
            return object()
        else:
            self._revision = self._revision.current(x, others)
        return self._revision

    def get_weights(self) -> list[np.ndarray]:
        """The arrays to save."""
        return keras_models.get_weights(self.model, self.preprocess)

    def set_weights(self, weights: list[np.ndarray]) -> None:
        keras_models.set_weights(weights, self.model, self.preprocess)

    @property
    def _model(self) -> Convention:
        if not self._convention.inputs and getattr(self.model, "inputs", None):  # The model has been built since.
            self._convention = convention(self.model)
        return self._convention

    @property
    def _model_spec(self) -> tf.TensorSpec | None:
        names = self.input_names
        return self._model.inputs.get(self.input or (names[0] if len(names) == 1 else ""))

    @property
    def _preprocess_spec(self) -> tf.TensorSpec | None:
        return next(iter(self._preprocess.inputs.values()), None) if self._preprocess else None

    @property
    def _is_stock(self) -> bool:
        integers = any(spec is not None and spec.dtype.is_integer for spec in (self._model_spec, self._preprocess_spec))
        parts = [part for part in (self.model, self.preprocess) if part is not None]
        return not integers and all(map(keras_models.is_stock, parts))

    def _run(self, x: tf.Tensor, others: Others) -> Outputs:
        x, others = self._defense(tf.convert_to_tensor(x)), _tensors(others)
        if self._to_argument:
            results = self._python_call(x, others) if tf.executing_eagerly() else self._call_from_graph(x, others)
        elif self._batch_size:
            results = in_batches(self._trace(*_specs((x, others), self._batch_size)), (x, others))
        elif tf.executing_eagerly() or self._is_stock or keras_internals.in_stateless_scope():
            results = self._compute(x, others)
        else:
            trace = self._trace(*tf.nest.map_structure(lambda part: tf.TensorSpec(part.shape, part.dtype), (x, others)))
            # Copies of a `py_function` would share one record of the forward pass, so such a model is not inlined.
            results = (
                self._compute(x, others) if operations.calls_python(trace) else inlining.inline(trace, (x, others))
            )
        if self._output_shapes is None or tf.executing_eagerly():
            return results
        return tf.nest.map_structure(tf.ensure_shape, results, self._output_shapes)

    def _compute(self, x: Any, others: Others) -> Outputs:
        return self._predict(x if self._preprocess is None else self._preprocess(x), others)

    def _predict(self, x: Any, others: Others) -> Outputs:
        answers = self._model(x, self.input, others)
        named = answers.get(self.output or next(iter(answers), "")) if isinstance(answers, Mapping) else None
        chosen = answers if named is None or (self.output is None and len(answers) > 1) else named
        self._returns_labels = outputs.are_labels(chosen)
        if self._returns_labels and self.label_width:
            return outputs.scores_for_labels(chosen, self.label_width)
        return outputs.read(answers, self.output, self.output_names)

    def _trace(self, x: tf.TensorSpec, others: Mapping[str, tf.TensorSpec]) -> Any:
        """A concrete function of the model. Only a snapshot reuses it outside the graph being built."""
        if tf.executing_eagerly() and not self._is_snapshot:
            return Tracer(self._compute).trace(x, others)
        lifetime = Victim if self._is_snapshot else operations.outermost_graph()
        return self._tracers.setdefault(lifetime, Tracer(self._compute)).trace(x, others)

    def _python_call(self, x: Any, others: Others) -> Outputs:
        assert self._to_argument
        self.python_calls += len(x)
        if self._preprocess is not None:
            x = self._preprocess(self._to_argument(x))
        return self._predict(*tf.nest.map_structure(self._to_argument, (x, others)))

    def _first_python_call(self, x: tf.Tensor, others: Others) -> Outputs:
        self._to_argument = np.array
        try:
            return self._python_call(x, others)
        except AttributeError as error:
            if "numpy.ndarray" not in str(error):
                raise
        self._to_argument = tf.convert_to_tensor  # The model wants tensors, as it does if it calls `x.numpy()`.
        return self._python_call(x, others)

    def _call_from_graph(self, x: tf.Tensor, others: Others) -> Outputs:
        def call(x: np.ndarray, *rest: np.ndarray) -> list[np.ndarray]:
            try:
                results = self._python_call(x, dict(zip(others, rest, strict=True)))
            except Exception as error:
                self._failure[:] = [error]
                raise
            return [part.numpy() for part in tf.nest.flatten(results)]

        dtypes = [tf.float32] * len(tf.nest.flatten(self._output_shapes))
        results = tf.numpy_function(call, [x, *others.values()], dtypes)
        return tf.nest.pack_sequence_as(self._output_shapes, tf.nest.flatten(results))


def _tensors(values: Others) -> dict[str, tf.Tensor]:
    return {name: tf.convert_to_tensor(value) for name, value in values.items()}


def _specs(tensors: Any, batch_size: int | None) -> Any:
    return tf.nest.map_structure(lambda part: tf.TensorSpec([batch_size, *part.shape[1:]], part.dtype), tensors)


def _example_shape(spec: tf.TensorSpec | None) -> tuple[int | None, ...] | None:
    return None if spec is None or spec.shape.rank is None else tuple(spec.shape[1:])
