"""Looking into a SavedModel, and running it as a server does."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model import loader_impl

type Folder = str | os.PathLike[str]

_PYTHON = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_FILES = {"ReadFile", "WriteFile", "MatchingFiles", "ImmutableConst"}


def operations_reaching_outside(folder: Folder) -> list[str]:
    """The kinds of operation in a SavedModel that use files or call Python."""
    nodes, _ = _nodes_and_functions(folder)
    prints_to_files = (node for node in nodes if node.op == "PrintV2" and node.attr["output_stream"].s[:5] == b"file:")
    return sorted({node.op for node in nodes} & (_PYTHON | _FILES) | {node.op for node in prints_to_files})


def check_servable(folder: Folder, xla: bool) -> None:
    """Refuses a SavedModel that needs what stock TF Serving lacks."""
    nodes, functions = _nodes_and_functions(folder)
    if any(node.op in _PYTHON for node in nodes):
        raise ValueError("The model calls Python, as through tf.py_function, and a server cannot.")
    if foreign := sorted({node.op for node in nodes if ">" in node.op}):
        raise ValueError(f"The model uses operations that TF Serving lacks: {', '.join(foreign)}.")
    # Keras 2 marks its cuDNN functions with this attribute, and TensorFlow then runs their plain twins on a CPU.
    has_twins = any("api_implements" in function.attr for function in functions)
    if not has_twins and any(node.op.startswith("CudnnRNN") for node in nodes):
        raise ValueError(
            "The model was traced with cuDNN's LSTM or GRU, which a server without a GPU lacks. Attack the Keras model "
            "itself, or build it with use_cudnn=False."
        )
    compiled = any("_XlaMustCompile" in part.attr and part.attr["_XlaMustCompile"].b for part in (*nodes, *functions))
    if not xla and (compiled or any(node.op.startswith("Xla") for node in nodes)):
        raise ValueError(
            "Part of the model needs XLA, such as a grouped convolution or a function with jit_compile=True. Export "
            "with xla=True, and start the server with --xla_cpu_compilation_enabled=true."
        )


def run_in_session(folder: Folder, signature: str, request: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Loads a SavedModel into a session, as TF Serving does on a CPU, and returns its answer to one request."""
    loader, tags = loader_impl.SavedModelLoader(os.fspath(folder)), [tf.saved_model.SERVING]
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True, device_count={"GPU": 0})
    with tf.compat.v1.Session(graph=tf.Graph(), config=config) as session:
        tensors = loader.load(session, tags).signature_def[signature]
        feed = {tensors.inputs[name].name: value for name, value in request.items()}
        return session.run({name: output.name for name, output in tensors.outputs.items()}, feed)


def drop_dead_variables(signature: Any) -> None:
    """A signature whose SavedModel was garbage-collected still holds the weights, but cannot be traced until this."""
    signature.graph._weak_variables = [weak for weak in signature.graph._weak_variables if weak() is not None]


def _nodes_and_functions(folder: Folder) -> tuple[list[Any], list[Any]]:
    graphs = [meta.graph_def for meta in loader_impl.parse_saved_model(os.fspath(folder)).meta_graphs]
    functions = [function for graph in graphs for function in graph.library.function]
    bodies = [*(graph.node for graph in graphs), *(function.node_def for function in functions)]
    return [node for body in bodies for node in body], functions
