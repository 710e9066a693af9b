"""An attack as plain data: for reports, and to tell whether stored results are its own."""

from typing import Any

import numpy as np

from tfadv.attacks.base import Attack
from tfadv.tasks import Task
from tfadv.threats import Threat
from tfadv.victims.victim import Victim

_KERAS = ("name", "dtype", "trainable")


def settings(part: Any, *, names: bool = True) -> Any:
    """The config of an attack, a task or a threat, in JSON's types. An infinite end of a range becomes `None`.

    Without `names`, models and functions are left unnamed, since Keras numbers its names anew in each process.
    """
    if isinstance(part, Attack | Task | Threat):
        config = {key: settings(value, names=names) for key, value in part.get_config().items() if key not in _KERAS}
        return {"kind": type(part).__name__, **config}
    if isinstance(part, list | tuple | np.ndarray):
        return [settings(item, names=names) for item in part]
    part = part.item() if isinstance(part, np.generic) else part
    if part is None or isinstance(part, str | int | float):
        return None if part in (np.inf, -np.inf) else part
    return (Victim(part).name if callable(part) else type(part).__name__) if names else "object"
