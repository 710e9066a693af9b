"""The interface of a task."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import tensorflow as tf

from tfadv.tasks import choices
from tfadv.tasks.drawing import Names
from tfadv.tasks.intervals import bootstrap
from tfadv.threats.images import Warp
from tfadv.victims.graph.logits import Model

# These are values of `Task.relative_sigma`. Where many units compete, a narrow one keeps to those that can be won.
WIDE_SIGMA, NARROW_SIGMA = (1.0, 0.3), (0.35, 0.07)


class Terms(NamedTuple):
    """An example's Houdini terms: one for each pixel, joint, frame or other unit that the metric counts.

    Attributes:
        gap: `(batch, units)`, the score of the best wrong answer less that of the right one. Positive means wrong.
        loss: `(batch, units)`, what the metric loses if that unit goes wrong; 0 for a unit that does not count.
    """

    gap: tf.Tensor
    loss: tf.Tensor


class Task(abc.ABC):
    """Subclass this as a frozen dataclass, with TensorFlow operations in every method that takes tensors.

    `outputs` is always what `run` returned, and `labels` what `read_labels` returned. An `answer` is one example's
    label as the user gave it, or one row of `predict`, in NumPy.

    Attributes:
        stops_early: promises that `read_labels` returns only dense tensors with the batch first, so that finished
            examples can be dropped from a batch.
        on_request: the metrics that a report holds only if they are asked for or attacked.
        kind: the layout of data files that the task reads, as `tfadv.data` names it.
        spatial_labels: whether labels refer to places in an image, which must then not move under them.
        pixel_outputs: whether outputs count in input pixels, so that the input must not be resized on its way in.
        audio: whether inputs are clips, whose labels are text, and which end in zeros if they are padded.
        two_sided: whether a graded metric gets worse on both sides of the truth. Attacks then try the opposite `leads`.
        softness: the Houdini layer's first gradients smooth each ReLU over this share of its layer's scale.
    """

    higher_is_better: ClassVar[bool] = True
    stops_early: ClassVar[bool] = False
    on_request: ClassVar[tuple[str, ...]] = ()
    kind: ClassVar[str | None] = None
    spatial_labels: ClassVar[bool] = True
    pixel_outputs: ClassVar[bool] = False
    audio: ClassVar[bool] = False
    two_sided: ClassVar[bool] = False
    softness: ClassVar[float] = 0.0

    @property
    def picks_one_class(self) -> bool:
        """Whether outputs are logits `(batch, 1, classes)`, and an example is simply right or wrong."""
        return False

    @property
    def is_right_or_wrong(self) -> bool:
        """Whether an example's metric is 1 or 0, as `leads` decides. Any other metric is called graded."""
        return self.picks_one_class

    @property
    def tries_noise_as_constant(self) -> bool:
        """Whether the model's answer to noise is a baseline. A classifier's best one follows from the labels."""
        return not self.picks_one_class

    @property
    def relative_sigma(self) -> tuple[float, float]:
        """Houdini's sigma on the first step and on the last, as shares of the gaps that are yet to close."""
        return WIDE_SIGMA

    @property
    def total_failure(self) -> float | None:
        """The metric of an example that is wholly wrong; `None` for an error that has no such value."""
        return 0.0 if self.higher_is_better else None

    @property
    def unit(self) -> str:
        """`"%"` for a metric that is a fraction. Any other text, such as `" m"`, follows the value in a report."""
        return "" if self.total_failure is None else "%"

    def run(self, model: Model, x: tf.Tensor | None) -> Any:
        """Calls the model, and brings its outputs into the form that the other methods take."""
        return model(x)

    def read_labels(self, labels: tf.Tensor, outputs: Any) -> Any:
        """Checks users' labels, and brings them into one form."""
        return tf.reshape(tf.cast(labels, tf.float32), tf.shape(outputs))

    def labels_need_outputs(self, outputs: Any) -> bool:
        """False if `read_labels` needs only the shape of such outputs, which spares an attack one run of the model."""
        return True

    def check_label(self, label: Any) -> Any:
        """One example's label from a data set, as NumPy or bytes."""
        if isinstance(label, str | bytes):
            raise ValueError(f"The label {label!r} is text. Give class indices, or a Speech task for transcripts.")
        return np.asarray(label)

    def label_shape(self, label: Any) -> tuple[int, ...]:
        """What the labels of a batch must have in common for `stack_labels`."""
        return np.shape(label)

    def stack_labels(self, labels: list[Any]) -> tf.Tensor:
        """Makes a batch of what `check_label` returned."""
        return tf.convert_to_tensor(labels if self.audio else np.stack(labels))

    def move_labels(self, labels: tf.Tensor, warp: Warp) -> tf.Tensor:
        """Users' labels, in the same shape and dtype, for images that `threats.Spatial` has moved."""
        raise ValueError(
            f"{type(self).__name__} must define move_labels for this threat, or set spatial_labels = False."
        )

    def label_spec(self, answers: tf.Tensor) -> tf.TensorSpec:
        """The labels that an export takes, given a batch from `predict`."""
        return tf.TensorSpec(answers.shape, answers.dtype)

    @abc.abstractmethod
    def predict(self, outputs: Any) -> tf.Tensor:
        """The model's answers, as labels that `read_labels` accepts."""

    @abc.abstractmethod
    def statistics(self, outputs: Any, labels: Any) -> tf.Tensor:
        """A row for each example, of one shape at any batch and input size. By default `(batch, 2)`: right, and all."""

    def metrics(self, statistics: tf.Tensor) -> dict[str, tf.Tensor]:
        """Turns statistics into metrics, the attacked one first. NaN stands for an example with nothing to score."""
        return {"accuracy": statistics[..., 0] / statistics[..., 1]}

    def example_metrics(self, statistics: tf.Tensor) -> dict[str, tf.Tensor]:
        """The same for single examples, where that needs another definition."""
        return self.metrics(statistics)

    def pool(self, statistics: np.ndarray) -> dict[str, float]:
        """The metrics of all examples together, from their stacked rows. By default the rows are added up."""
        total = tf.constant(np.sum(statistics, 0, dtype=np.float64))
        return {name: float(value) for name, value in self.metrics(total).items()}

    def intervals(self, statistics: np.ndarray) -> dict[str, tuple[float, float]]:
        """Each metric's 95% interval over the choice of examples. By default it comes from a bootstrap."""
        return bootstrap(self, statistics, adds_up=type(self).pool is Task.pool)

    def constant_answer(self, statistics: np.ndarray) -> float | None:
        """The attacked metric of the best answer that ignores the input, as far as the statistics tell it."""
        return self.total_failure

    def class_count(self, statistics: np.ndarray) -> int | None:
        """The number of the model's classes, if a fair sample should hold about all of them."""
        return None

    def per_class(self, statistics: np.ndarray) -> dict[int, float]:
        """The metric of each class that has something to score, from the examples' stacked rows."""
        return {}

    def draw(self, image: np.ndarray, answer: Any, names: Names = None) -> np.ndarray:
        """Shows an answer on a uint8 image `(height, width, 3)`, which is left as it is."""
        return image

    def caption(self, answer: Any, names: Names = None) -> str:
        """An answer in a few words."""
        if isinstance(answer, str | bytes):
            return answer.decode(errors="replace") if isinstance(answer, bytes) else str(answer)
        return np.array2string(np.ravel(answer), precision=3, threshold=8, separator=", ")

    @abc.abstractmethod
    def loss(self, outputs: Any, labels: Any) -> tf.Tensor:
        """Each example's usual training loss, which PGD ascends."""

    def steady_loss(self, outputs: Any, labels: Any) -> tf.Tensor:
        """A rising function of the loss that can be compared from one step to the next, which APGD ascends."""
        return self.loss(outputs, labels)

    def margin(self, outputs: Any, labels: Any) -> tf.Tensor:
        """A smooth measure that rises as an example nears failure. Square ascends it, and the checks compare it."""
        return self.loss(outputs, labels)

    def leads(self, outputs: Any, labels: Any) -> tf.Tensor:
        """`(batch, rivals)`, if `is_right_or_wrong`. An example is wrong once one of its rivals leads by over 0.

        If `two_sided`, they are signed errors in pairs of opposites, and `choices.IMPOSSIBLE` fills unused places.
        """
        if not self.picks_one_class:
            raise NotImplementedError(f"{type(self).__name__} sets is_right_or_wrong, so it must define leads.")
        right, wrong = choices.split(outputs, labels)
        return wrong[:, 0] - right

    def for_metric(self, name: str) -> "Task | None":
        """The same task with this metric as the attacked one, or `None` if it cannot attack that metric."""
        try:
            return dataclasses.replace(self, metric=name) if hasattr(self, "metric") else None  # type: ignore[type-var]
        except (TypeError, ValueError):
            return None

    def reporting(self, names: Sequence[str]) -> "Task":
        """The same task, with those of these metrics that it computes only when they are wanted."""
        return self

    def for_target(self) -> "Task":
        """The task whose metric tells how near an answer is to a target."""
        return self

    def example_weights(self, outputs: Any, labels: Any) -> tf.Tensor | float:
        """What each example of a batch counts in `HoudiniLoss`. Their mean is 1."""
        return 1.0

    @abc.abstractmethod
    def terms(self, outputs: Any, labels: Any, targeted: bool) -> Terms:
        """The Houdini terms. If `targeted`, the labels are the target, and the attack will make the gaps negative."""

    def grid(self, rank: int, value_range: tuple[Any, Any]) -> float | None:
        """The spacing of the values in which float inputs of this rank and range get saved, if there is one."""
        return None

    def get_config(self) -> dict[str, Any]:
        """The settings that are saved with an attack. By default, the dataclass's fields."""
        return dataclasses.asdict(self) if dataclasses.is_dataclass(self) else {}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Rebuilds a task from `get_config`."""
        return cls(**config)


def attacked_first(metrics: dict[str, Any], name: str) -> dict[str, Any]:
    """The same metrics, starting with `name`."""
    return {name: metrics[name], **metrics}


def without_defaults(task: Any, *names: str) -> dict[str, Any]:
    """The task's fields, less those named ones that have their defaults. Stored results are told by their settings."""
    defaults = {field.name: field.default for field in dataclasses.fields(task) if field.name in names}
    return {name: value for name, value in dataclasses.asdict(task).items() if (name, value) not in defaults.items()}


def resized_like(outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Brings maps `(batch, height, width, channels)` to the labels' height and width bilinearly."""
    if outputs.shape[1:3].is_fully_defined() and outputs.shape[1:3] == labels.shape[1:3]:
        return outputs
    return tf.image.resize(outputs, tf.shape(labels)[1:3])


def shares(parts: np.ndarray, wholes: np.ndarray) -> dict[int, float]:
    """Divides class by class, and leaves out the classes whose whole is 0."""
    return {int(index): float(parts[index] / wholes[index]) for index in np.flatnonzero(wholes)}


def check_metric(name: str, choices: tuple[str, ...]) -> None:
    if name not in choices:
        raise ValueError(f"metric must be one of {', '.join(choices)}, not {name!r}.")
