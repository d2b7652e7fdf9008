"""Finds what a replay could not repeat, and where TensorFlow takes a derivative for zero."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tapekit.errors import MissingRuleError, UnsupportedError

_CALLBACKS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_HARMLESS = {
    *("StatefulPartitionedCall", "If", "Case", "While"),  # Their bodies are looked at too.
    *("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"),
    *("Assert", "CheckNumerics", "CheckNumericsV2", "PrintV2"),
}
"""Operations that TensorFlow calls stateful, and whose results no earlier run changes."""

_SEEN_AS_CONSTANT = {
    "Range": ("Tidx", slice(None)),
    "LinSpace": ("T", slice(2)),
    "OneHot": ("T", slice(2, None)),
    "SparseConcat": ("T", slice(None)),
}
"""The attribute with the type of the result, and the inputs with which that varies."""

_GRADIENTS_SEEN_AS_CONSTANT = {
    *_CALLBACKS,
    *("ResizeBilinearGrad", "SparseAddGrad", "FakeQuantWithMinMaxArgsGradient"),
    *("FakeQuantWithMinMaxVarsGradient", "FakeQuantWithMinMaxVarsPerChannelGradient"),
}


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
    for body in _bodies(definition):
        for node in body:
            if node.op in _SEEN_AS_CONSTANT and _varies(node, body):
                raise UnsupportedError(
                    f"{name!r} passes floats that may vary to {node.op}, whose result TensorFlow "
                    f"takes for a constant. Give it constants, and multiply or add afterwards."
                )


def check_twice_differentiated(name: str, what: str, definition: Any) -> None:
    """Tangents and Hessian actions are derivatives of the gradient."""
    if found := sorted(_operations(definition) & _GRADIENTS_SEEN_AS_CONSTANT):
        raise MissingRuleError(
            f"{name!r} has no {what}: its gradient uses {found[0]}, which TensorFlow cannot "
            f"differentiate. Write that part with other operations, or use tapekit.primitive."
        )


def _bodies(definition: Any) -> list[Any]:
    return [definition.node, *(function.node_def for function in definition.library.function)]


def _operations(definition: Any) -> set[str]:
    return {node.op for body in _bodies(definition) for node in body}


def _is_whole(node: Any, attribute: str) -> bool:
    dtype = tf.as_dtype(node.attr[attribute].type)
    return bool(dtype.is_integer or dtype.is_bool)


def _varies(last: Any, body: Any) -> bool:
    """Whether floats lead from an argument of `body` to the inputs of `last` that matter."""
    attribute, positions = _SEEN_AS_CONSTANT[last.op]
    if _is_whole(last, attribute):
        return False
    nodes, seen, todo = {node.name: node for node in body}, set(), list(last.input[positions])
    for reference in todo:
        if reference in seen or reference.startswith("^"):
            continue
        seen.add(reference)
        node = nodes.get(reference.partition(":")[0])
        if node is None or node.op == "Placeholder":
            return True
        if not (node.op == "Cast" and _is_whole(node, "SrcT")):
            todo += node.input
    return False
