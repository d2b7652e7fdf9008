"""Finds where TensorFlow's rules would drop a derivative that matters, and not say so.

A rule gives None both for an input without effect and for one that its author left out. So None is
believed only of the operations listed here, and of the user's own rules.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops  # Nothing public finds the rule of an operation.

from tapekit.tensorflow.rules import centres_a_variance, custom_gradient_of

_WITHOUT_SLOPE = {
    *("Floor", "Ceil", "Round", "Rint", "FloorDiv", "TruncateDiv"),
    *("ZerosLike", "OnesLike", "StopGradient"),
}

_VARIES = object()

State = Any
"""Of a tensor: None if it is constant, `_VARIES`, or the operation that lost its derivative."""

_LEFT_OUT: dict[Hashable, Collection[int]] = {}


def lost_at(graph: Any, varying: Iterable[bool], order: int) -> Any:
    """An operation that drops a derivative between the `varying` inputs and the results, or None.

    `order` is 2 for the graph of a gradient. With 0, only operations without any rule count.
    """
    states = _Walk(order).states(graph, [_VARIES if varies else None for varies in varying])
    results = [t for t in tf.nest.flatten(graph.structured_outputs) if t is not None]
    found = _joined(states.get(result.name) for result in results)
    return None if found is _VARIES else found


def _joined(states: Iterable[State]) -> State:
    found = [state for state in states if state is not None]
    return next((state for state in found if state is not _VARIES), _VARIES if found else None)


def _carries(tensor: Any) -> bool:
    """Loops and branches keep their floats in lists, of the type `variant`."""
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex or tensor.dtype == tf.variant)


class _Walk:
    def __init__(self, order: int) -> None:
        self.order = order

    def states(self, graph: Any, given: Sequence[State]) -> dict[str, State]:
        """By the name of each tensor."""
        states = {t.name: state for t, state in zip(graph.inputs, given) if _carries(t)}
        for op in graph.get_operations():
            inputs = [states.get(tensor.name) for tensor in op.inputs]
            if _joined(inputs) is not None and any(map(_carries, op.outputs)):
                found = zip(op.outputs, self._outputs(op, inputs, states))
                states.update((t.name, state) for t, state in found if _carries(t))
        return states

    def _outputs(self, op: Any, inputs: list[State], states: dict[str, State]) -> Sequence[State]:
        match op.type.removeprefix("Stateless").removeprefix("Stateful"):
            case "PartitionedCall":
                return self._called(op, op.get_attr("f"), inputs)
            case "If":
                branches = op.get_attr("then_branch"), op.get_attr("else_branch")
                return self._branched(op, branches, inputs[1:])
            case "Case":
                return self._branched(op, op.get_attr("branches"), inputs[1:])
            case "While":
                return self._looped(op, inputs)
            case "IdentityN" if count := custom_gradient_of(op).get("flat_result_len"):
                return [self._through_custom_gradient(op, count, states)] * len(op.outputs)
            case "IdentityN":
                return inputs
        return [self._through_rule(op, inputs)] * len(op.outputs)

    def _called(self, op: Any, function: Any, inputs: Sequence[State]) -> list[State]:
        graph = op.graph._get_function(function.name).graph
        states = self.states(graph, inputs)
        return [states.get(tensor.name) for tensor in graph.outputs]

    def _branched(self, op: Any, branches: Iterable[Any], inputs: list[State]) -> list[State]:
        return list(map(_joined, zip(*(self._called(op, branch, inputs) for branch in branches))))

    def _looped(self, op: Any, inputs: list[State]) -> list[State]:
        while True:
            later = list(map(_joined, zip(inputs, self._called(op, op.get_attr("body"), inputs))))
            if all(new is old for new, old in zip(later, inputs)):
                return later
            inputs = later

    def _through_rule(self, op: Any, inputs: list[State]) -> State:
        if op.type in _WITHOUT_SLOPE and not (self.order == 2 and centres_a_variance(op)):
            return None
        if any(inputs[position] is not None for position in self._left_out(op)):
            return op
        return _joined(inputs)

    def _left_out(self, op: Any) -> Collection[int]:
        """The inputs for which the rule gives None."""
        try:
            rule = ops.get_gradient_function(op)
        except LookupError:
            return ()  # TensorFlow raises by itself.
        if any(tensor.dtype == tf.variant for tensor in (*op.inputs, *op.outputs)):
            return ()
        if rule is None:
            return range(len(op.inputs))
        if self.order == 0:
            return ()
        flags = sorted((name, a.b, a.s) for name, a in op.node_def.attr.items())
        key = rule, centres_a_variance(op), *flags, *(tensor.dtype for tensor in op.inputs)
        if key not in _LEFT_OUT:
            # A rule that fails here fails in the derivative too, if it is on the path.
            with suppress(Exception), tf.__internal__.FuncGraph("trial").as_default():
                shares = rule(op, *op.outputs)
                shares = shares if isinstance(shares, list | tuple) else [shares]
                _LEFT_OUT[key] = [i for i, share in enumerate(shares) if share is None]
        return _LEFT_OUT.get(key, ())

    def _through_custom_gradient(self, op: Any, count: int, states: dict[str, State]) -> State:
        """Its inputs are the function's `count` results, and then its arguments."""
        seen, todo = {tensor.name for tensor in op.inputs[count:]}, list(op.inputs[:count])
        for tensor in todo if self.order else ():
            if tensor.name not in seen and states.get(tensor.name) is not None:
                if not tensor.op.inputs:
                    return op  # It varies with an input of the graph, by way of no argument.
                seen.add(tensor.name)
                todo += tensor.op.inputs
        return _joined(states.get(tensor.name) for tensor in op.inputs[count:])
