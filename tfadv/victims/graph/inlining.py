"""Copies a traced function's operations into the graph being built, with those of the functions that it calls.

A call is a single operation that hides its body. Once it is inlined, a final softmax can be undone, a cut in the
gradient can be found, and writes to the model's weights can be left out.
"""

import collections
import functools
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import func_graph, ops
from tensorflow.python.ops import handle_data_util, resource_variable_ops

from tfadv.victims.graph.operations import functions_of

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_OF_THE_OLD_GRAPH = ("_class", "_output_shapes", "_acd_function_control_output", "_has_manual_control_dependencies")
_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
_INTEGER_INPUT = "tfadv_integer_input"

# This maps an operation, or a tensor's reference, to its copy.
type Copies = MutableMapping[Any, Any]


def inline(function: Any, arguments: Any) -> Any:
    """Returns what the concrete `function` would. Its variables stay live, and tapes see every operation."""
    for variable in function.graph.variables:
        resource_variable_ops.variable_accessed(variable)
    outputs = _copy_graph(function.graph, [*tf.nest.flatten(arguments), *function.captured_inputs], {})
    return tf.nest.pack_sequence_as(function.structured_outputs, outputs)


def writes_weights(function: Any) -> bool:
    """Whether a concrete function changes its own weights, as BatchNorm does in training mode."""
    return _holds(function.graph, _is_weight_write)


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
    if _is_weight_write(op):
        return []
    if _is_grouped_convolution(op):  # TensorFlow's own CPU kernels have no gradient for it, and XLA's do.
        names = ("strides", "padding", "data_format", "dilations")
        convolve = functools.partial(getattr(tf.raw_ops, op.type), **{name: op.get_attr(name) for name in names})
        return [tf.function(lambda x, kernel: convolve(input=x, filter=kernel), jit_compile=True)(*inputs)]
    if op.type in _CALLS:
        (body,) = (function.graph for function in functions_of(op))
        if not any(inner.type.startswith("Xla") for inner in body.get_operations()):  # Those run only when compiled.
            return _copy_graph(body, inputs, copies)
    if any(_holds(function.graph, _is_weight_write) for function in functions_of(op)):
        raise ValueError(
            "The model changes its own weights in a loop or a branch. Call its layers with training=False."
        )
    if op.type == "Cast" and op.outputs[0].dtype.is_floating and tf.is_symbolic_tensor(inputs[0]):
        source = inputs[0].op
        while source.type == "Identity":
            source = source.inputs[0].op
        if source.type == "Cast" and _INTEGER_INPUT in source.name:
            return [tf.cast(source.inputs[0], op.outputs[0].dtype)]
    return _copy_op(op, inputs, copies).outputs


def _is_weight_write(op: tf.Operation) -> bool:
    """Seeds, which are integers, and counters, which are scalars, are no weights."""
    return op.type in _WRITES and op.inputs[1].dtype.is_floating and op.inputs[1].shape.rank != 0


def _is_grouped_convolution(op: tf.Operation) -> bool:
    if op.type not in ("Conv2D", "Conv3D") or op.get_attr("padding") == b"EXPLICIT" or not op.inputs[0].shape.rank:
        return False
    channels = op.inputs[0].shape[-1 if op.get_attr("data_format").endswith(b"C") else 1]
    return not op.inputs[1].shape.is_compatible_with([*[None] * (op.inputs[0].shape.rank - 2), channels, None])


def _holds(graph: Any, is_wanted: Callable[[tf.Operation], bool]) -> bool:
    """Whether the graph, or a function that it calls, has such an operation."""
    return any(
        is_wanted(op) or any(_holds(function.graph, is_wanted) for function in functions_of(op))
        for op in graph.get_operations()
    )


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
