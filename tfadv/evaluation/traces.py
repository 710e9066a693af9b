"""Keeps the traces of the model that was evaluated last, so that evaluating it again costs no tracing."""

from collections.abc import Callable
from typing import Any

from tfadv.victims.victim import Victim

_MOST = 16


def are_ours(*parts: Any) -> bool:
    """Whether these attacks and tasks are our own, whose configs hold all that their traces depend on."""
    return all(type(part).__module__.startswith("tfadv.") for part in parts)


class Traces:
    """Only a model of Keras's own layers shares its traces.

    They read its current weights, and its config says the rest. A function could depend on anything.
    """

    _last: tuple[Any, dict[str, Any]] = None, {}

    def __init__(self, victim: Victim, *, share: bool) -> None:
        self._known: dict[str, Any] = {}
        if share and (architecture := victim.architecture()) is not None:
            identity = victim.model, victim.preprocess, architecture
            if Traces._last[0] == identity and len(Traces._last[1]) < _MOST:
                self._known = Traces._last[1]
            Traces._last = identity, self._known

    def get[Traced](self, key: Any, make: Callable[[], Traced]) -> Traced:
        if (text := repr(key)) not in self._known:
            self._known[text] = make()
        return self._known[text]
