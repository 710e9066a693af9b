"""Copies a traced function's operations into the graph being built, with those of the functions that it calls.

A call is one opaque operation. Laid flat, a final softmax can be undone, and a cut in the gradient can be found.
"""

import collections
import functools
from collections.abc import MutableMapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import func_graph, ops
from tensorflow.python.ops import handle_data_util, resource_variable_ops

from tfadv.engine.gradients import functions_of

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_OF_THE_OLD_GRAPH = ("_class", "_output_shapes", "_acd_function_control_output", "_has_manual_control_dependencies")
_INTEGER_INPUT = "tfadv_integer_input"

type Copies = MutableMapping[Any, Any]  # From an operation, or a tensor's reference, to its copy.


def inline(function: Any, arguments: Any) -> Any:
    """Returns what the concrete `function` would. Its variables stay live, and tapes see every operation."""
    for variable in function.graph.variables:
        resource_variable_ops.variable_accessed(variable)
    outputs = _copy_graph(function.graph, [*tf.nest.flatten(arguments), *function.captured_inputs], {})
    return tf.nest.pack_sequence_as(function.structured_outputs, outputs)


def to_integers(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Rounds a model's input. Where inlined operations cast it back to floats, the gradient passes through."""
    rounded = tf.stop_gradient(tf.clip_by_value(tf.round(x), float(dtype.min), float(dtype.max)))
    return tf.cast(rounded + (x - tf.stop_gradient(x)), dtype, name=_INTEGER_INPUT)


def _copy_graph(graph: Any, inputs: Sequence[tf.Tensor], outer: Copies) -> list[tf.Tensor]:
    copies: Copies = collections.ChainMap({}, outer)
    copies.update((old.ref(), new) for old, new in zip(graph.inputs, inputs, strict=True))
    for op in graph.get_operations():
        if not (op.outputs and op.outputs[0].ref() in copies.maps[0]):  # type: ignore[attr-defined]
            outputs = _evaluate(op, [copies[tensor.ref()] for tensor in op.inputs], copies)
            copies.update((old.ref(), new) for old, new in zip(op.outputs, outputs, strict=False))
    return [copies[tensor.ref()] for tensor in graph.outputs]


def _evaluate(op: tf.Operation, inputs: list[tf.Tensor], copies: Copies) -> Sequence[tf.Tensor]:
    if op.type in _CALLS:
        (body,) = (function.graph for function in functions_of(op))
        if not any(inner.type.startswith("Xla") for inner in body.get_operations()):  # These need their compiled call.
            return _copy_graph(body, inputs, copies)
    if op.type == "Cast" and op.outputs[0].dtype.is_floating and tf.is_symbolic_tensor(inputs[0]):
        source = inputs[0].op
        while source.type == "Identity":
            source = source.inputs[0].op
        if source.type == "Cast" and _INTEGER_INPUT in source.name:
            return [tf.cast(source.inputs[0], op.outputs[0].dtype)]
    return _copy_op(op, inputs, copies).outputs


def _copy_op(op: tf.Operation, inputs: list[tf.Tensor], copies: Copies) -> tf.Operation:
    graph = tf.compat.v1.get_default_graph()
    attributes = {name: value for name, value in op.node_def.attr.items() if name not in _OF_THE_OLD_GRAPH}
    if "seed2" in attributes and (attributes["seed"].i or attributes["seed2"].i):
        attributes["seed2"].i += graph.version  # Two copies must not draw the same numbers.
    for function in functions_of(op):
        graph._add_function_recursive(function)
    with tf.control_dependencies([copies[before] for before in op.control_inputs if before in copies]):
        dtypes = [tensor.dtype for tensor in op.outputs]
        copies[op] = copy = graph._create_op_internal(op.type, inputs, dtypes, name=op.name, attrs=attributes)
    copy._gradient_function = op._gradient_function
    for old, new in zip(op.outputs, copy.outputs, strict=True):
        new.set_shape(old.shape)
        handle_data_util.copy_handle_data(old, new)
    if "_gradient_op_type" in attributes and op.type not in _CALLS:
        copy._gradient_function = functools.partial(_custom_gradient, op, copies)
    record.record_operation(op.type, copy.outputs, list(copy.inputs), functools.partial(_gradient, copy))
    return copy


def _gradient(op: tf.Operation, *upstream: Any) -> list[Any]:
    function = ops.get_gradient_function(op)
    return tf.nest.flatten(function(op, *upstream)) if function else [None] * len(op.inputs)


def _custom_gradient(op: tf.Operation, copies: Copies, _: tf.Operation, *upstream: Any) -> list[Any]:
    """A custom gradient holds tensors of the original graph. It is traced there, and then copied too."""
    upstream = tuple(None if part is None else tf.convert_to_tensor(part) for part in upstream)
    graph = func_graph.func_graph_from_py_func("backward", functools.partial(_gradient, op), upstream, {})
    held = [copies.get(tensor.ref(), tensor) for tensor in graph.external_captures]
    outputs = iter(_copy_graph(graph, [*(part for part in upstream if part is not None), *held], copies))
    return [None if part is None else next(outputs) for part in graph.structured_outputs]
