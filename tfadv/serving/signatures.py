"""The functions that an export offers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfadv.core.tensors import require
from tfadv.engine import hardware
from tfadv.serving import encoded
from tfadv.serving.inputs import KEYWORDS, Inputs
from tfadv.serving.interface import Exportable
from tfadv.victims.graph.operations import after_checks

DEFAULT, ENCODED, PER_EXAMPLE = "serving_default", "encoded", "per_example"

type Request = dict[str, tf.Tensor]


class Signature(NamedTuple):
    """A concrete function, and a request to warm it up with."""

    function: Any
    warm_up: Request | None  # It is `None` if every request would be refused.


def trace(attack: Exportable, inputs: Inputs, xla: bool) -> dict[str, Signature]:
    """The export's signatures by name."""
    attack, spec = attack.copy_for_export(), inputs.specs[inputs.attacked]

    def run(x: tf.Tensor, rest: Request) -> tf.Tensor:
        keywords = {name: part for name, part in rest.items() if name in (*KEYWORDS, "epsilon", "seed")}
        if others := {name: part for name, part in rest.items() if name not in keywords}:
            assert attack.victim
            return attack({attack.victim.input: x, **others}, **keywords)[attack.victim.input]
        return attack(x, **keywords)

    def on_tensors(x: tf.Tensor, rest: Request) -> Request:
        return {"adversarial": run(x, rest)}

    def on_files(files: tf.Tensor, rest: Request) -> Request:
        def on_file(row: tf.Tensor) -> tf.Tensor:
            own = {name: part[row][None] for name, part in rest.items()}
            return encoded.attack_file(attack, lambda x: run(x, own), files[row], spec.shape)

        rows = tf.range(tf.size(files))
        return {"adversarial_bytes": tf.map_fn(on_file, rows, fn_output_signature=tf.string, parallel_iterations=1)}

    rest = {name: part for name, part in inputs.specs.items() if name != inputs.attacked}
    rest_example = {name: inputs.example[name] for name in rest}
    own = {"epsilon": tf.constant([attack.threat.epsilon]), "seed": tf.constant([attack.seed], tf.int64)}
    own_specs = {name: tf.TensorSpec([None], part.dtype, name) for name, part in own.items()}
    with hardware.tracing_for(hardware.current() if xla else hardware.Device.SERVER):
        signatures = {
            DEFAULT: Signature(_trace(on_tensors, spec, rest), inputs.example),
            PER_EXAMPLE: Signature(_trace(on_tensors, spec, rest | own_specs), inputs.example | own),
        }
        if inputs.attacked == "images" and encoded.takes_files(attack, spec):
            example = {"image_bytes": encoded.to_file(attack, inputs.example["images"][0])[None], **rest_example}
            function = _trace(on_files, tf.TensorSpec([None], tf.string, "image_bytes"), rest)
            signatures[ENCODED] = Signature(function, example if encoded.changes_files(attack) else None)
    return signatures


def _trace(answer: Callable[[tf.Tensor, Request], Request], first: tf.TensorSpec, rest: dict[str, Any]) -> Any:
    specs = {first.name: first, **rest}

    def serve(**request: tf.Tensor) -> Request:
        # A server passes on tensors of any shape, while the graph takes the declared ones for granted.
        shapes = {name: tf.raw_ops.Shape(input=part) for name, part in request.items()}
        rows = tf.pad(shapes[first.name], [[0, 1]])[0]
        for name, spec in specs.items():
            wanted = np.array([size or -1 for size in spec.shape], np.int32)
            shape = tf.pad(shapes[name], [[0, len(wanted)]])[: len(wanted)]
            fits = (tf.size(shapes[name]) == len(wanted)) & tf.reduce_all((wanted < 0) | (shape == wanted))
            require(fits, f"{name} must have the shape {spec.shape}, but has {{}}.", shapes[name])
            require(shape[0] == rows, f"There are {{}} examples, but {name} has {{}} rows.", rows, shape[0])
        require(shapes[first.name] > 0, f"{first.name} is empty.")
        request = after_checks(request)
        return answer(request.pop(first.name), request)

    return tf.function(serve, autograph=False).get_concrete_function(**specs)
