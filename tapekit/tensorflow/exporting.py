"""A functional as a TensorFlow operation."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from tapekit.bridges import threads
from tapekit.bridges.exporting import Derivatives, Exported, not_real
from tapekit.errors import MissingRuleError
from tapekit.ir.types import Shape, Value

_NO_RULE = (
    "tapekit.tensorflow.as_function has first and second derivatives by tf.GradientTape, and in "
    "eager mode first ones by ForwardAccumulator. Use at most two nested GradientTapes."
)


def as_function(functional: Any) -> Callable[..., Any]:
    """`functional` as a function of tensors, with first and second derivatives.

    Args:
        functional: A `ReducedFunctional`.

    Returns:
        A function that takes one tensor for each control, or a list of them, or named parameters
        as the functional does. Axes in front of a control's own are a minibatch, and broadcast. Its
        results have the widest floating type among the tensors.

    >>> import tensorflow as tf
    >>> import tapekit as tk
    >>> cube = tk.tensorflow.as_function(tk.trace(lambda x: x**3, 1.0))
    >>> x = tf.Variable(2.0)
    >>> with tf.GradientTape() as tape:
    ...     y = cube(x)
    >>> float(tape.gradient(y, x))
    12.0
    """
    exported = Exported(functional)
    flat = exported.flat

    def function(*values: Any) -> Any:
        leaves = exported.leaves(values)
        tensors = list(map(_tensor, leaves, flat.controls.shapes))
        exported.minibatch([tensor.shape for tensor in tensors])
        typed = [t.dtype for t, v in zip(tensors, leaves) if _has_float_type(v)]
        dtype = max(typed, key=lambda dtype: dtype.size, default=tf.float64)
        rows, batch, known = _as_rows(tensors, flat.controls.shapes)
        # A graph reads the functional's other inputs whenever it runs, as it does a tf.Variable.
        derivatives = exported.derivatives() if tf.executing_eagerly() else Derivatives(flat)
        joined, results = _differentiable(derivatives)(rows), []
        for span, shape in zip(flat.outputs.ranges, flat.outputs.shapes):
            result = tf.reshape(joined[:, span], _extended(batch, shape))
            result.set_shape(known.concatenate(shape))
            results.append(tf.cast(result, dtype))
        return flat.outputs.delist(results)

    return tf.autograph.experimental.do_not_convert(function)  # type: ignore[no-any-return]


def _has_float_type(value: Any) -> bool:
    return hasattr(value, "dtype") and bool(tf.as_dtype(value.dtype).is_floating)


def _tensor(value: Any, shape: Shape) -> Any:
    # Python's floats would otherwise pass through single precision.
    tensor = tf.convert_to_tensor(value, dtype_hint=None if hasattr(value, "dtype") else tf.float64)
    if not (tensor.dtype.is_floating or tensor.dtype.is_integer):
        raise not_real(tensor.dtype.name)
    return tf.ensure_shape(tensor, shape) if tensor.shape.rank is None else tensor


def _extended(batch: Any, shape: Shape) -> Any:
    return tf.concat([batch, tf.constant(shape, tf.int32)], 0)


def _as_rows(tensors: list[Any], shapes: list[Shape]) -> tuple[Any, Any, Any]:
    """A row for each point; the shape of the minibatch; and what is known of that when tracing."""
    batch, known, checked = tf.zeros([0], tf.int32), tf.TensorShape([]), []
    for tensor, shape in zip(tensors, shapes):
        axes = tensor.shape.rank - len(shape)
        known = tf.broadcast_static_shape(known, tensor.shape[:axes])
        batch = tf.broadcast_dynamic_shape(batch, tf.shape(tensor)[:axes])
        if not tensor.shape[axes:].is_fully_defined():
            tensor = tf.ensure_shape(tensor, tensor.shape[:axes].concatenate(shape))
        checked.append(tensor)
    parts = [
        tf.reshape(
            tf.broadcast_to(tf.cast(tensor, tf.float64), _extended(batch, shape)),
            [tf.reduce_prod(batch), int(np.prod(shape))],
        )
        for tensor, shape in zip(checked, shapes)
    ]
    return tf.concat(parts, 1), batch, known


def _differentiable(derivatives: Derivatives) -> Callable[[Any], Any]:
    """The functional on each row of a matrix.

    Each derivative is an operation with a gradient of its own: TensorFlow takes a bare callback
    for a constant. `tf.identity` brings the point into the graph of the pass back, where that is
    another one.
    """
    bind = partial(_callback, derivatives)

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def value(x: Any) -> Any:
        return bind(False, x), lambda g: gradient(tf.identity(x), g)

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def gradient(x: Any, g: Any) -> Any:
        result = bind(True, x, g)
        return result, lambda t: second_order(tf.identity(x), tf.identity(g), t)

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def second_order(x: Any, g: Any, t: Any) -> Any:
        return (bind(True, x, g, t), bind(False, x, t)), _third_order

    return value  # type: ignore[no-any-return]


def _third_order(*adjoints: Any) -> Any:
    raise MissingRuleError(_NO_RULE)


def _callback(derivatives: Derivatives, is_adjoint: bool, *matrices: Any) -> Any:
    run = partial(derivatives, is_adjoint)

    def run_in_graph(*arrays: Value) -> Value:
        with threads.holding("TensorFlow", 1):
            return run(*arrays)

    matrices = tuple(map(tf.convert_to_tensor, matrices))
    if tf.executing_eagerly():
        return tf.constant(run(*(matrix.numpy() for matrix in matrices)))
    # In a graph, forward mode goes around a custom gradient, and would find a zero.
    guarded = [tf.raw_ops.PreventGradient(input=matrix, message=_NO_RULE) for matrix in matrices]
    result = tf.numpy_function(run_in_graph, guarded, tf.float64)
    result.set_shape([matrices[0].shape[0], derivatives.width(is_adjoint)])
    return result
