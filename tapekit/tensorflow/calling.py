"""Records a TensorFlow function or a Keras model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, repeat
from traceback import walk_tb
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from pyadjoint import OverloadedType

from tapekit.arrays import recording
from tapekit.arrays.array import is_live
from tapekit.arrays.lifting import holds_overloaded, lift
from tapekit.arrays.primitive import holds_only_numbers, unpacked
from tapekit.arrays.sparse import SparseMatrix
from tapekit.errors import InputError, UnsupportedError
from tapekit.tape.tape_block import record_tape_block
from tapekit.tensorflow.operation import TensorFlowOp
from tapekit.tensorflow.traces import traced


def call(function: Any, *args: Any, weights: Sequence[Any] | None = None) -> Any:
    """`function(*args)`, recorded as one block.

    Args:
        function: A function of tensors, or a Keras model or layer.
        args: Taped or plain values. They may be nested in lists, tuples and dicts.
        weights: For a model or a layer, what stands in place of its `trainable_weights`, or of all
            its `weights`. They may be taped. The others are constants, with the values that they
            have now.

    Returns:
        The results as arrays, nested as the function gives them.

    >>> import tensorflow as tf
    >>> import tapekit as tk
    >>> tk.trace(lambda x: tk.tensorflow.call(tf.square, x), 3.0).derivative()
    6.0
    """
    if not callable(function):
        raise InputError(
            f"call needs a function or a Keras model, not a {type(function).__name__}."
        )
    name = str(getattr(function, "name", None) or getattr(function, "__name__", "tensorflow"))
    args = _with_arrays(args)
    if isinstance(function, keras.layers.Layer):
        function, args = _stateless(function), (_weights(function, weights, args), args)
    elif weights is not None:
        raise InputError("weights= is for Keras models. Give a function its weights as arguments.")
    elif signature := _signature(function):
        function = _with_signature(function, signature)
    flat = _Flat(name, function, args)
    values = list(map(recording.data_of, flat.operands))
    taped = tuple(map(is_live, flat.operands))
    op = TensorFlowOp(traced(name, flat.run, values, taped), values)
    if not op.outputs.is_tuple:
        return flat.nested([recording.record(op, *flat.operands)])
    with record_tape_block(name):
        packed = recording.record(op, *flat.operands)
        return flat.nested(unpacked(packed, op.outputs))


class _Flat:
    """A function of nested arguments, as one from tensors to a list of tensors."""

    def __init__(self, name: str, function: Callable[..., Any], args: Any) -> None:
        self._name, self._function, self._args = name, function, args
        self.operands = [leaf for leaf in tf.nest.flatten(args) if _is_operand(leaf)]
        self._result: Any = None

    def run(self, *tensors: Any) -> list[Any]:
        given = iter(tensors)
        args = tf.nest.map_structure(lambda x: next(given) if _is_operand(x) else x, self._args)
        try:
            self._result = self._function(*args)
        except Exception as error:
            if _arose_in_an_array(error):
                raise UnsupportedError(
                    f"{self._name!r} uses a tapekit array that it closes over, which TensorFlow "
                    f"cannot differentiate by. Pass that value to call as an argument."
                ) from error
            raise
        leaves = tf.nest.flatten(self._result)
        if not leaves or not all(map(_is_numeric, leaves)):
            raise InputError(
                f"{self._name!r} has to return dense tensors of numbers, and returned "
                f"{[type(leaf).__name__ for leaf in leaves]}."
            )
        return [tf.identity(leaf) for leaf in leaves]

    def nested(self, results: list[Any]) -> Any:
        return tf.nest.pack_sequence_as(self._result, results)


def _arose_in_an_array(error: Exception) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return any(module.startswith("tapekit.arrays.") for module in modules)


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor | tf.Variable) and (
        leaf.dtype.is_numeric or leaf.dtype.is_bool
    )


def _is_operand(leaf: Any) -> bool:
    return isinstance(leaf, OverloadedType | np.ndarray | np.generic)


def _with_arrays(value: Any) -> Any:
    """Nested arguments, with their numbers lifted. Integers and the like are settings."""
    if isinstance(value, list) and holds_only_numbers(value) and not holds_overloaded(value):
        is_setting = all(isinstance(item, int) for item in tf.nest.flatten(value))
        value = value if is_setting else np.array(value)
    if isinstance(value, dict):
        return {key: _with_arrays(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([_with_arrays(item) for item in value])
    if isinstance(value, tf.Tensor | tf.Variable | keras.Variable):
        value = value.numpy()
    if isinstance(value, SparseMatrix):
        raise UnsupportedError("TensorFlow cannot take a taped sparse matrix. Pass its .data.")
    if not (_is_operand(value) or isinstance(value, float | complex)):
        return value
    value = lift(value)
    return value.astype(np.result_type(value.dtype, float)) if _is_narrow(value) else value


def _is_narrow(value: Any) -> bool:
    return value.dtype.kind in "fc" and value.dtype not in (float, complex)


def _signature(function: Any) -> Any:
    """Of a `tf.function` that was given one, or of a concrete function."""
    positional, _ = getattr(function, "structured_input_signature", None) or (None, None)
    return positional or getattr(function, "input_signature", None)


def _with_signature(function: Any, signature: Any) -> Callable[..., Any]:
    def cast(x: Any, spec: Any) -> Any:
        is_float = isinstance(spec, tf.TensorSpec) and spec.dtype.is_floating
        return tf.cast(x, spec.dtype) if is_float else x

    def run(*args: Any) -> Any:
        leaves, specs = tf.nest.flatten(args), chain(tf.nest.flatten(signature), repeat(None))
        return function(*tf.nest.pack_sequence_as(args, list(map(cast, leaves, specs))))

    return run


def _weights(layer: Any, given: Any, args: Any) -> list[Any]:
    """A value for each of the layer's variables."""
    if not layer.built:
        layer(*tf.nest.map_structure(_as_tensor, args))
    chosen: dict[int, Any] = {}
    if given is not None:
        if not isinstance(given, list | tuple):
            raise InputError(f"weights= must be a list of arrays, not a {type(given).__name__}.")
        given = [lift(_with_arrays(weight)) for weight in given]
        places = layer.weights if len(given) == len(layer.weights) else layer.trainable_weights
        found, wanted = ([tuple(w.shape) for w in each] for each in (given, places))
        if found != wanted:
            raise InputError(f"{layer.name!r} has weights of shapes {wanted}, and got {found}.")
        chosen = dict(zip(map(id, places), given))
    return [chosen[id(v)] if id(v) in chosen else _with_arrays(v) for v in _variables(layer)]


def _as_tensor(leaf: Any) -> Any:
    return tf.constant(recording.data_of(leaf)) if _is_operand(leaf) else leaf


def _variables(layer: Any) -> list[Any]:
    return [*layer.trainable_variables, *layer.non_trainable_variables]


def _stateless(layer: Any) -> Callable[..., Any]:
    def run(values: list[Any], args: Any) -> Any:
        values = [tf.cast(value, v.dtype) for value, v in zip(values, _variables(layer))]
        count = len(layer.trainable_variables)
        return layer.stateless_call(values[:count], values[count:], *args)[0]

    return run
