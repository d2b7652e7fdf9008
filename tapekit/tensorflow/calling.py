"""Records a TensorFlow function or a Keras model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tapekit.arrays import recording
from tapekit.bridges.calling import Framework, is_operand, name_of
from tapekit.errors import InputError
from tapekit.tensorflow.traces import traced


class _TensorFlow(Framework):
    title, traced = "TensorFlow", staticmethod(traced)

    def is_tensor(self, value: Any) -> bool:
        if not isinstance(value, tf.Tensor | tf.Variable | keras.Variable):
            return False
        dtype = tf.as_dtype(value.dtype)
        return bool(dtype.is_numeric or dtype.is_bool)

    def to_numpy(self, tensor: Any) -> Any:
        return np.asarray(tensor.numpy())


_TENSORFLOW = _TensorFlow()


def call(function: Any, *args: Any, weights: Sequence[Any] | None = None) -> Any:
    """`function(*args)`, recorded as one block.

    Args:
        function: A function of tensors, or a Keras model or layer.
        args: Taped or plain values. They may be nested in lists, tuples, dicts and dataclasses.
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
    name = name_of(function)
    if isinstance(function, keras.layers.Layer):
        function, args = _stateless(function), (_weights(function, weights, args), args)
    elif weights is not None:
        raise InputError("weights= is for Keras models. Give a function its weights as arguments.")
    elif signature := _signature(function):
        function = _with_signature(function, signature)
    return _TENSORFLOW.record(name, function, args)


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
        leaves, rebuild = _TENSORFLOW.flatten(args)
        layer(*rebuild([_as_tensor(_TENSORFLOW.lifted(leaf)) for leaf in leaves]))
    chosen: dict[int, Any] = {}
    if given is not None:
        if not isinstance(given, list | tuple):
            raise InputError(f"weights= must be a list of arrays, not a {type(given).__name__}.")
        places = layer.weights if len(given) == len(layer.weights) else layer.trainable_weights
        given = _TENSORFLOW.chosen_weights(layer.name, given, [w.shape for w in places])
        chosen = dict(zip(map(id, places), given))
    return [chosen.get(id(v), v) for v in _variables(layer)]


def _as_tensor(leaf: Any) -> Any:
    return tf.constant(recording.data_of(leaf)) if is_operand(leaf) else leaf


def _variables(layer: Any) -> list[Any]:
    return [*layer.trainable_variables, *layer.non_trainable_variables]


def _stateless(layer: Any) -> Callable[..., Any]:
    def run(values: list[Any], args: Any) -> Any:
        values = [tf.cast(value, v.dtype) for value, v in zip(values, _variables(layer))]
        count = len(layer.trainable_variables)
        return layer.stateless_call(values[:count], values[count:], *args)[0]

    return run
