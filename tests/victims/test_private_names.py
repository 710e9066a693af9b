"""The private names of TensorFlow and Keras that `tfadv/victims/graph` uses. A new release may drop any of them."""

import pkgutil
import re
from pathlib import Path

import keras
import pytest
import tensorflow as tf

from tfadv.victims import graph

MODULES = {
    "tensorflow.python.eager.context": ["eager_mode"],
    "tensorflow.python.eager.record": ["record_operation"],
    "tensorflow.python.framework.func_graph": ["func_graph_from_py_func"],
    "tensorflow.python.framework.ops": ["get_gradient_function"],
    "tensorflow.python.ops.control_flow_util": ["GraphOrParentsInXlaContext"],
    "tensorflow.python.ops.handle_data_util": ["copy_handle_data"],
    "tensorflow.python.ops.resource_variable_ops": ["variable_accessed"],
    "tensorflow.python.saved_model.loader_impl": ["SavedModelLoader", "parse_saved_model"],
    "keras.src.backend.common.stateless_scope": ["in_stateless_scope"],
}
MEMBERS = {
    "graph": ["_get_function", "_add_function_recursive", "_create_op_internal", "_weak_variables"],
    "operation": ["_gradient_function"],
    "model": ["_flatten_layers", "_trainable_variables", "_non_trainable_variables", "_inputs_struct"],
    "compiled model": ["_maybe_symbolic_build", "_loss_tracker"],
    "metric": ["_direction"],
    "softmax": ["_keras_logits"],
}


@pytest.mark.parametrize(("module", "name"), [(module, name) for module, names in MODULES.items() for name in names])
def test_a_private_module_has_its_name(module, name):
    assert hasattr(pkgutil.resolve_name(module), name), f"{module}.{name} is gone. Mend tfadv/victims/graph."


@pytest.mark.parametrize("owner", MEMBERS)
def test_an_object_has_its_private_members(owner):
    traced = tf.function(lambda: tf.zeros(1)).get_concrete_function().graph
    model = keras.Model(inputs := keras.Input((1,)), keras.layers.Dense(1)(inputs))
    model.compile("sgd", "mse")
    found = {"graph": traced, "operation": traced.get_operations()[0], "metric": keras.metrics.MeanSquaredError()}
    found["softmax"] = keras.ops.softmax(tf.zeros((1, 2)))
    missing = [name for name in MEMBERS[owner] if not hasattr(found.get(owner, model), name)]
    assert not missing, f"The {owner} has lost {missing}. Mend tfadv/victims/graph."


def test_the_lists_above_are_complete():
    source = "".join(path.read_text() for path in Path(graph.__file__).parent.glob("*.py"))
    modules = re.findall(r"from (tensorflow\.python\S*|keras\.src\S*) import (.*)", source)
    assert {f"{package}.{name}" for package, names in modules for name in names.split(", ")} == set(MODULES)
    assert set(re.findall(r"(?<=[\w)])\.(_[a-z]\w+)", source)) <= {name for names in MEMBERS.values() for name in names}
