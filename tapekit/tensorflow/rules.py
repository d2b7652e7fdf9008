"""Reads TensorFlow's gradient rules, and completes those that leave out a common derivative."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from inspect import getclosurevars, isfunction
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops  # Nothing public finds the rule of an operation.


def custom_gradient_of(op: Any) -> Mapping[str, Any]:
    """What `tf.custom_gradient` keeps of the function that ends in `op`. Empty for any other."""
    rule = ops.get_gradient_function(op)
    rule = getclosurevars(rule).nonlocals.get("tape_grad_fn") if isfunction(rule) else None
    return getclosurevars(rule).nonlocals if isfunction(rule) else {}


def centres_a_variance(op: Any) -> bool:
    """`tf.nn.moments` stops the gradient of its mean, which is harmless only at first order."""
    return bool(op.type == "StopGradient" and op.inputs[0].op.name.endswith("/mean"))


def _stop_gradient(op: Any, g: Any) -> Any:
    return g if centres_a_variance(op) else None


def _pad(op: Any, g: Any) -> Any:
    x, widths, _ = op.inputs
    inside = tf.slice(g, widths[:, 0], tf.shape(x, widths.dtype))
    is_border = tf.pad(tf.zeros_like(x, tf.bool), widths, constant_values=True)
    return inside, None, tf.reduce_sum(tf.where(is_border, g, tf.zeros_like(g)))


_RULES = {"PadV2": _pad, "StopGradient": _stop_gradient}
for _name, _rule in _RULES.items():
    tf.RegisterGradient(f"Tapekit{_name}")(_rule)


def complete_rules() -> AbstractContextManager[None]:
    """They hold for what the graph being traced gets meanwhile, and not for functions in it."""
    names = {name: f"Tapekit{name}" for name in _RULES}
    context: AbstractContextManager[None]
    context = tf.compat.v1.get_default_graph().gradient_override_map(names)
    return context
