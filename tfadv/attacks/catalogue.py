"""Attacks by the names that commands and `evaluate` take."""

from typing import Any

from tfadv.attacks.apgd import APGD, Square
from tfadv.attacks.base import Attack
from tfadv.attacks.fff import FFF
from tfadv.attacks.fgsm import DIM, FGSM, IFGSM, MIFGSM, RFGSM, TAP
from tfadv.attacks.houdini import Houdini
from tfadv.attacks.noise import Noise
from tfadv.attacks.nrdm import NRDM
from tfadv.attacks.pgd import EOT, PGD
from tfadv.tasks import Task

_KINDS: dict[str, Any] = {
    kind.__name__.lower(): kind
    for kind in (NRDM, Houdini, PGD, APGD, Square, FGSM, RFGSM, IFGSM, MIFGSM, DIM, TAP, FFF, EOT, Noise)
}


def build(name: str, model: Any, task: Task | None, **settings: Any) -> Attack:
    """Makes the attack of that name, in any letter case and with or without hyphens. NRDM and noise need no model."""
    kind: Any = _KINDS.get(name.lower().replace("-", ""))
    if kind is None:
        raise ValueError(f"There is no attack named {name!r}. Choose from: {', '.join(_KINDS)}.")
    if kind == NRDM and task is not None and task.spatial_labels:  # Such a model sees a large image's detail.
        settings.setdefault("preset", "dense")
    if kind in (NRDM, Noise):
        return kind(**settings)
    if model is None:
        raise ValueError(f"The attack {name} needs a model: give --model.")
    return kind(model, **settings) if kind is FFF else kind(model, task, **settings)
