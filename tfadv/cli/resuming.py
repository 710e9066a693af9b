"""How `tfadv attack` tells that a folder's results are those of the attack and the model that it has now."""

import argparse
import dataclasses
import hashlib
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfadv.attacks import description
from tfadv.attacks.base import Attack
from tfadv.attacks.nrdm import NRDM
from tfadv.attacks.nrdm_presets import Recipe
from tfadv.engine.tracing import Graph
from tfadv.io import images
from tfadv.io.result_folder import AttackedImages, same_answers, stored_settings

_ASKED = 64  # The model is asked again about this many results, evenly spread.
_REDONE = 3  # Results without stored answers are checked by making this many of them again.
_SUMMARY_SIZE = 8
# A folder may have been begun when these presets had other settings. These are the features and steps that they had.
_EARLIER_PRESETS = {"default": ("conv3_3", 10), "strong": (["conv3_3", "conv4_2", "conv5_1"], 60)}


def settings(attack: Attack, file: str | None) -> dict[str, Any]:
    """All that decides a result, apart from the input and the model under attack. `file` is the attack's own."""
    config = description.settings(attack, names=False)
    arrays: dict[str, np.ndarray] = {}
    if attack.victim is None and not attack.weights:
        attack.save_own_variables(arrays)
    weights = b"".join(array.tobytes() for array in (*arrays.values(), *attack.get_weights()))
    return {
        "attack": config.pop("kind").lower(),
        **config,
        "weights": None if attack.victim else hashlib.sha256(weights).hexdigest(),
        "file": file and hashlib.sha256(Path(file).read_bytes()).hexdigest(),
    }


def as_begun(attack: Attack, args: argparse.Namespace) -> Attack:
    """The attack or, if an earlier form of its NRDM preset began the folder, that form."""
    is_nrdm = (args.attack or "nrdm").lower() == "nrdm" and not args.model
    earlier = _EARLIER_PRESETS.get(args.preset or "default")
    if not is_nrdm or earlier is None or (content := stored_settings(args.out)) is None:
        return attack
    (features, steps), (_, stored) = earlier, content
    if stored.get("file") or stored.get("features") != features or not isinstance(stored.get("channel_weights"), list):
        return attack
    print("Going on with the NRDM settings that began this folder. Another --out gets today's.", file=sys.stderr)
    recipe = {field.name: stored[field.name] for field in dataclasses.fields(Recipe) if field.name in stored}
    own: dict[str, Any] = {"epsilon": attack.epsilon, "value_range": attack.value_range, "seed": attack.seed}
    return NRDM.from_config(
        {**recipe, **own, "features": features, "steps": args.steps or steps, "weights": args.weights}
    )


class ModelAnswers:
    """Summarises what the attack's model answers to an image and to its negative, in a few random sums."""

    def __init__(self, attack: Attack) -> None:
        self._victim = attack.victim
        self._graph = Graph(self._summarise)

    def __call__(self, pixels: np.ndarray) -> np.ndarray | None:
        return None if self._victim is None else self._graph(tf.constant(np.array([pixels, 255 - pixels], "f"))).numpy()

    def check(self, folder: AttackedImages, redo: Callable[[Path], np.ndarray | None]) -> None:
        """Refuses a folder that another model filled. `redo` attacks a result's input again, if this run has it."""
        if self._victim is None:
            return
        results = folder.results()
        stored = {path: answers for path in results if (answers := folder.stored_answers(path)) is not None}
        if stored or not results:
            same = all(self._still_gives(stored[path], path) for path in list(stored)[:: 1 + len(stored) // _ASKED])
        else:
            # Another processor may flip the sign of a few gradients, so not every pixel must be equal.
            again = itertools.islice(((path, new) for path in results if (new := redo(path)) is not None), _REDONE)
            shares = [np.mean(images.read_image(path).pixels == new) for path, new in again]
            same = bool(shares) and min(shares) > 0.95
        if not same:
            raise ValueError(f"{folder.path} holds results that this model did not give. Choose another --out.")

    def _still_gives(self, stored: np.ndarray, result: Path) -> bool:
        pixels = images.read_image(result).pixels
        now: Any = self(pixels)
        # A random model may differ from its stored answers by as much as it differs from itself.
        return same_answers(stored, now) or bool(np.abs(stored - now).max() < 8 * np.abs(self(pixels) - now).max())

    def _summarise(self, x: tf.Tensor) -> tf.Tensor:
        assert self._victim
        values = tf.concat([tf.reshape(part, [-1]) for part in tf.nest.flatten(self._victim(x))], 0)
        weights = tf.random.stateless_normal(tf.stack([_SUMMARY_SIZE, tf.size(values)]), (0, 0))
        return tf.linalg.matvec(weights, tf.where(tf.math.is_finite(values), values, 0.0))
