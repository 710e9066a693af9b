"""What an export needs of an attack."""

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol, Self

import tensorflow as tf

from tfadv.tasks import Task
from tfadv.threats import Threat
from tfadv.victims.victim import Victim


class Exportable(Protocol):
    """The members of `tfadv.attacks.base.Attack` that this package uses."""

    keywords: ClassVar[tuple[str, ...]]
    steps: int
    seed: int

    @property
    def threat(self) -> Threat: ...
    @property
    def value_range(self) -> tuple[Any, Any]: ...
    @property
    def victim(self) -> Victim | None: ...
    @property
    def task(self) -> Task | None: ...
    def input_shape(self) -> Sequence[int | None]: ...
    def check_shape(self, inputs: tf.Tensor) -> None: ...
    def copy_for_export(self) -> Self: ...
    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any: ...
