"""A functional as a TensorFlow operation."""

from __future__ import annotations

from collections.abc import Callable
from threading import RLock
from typing import Any

import numpy as np
import tensorflow as tf
from pyadjoint import stop_annotating

from tapekit.errors import InputError, MissingRuleError
from tapekit.ir.types import Shape, Value
from tapekit.named import refuse_names
from tapekit.tape.flat import FlatFunctional
from tapekit.tensorflow.threads import holding_a_thread

_LOCK = RLock()
"""TensorFlow calls back from any thread. Tapes share inputs, and recording is process-wide."""

_NO_RULE = (
    "tapekit.tensorflow.as_function has first and second derivatives by tf.GradientTape, and in "
    "eager mode first ones by ForwardAccumulator. Use at most two nested GradientTapes."
)


def as_function(functional: Any) -> Callable[..., Any]:
    """`functional` as a function of tensors, with first and second derivatives.

    Args:
        functional: A `ReducedFunctional`.

    Returns:
        A function that takes one tensor for each control, or a list of them. Axes in front of a
        control's own are a minibatch, and broadcast. Its results have the widest floating type
        among the tensors.

    >>> import tensorflow as tf
    >>> import tapekit as tk
    >>> cube = tk.tensorflow.as_function(tk.trace(lambda x: x**3, 1.0))
    >>> x = tf.Variable(2.0)
    >>> with tf.GradientTape() as tape:
    ...     y = cube(x)
    >>> float(tape.gradient(y, x))
    12.0
    """
    refuse_names(functional, "as_function")
    flat = FlatFunctional(functional)
    on_rows, shapes = _differentiable(flat), flat.controls.shapes

    def function(*values: Any) -> Any:
        values = _one_each(values, flat)
        tensors = list(map(_tensor, values))
        typed = [t.dtype for t, v in zip(tensors, values) if _has_float_type(v)]
        dtype = max(typed, key=lambda dtype: dtype.size, default=tf.float64)
        rows, batch, known = _as_rows(tensors, shapes)
        joined, results = on_rows(rows), []
        for span, shape in zip(flat.outputs.ranges, flat.outputs.shapes):
            result = tf.reshape(joined[:, span], _extended(batch, shape))
            result.set_shape(known.concatenate(shape))
            results.append(tf.cast(result, dtype))
        return flat.outputs.delist(results)

    return tf.autograph.experimental.do_not_convert(function)  # type: ignore[no-any-return]


def _one_each(values: tuple[Any, ...], flat: FlatFunctional) -> Any:
    count = len(flat.controls.shapes)
    is_list = flat.controls.listed and len(values) == 1 and isinstance(values[0], list | tuple)
    if is_list and len(values[0]) == count:
        return values[0]
    if len(values) != count:
        given = len(values[0] if is_list else values)
        raise InputError(f"The functional has {count} controls, and got {given} values.")
    return values


def _has_float_type(value: Any) -> bool:
    return hasattr(value, "dtype") and bool(tf.as_dtype(value.dtype).is_floating)


def _tensor(value: Any) -> Any:
    # Python's floats would otherwise pass through single precision.
    tensor = tf.convert_to_tensor(value, dtype_hint=None if hasattr(value, "dtype") else tf.float64)
    if not (tensor.dtype.is_floating or tensor.dtype.is_integer):
        raise InputError(f"Controls are real numbers, and a value is of type {tensor.dtype.name}.")
    return tensor


def _extended(batch: Any, shape: Shape) -> Any:
    return tf.concat([batch, tf.constant(shape, tf.int32)], 0)


def _as_rows(tensors: list[Any], shapes: list[Shape]) -> tuple[Any, Any, Any]:
    """A row for each point; the shape of the minibatch; and what is known of that when tracing."""
    batch, known, checked = tf.zeros([0], tf.int32), tf.TensorShape([]), []
    for position, (tensor, shape) in enumerate(zip(tensors, shapes)):
        if tensor.shape.rank is None:
            tensor = tf.ensure_shape(tensor, shape)
        axes = tensor.shape.rank - len(shape)
        if axes < 0 or not tensor.shape[axes:].is_compatible_with(shape):
            raise InputError(
                f"Control {position} has shape {shape}, and got {tensor.shape}. Only axes in front "
                f"of its own may be added, for a minibatch."
            )
        try:
            known = tf.broadcast_static_shape(known, tensor.shape[:axes])
        except ValueError:
            raise InputError(
                f"Control {position} has a minibatch of {tensor.shape[:axes]}, and those before it "
                f"one of {known}."
            ) from None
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


def _differentiable(flat: FlatFunctional) -> Callable[[Any], Any]:
    """The functional on each row of a matrix.

    Each derivative is an operation with a gradient of its own: TensorFlow takes a bare callback
    for a constant. Each gets its point as an input, since the tape may have moved on.
    `tf.identity` brings that point into the graph of the pass back, where that is another one.
    """
    inputs, outputs = flat.controls.size, flat.outputs.size

    def at_point(sweep: Callable[..., Value]) -> Callable[..., Value]:
        def moved(x: Value, *derivatives: Value) -> Value:
            if not np.array_equal(flat.point(), x):
                flat(x)
            return sweep(*derivatives)

        return moved

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def value(x: Any) -> Any:
        return _for_rows(flat, outputs, x), lambda g: gradient(tf.identity(x), g)

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def gradient(x: Any, g: Any) -> Any:
        result = _for_rows(at_point(flat.gradient), inputs, x, g)
        return result, lambda t: second_order(tf.identity(x), tf.identity(g), t)

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def second_order(x: Any, g: Any, t: Any) -> Any:
        by_point = _for_rows(at_point(flat.hessian), inputs, x, t, g)
        by_weights = _for_rows(at_point(flat.tangent), outputs, x, t)
        return (by_point, by_weights), _third_order

    return value  # type: ignore[no-any-return]


def _third_order(*adjoints: Any) -> Any:
    raise MissingRuleError(_NO_RULE)


def _for_rows(function: Callable[..., Value], width: int, *matrices: Any) -> Any:
    def run(*arrays: Value) -> Value:
        result = np.empty((len(arrays[0]), width))
        with _LOCK, stop_annotating():
            for index, rows in enumerate(zip(*arrays)):
                result[index] = function(*rows)
        return result

    def run_in_graph(*arrays: Value) -> Value:
        with holding_a_thread():
            return run(*arrays)

    matrices = tuple(map(tf.convert_to_tensor, matrices))
    if tf.executing_eagerly():
        return tf.constant(run(*(matrix.numpy() for matrix in matrices)))
    # In a graph, forward mode goes around a custom gradient, and would find a zero.
    guarded = [tf.raw_ops.PreventGradient(input=matrix, message=_NO_RULE) for matrix in matrices]
    result = tf.numpy_function(run_in_graph, guarded, tf.float64)
    result.set_shape([matrices[0].shape[0], width])
    return result
