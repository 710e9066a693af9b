"""A task holds all that is known about one kind of model: its outputs, labels, metrics, loss and Houdini terms."""

from tfadv.tasks.base import Task, Terms
from tfadv.tasks.classification import Classification
from tfadv.tasks.pose import Pose
from tfadv.tasks.segmentation import Segmentation
from tfadv.tasks.speech import Speech

__all__ = ["Classification", "Pose", "Segmentation", "Speech", "Task", "Terms"]
