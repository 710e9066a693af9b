"""Finding operations in the graph that is being traced, and controlling how TensorFlow builds it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import control_flow_util

from tfadv.engine import hardware

_RECTIFIERS = ("Relu", "Relu6", "LeakyRelu", "Elu", "Selu")
_LINEAR = ("Conv2D", "DepthwiseConv2dNative", "MatMul", "BatchMatMulV2", "Einsum")

# This leaves the graph, as `tf.init_scope` does, but without stopping gradient tapes.
eager_mode = context.eager_mode


@contextlib.contextmanager
def recorded(operations: list[tf.Operation]) -> Iterator[None]:
    """Adds to the list the operations that the block adds to the graph."""
    graph = tf.compat.v1.get_default_graph()
    before = len(graph.get_operations())
    yield
    operations += graph.get_operations()[before:]


def functions_of(op: tf.Operation) -> Iterator[Any]:
    """The bodies of a call, a loop or a branch."""
    for _, value in sorted(op.node_def.attr.items()):
        for reference in (value.func, *value.list.func):
            if reference.name:
                yield op.graph._get_function(reference.name)


def hidden_activations(operations: Sequence[tf.Operation]) -> list[tf.Tensor]:
    """The outputs of the rectifiers or, in a model that has none, of the linear layers."""
    for kinds in (_RECTIFIERS, _LINEAR):
        if found := [tf.cast(op.outputs[0], tf.float32) for op in operations if op.type in kinds]:
            return found
    raise ValueError("This attack works on hidden layers, and the model shows none.")


def calls_python(trace: Any) -> bool:
    """Whether a concrete function holds a `tf.py_function` or its like."""
    return any("PyFunc" in op.type for op in trace.graph.get_operations())


def has_effects(operations: Sequence[tf.Operation]) -> bool:
    """Whether TensorFlow runs some of these operations even if nothing uses their results."""
    return any("PyFunc" in op.type or op.type.startswith("Assign") for op in operations)


def uses_first_input(trace: Any) -> bool:
    """Python code that ignores the tensor that it is traced with leaves a concrete function that does not."""
    return bool(trace.inputs[0].consumers())


def outermost_graph() -> Any:
    """The graph of the outermost `tf.function` that is being traced."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function and graph.outer_graph.building_function:
        graph = graph.outer_graph
    return graph


def is_traced_for_xla() -> bool:
    """Whether XLA will compile the function that is being traced."""
    return not tf.executing_eagerly() and control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def as_separate_graph(function: Callable[[], Any]) -> Any:
    """Returns `function()`. On a CPU it stays a graph of its own, which is optimised without the loops around it.

    Inlined into a loop, a model loses oneDNN's gradient of max pooling, which is several times faster.
    """
    if hardware.current() is not hardware.Device.CPU:
        return function()
    return tf.function(function, autograph=False, experimental_attributes={"_noinline": True})()


def after_checks(tensors: Any) -> Any:
    """Holds `tensors` back until the graph's checks so far have passed, so that no vaguer error can come first."""
    checks = [op for op in tf.compat.v1.get_default_graph().get_operations() if op.type in ("Assert", "If")]
    with tf.control_dependencies(checks):
        return tf.nest.map_structure(tf.identity, tensors)
