"""A task holds all that is known about one kind of model: its outputs, labels, metrics, loss and Houdini terms."""

from typing import Any

from tfadv.core.arguments import restore
from tfadv.tasks.base import Task, Terms
from tfadv.tasks.classification import Classification, not_a_classifier
from tfadv.tasks.detection import Detection
from tfadv.tasks.embedding import Embedding
from tfadv.tasks.pose import Pose
from tfadv.tasks.regression import Regression
from tfadv.tasks.segmentation import Segmentation
from tfadv.tasks.speech import Speech
from tfadv.victims.keras_models import apparent_purpose

__all__ = ["Classification", "Detection", "Embedding", "Pose", "Regression", "Segmentation", "Speech", "Task", "Terms"]

KINDS: dict[Any, Any] = {
    task.kind: task for task in (Classification, Segmentation, Pose, Detection, Speech, Regression, Embedding)
}
_NEEDS_SETTINGS = {"pose": "Pose(head=(joint, joint))", "speech": "Speech(vocabulary)"}


def resolve(task: object, model: Any = None) -> Task:
    """Reads a `task` argument: a task, its saved config, or `None` if `model` may be a classifier."""
    if task is None and (purpose := apparent_purpose(model)):
        raise ValueError(not_a_classifier(f"The model looks like {purpose}"))
    task = restore(task) or Classification()
    if not isinstance(task, Task):
        raise TypeError(f"task must be an instance such as tfadv.tasks.Segmentation(), not {task!r}.")
    return task


def for_data(kind: str) -> Task:
    """The task for data files of this kind, if it needs no settings."""
    if kind in _NEEDS_SETTINGS:
        raise ValueError(f"This is {kind} data. Give task=tfadv.tasks.{_NEEDS_SETTINGS[kind]}.")
    return KINDS[kind]()
