"""Refuses what a replay could not repeat, and a derivative that TensorFlow takes for zero."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tapekit.errors import MissingRuleError, UnsupportedError
from tapekit.tensorflow.lost_paths import lost_at
from tapekit.tensorflow.rules import centres_a_variance

_CALLBACKS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_HARMLESS = {
    *("StatefulPartitionedCall", "If", "Case", "While"),  # Their bodies are looked at too.
    *("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"),
    *("Assert", "CheckNumerics", "CheckNumericsV2", "PrintV2"),
}
"""Operations that TensorFlow calls stateful, and whose results no earlier run changes."""


def check_function(name: str, graph: Any, definition: Any) -> None:
    if _operations(definition) & _CALLBACKS:
        raise UnsupportedError(
            f"{name!r} uses tf.numpy_function or tf.py_function, where TensorFlow loses "
            f"derivatives without a word. Run that part on the tape, or as a tapekit.primitive."
        )
    meta = tf.compat.v1.train.export_meta_graph(
        graph_def=definition, graph=graph, collection_list=[]
    )
    for operation in meta.meta_info_def.stripped_op_list.op:
        if operation.is_stateful and operation.name not in _HARMLESS:
            raise UnsupportedError(
                f"{name!r} draws random numbers or has a state (in {operation.name}), so a replay "
                f"would not be the recorded function. Pass such values as arguments, and leave "
                f"Keras layers in inference mode."
            )


def check_recorded(name: str, graph: Any, taped: Iterable[bool]) -> None:
    if op := lost_at(graph, taped, order=0):
        raise UnsupportedError(f"{name!r} {_loss(op)}")


def check_derivative(name: str, what: str, graph: Any, varying: Iterable[bool]) -> None:
    if op := lost_at(graph, varying, order=1):
        raise MissingRuleError(f"{name!r} has no {what}: it {_loss(op)}")


def check_twice_differentiated(
    name: str, what: str, gradient: Any, varying: Iterable[bool]
) -> None:
    """Tangents and Hessian actions are derivatives of the graph `gradient`."""
    found = sorted(_operations(gradient.as_graph_def()) & _CALLBACKS)
    if not found and (op := lost_at(gradient, varying, order=2)):
        found = ["tf.nn.moments in a nested function" if centres_a_variance(op) else op.type]
    if found:
        raise MissingRuleError(
            f"{name!r} has no {what}: its gradient uses {found[0]}, which TensorFlow cannot "
            f"differentiate. Write that part with other operations, or use tapekit.primitive."
        )


def _loss(op: Any) -> str:
    if op.type == "IdentityN":
        return (
            "has a tf.custom_gradient that closes over a tensor that varies, which TensorFlow "
            "takes for a constant. Make that tensor an argument of the custom gradient."
        )
    return (
        f"passes a float that varies to {op.type} ({op.name}), at an input that TensorFlow takes "
        f"for a constant. Give it a constant there, and multiply or add afterwards, or write a "
        f"tf.custom_gradient. If a constant is meant, say so with tf.stop_gradient."
    )


def _operations(definition: Any) -> set[str]:
    bodies = definition.node, *(function.node_def for function in definition.library.function)
    return {node.op for body in bodies for node in body}
