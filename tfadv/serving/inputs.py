"""What a request to an export holds: each input's name, shape and dtype, and an example."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfadv.engine.tracing import Graph
from tfadv.serving.interface import Exportable
from tfadv.tasks import Task
from tfadv.threats import ranges
from tfadv.victims.victim import Victim

KEYWORDS = ("labels", "target", "lengths", "level", "region")
_TAKEN = ("images", "audio", "image_bytes", "epsilon", "seed", *KEYWORDS)
_SIDE, _SAMPLES = 224, 16000  # The example has these sizes along axes that may have any length.

type Shape = Sequence[int | None]


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The inputs of the default signature.

    Attributes:
        attacked: the name of the input that gets changed.
        specs: all inputs, each with a batch axis of any length.
        example: a batch of one.
    """

    attacked: str
    specs: dict[str, tf.TensorSpec]
    example: dict[str, tf.Tensor]


def describe(attack: Exportable, input_signature: Any, keywords: Sequence[str] | None) -> Inputs:
    """The inputs of an export, from `Attack.export`'s arguments and what the attack knows of its model."""
    speech = attack.task is not None and attack.task.audio
    attacked, keywords = "audio" if speech else "images", _keywords(attack, keywords, speech)
    others = _other_inputs(attack)
    given = _given(input_signature, [attacked, *keywords, *others])
    specs: dict[str, tf.TensorSpec] = {}
    example: dict[str, tf.Tensor] = {}

    def add(name: str, usual: tf.TensorSpec | None, value: Any = None) -> None:
        if (spec := given.get(name, usual)) is None:
            raise ValueError(
                f"The shape of {name} is not known. Pass input_signature={{{name!r}: tf.TensorSpec(...)}}."
            )
        specs[name], example[name] = tf.TensorSpec([None, *spec.shape[1:]], spec.dtype, name), _fitted(value, spec)

    shape = given[attacked].shape[1:] if attacked in given else attack.input_shape()
    noise = _noise(attack, [size or (_SAMPLES if speech else _SIDE) for size in shape])
    add(attacked, tf.TensorSpec([None, *shape]), noise)
    for name, spec in others.items():
        add(name, spec)
    attack.check_shape(example[attacked])
    if attack.victim and attack.task:
        answer = _answer(attack.victim, attack.task, example[attacked], {name: example[name] for name in others})
    for name in keywords:
        if name == "lengths":
            add(name, tf.TensorSpec([None], tf.int32), tf.constant(noise.shape[1:2]))
        elif name == "level":
            add(name, tf.TensorSpec([None]))
        elif name == "region":
            add(name, tf.TensorSpec([None, *(shape[:-1] if len(shape) > 2 else shape)]))
        elif attack.task:
            add(name, attack.task.label_spec(answer), answer)
    return Inputs(attacked, specs, example)


def _keywords(attack: Exportable, keywords: Sequence[str] | None, speech: bool) -> Sequence[str]:
    labelled = "labels" in attack.keywords
    if keywords is None:
        return ("labels", "lengths") if speech else ("labels",) if labelled else ()
    keywords = [keywords] if isinstance(keywords, str) else keywords
    allowed = tuple(name for name in KEYWORDS if name in attack.keywords)
    if not set(keywords) <= set(allowed) or {"labels", "target"} <= set(keywords):
        choice = f"{allowed}, without both labels and target" if labelled else allowed
        raise ValueError(f"keywords for {type(attack).__name__} must be among {choice}, not {keywords!r}.")
    return keywords


def _other_inputs(attack: Exportable) -> dict[str, tf.TensorSpec | None]:
    others = attack.victim.other_inputs if attack.victim else {}
    if clashes := [name for name in others if name in _TAKEN]:
        raise ValueError(f"The model has an input named {clashes[0]!r}, and so has the export. Rename the model's.")
    return others


def _given(input_signature: Any, names: list[str]) -> dict[str, tf.TensorSpec]:
    """Reads Keras's kinds of spec."""
    specs = tf.nest.flatten(input_signature) if input_signature is not None else []
    holder = input_signature[0] if isinstance(input_signature, list | tuple) and specs else input_signature
    named = holder if isinstance(holder, Mapping) else dict(zip(names, specs, strict=False))
    if len(named) != len(specs) or not set(named) <= set(names):
        raise ValueError(f"input_signature must be a list or a dict of specs for {names}, not {input_signature!r}.")
    given = {}
    for name, spec in named.items():
        if not hasattr(spec, "dtype") or (tf.TensorShape(spec.shape).rank or 0) < (2 if name == names[0] else 1):
            raise ValueError(f"The spec of {name} needs a dtype and a shape that starts with the batch, not {spec!r}.")
        given[name] = tf.TensorSpec(spec.shape, spec.dtype or tf.float32)
    return given


def _noise(attack: Exportable, shape: list[int]) -> tf.Tensor:
    low, high = ranges.for_scaling(attack.value_range, np.array([0, 1]))
    return tf.constant(low + (high - low) * np.random.default_rng(0).uniform(0.25, 0.75, [1, *shape]), tf.float32)


def _answer(victim: Victim, task: Task, x: tf.Tensor, others: dict[str, tf.Tensor]) -> tf.Tensor:
    """The model's own prediction, which shows what labels look like."""
    victim.prepare(x, others)
    if victim.reveals != "gradients":
        raise ValueError("The model leaves TensorFlow, and a server cannot call Python.")
    predict = Graph(lambda x: task.predict(task.run(victim.bind(others), x)))
    return predict(tf.cast(x, tf.float32))


def _fitted(value: tf.Tensor | None, spec: tf.TensorSpec) -> tf.Tensor:
    """Brings `value` to the spec's dtype and length of rows. If there is none that can, returns ones."""
    if value is None or value.shape.rank != spec.shape.rank or (value.dtype == tf.string) != (spec.dtype == tf.string):
        return tf.ones([1, *(size or 1 for size in spec.shape[1:])], spec.dtype)
    if spec.shape.rank > 1 and spec.shape[-1]:
        value = tf.pad(value, [[0, 0]] * (spec.shape.rank - 1) + [[0, spec.shape[-1]]])[..., : spec.shape[-1]]
    return tf.cast(value, spec.dtype)
