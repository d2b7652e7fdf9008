"""A TensorFlow graph that is a pure function of its inputs, and the graphs of its derivatives."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from hashlib import sha256
from itertools import compress
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import tensorflow as tf

from tapekit.bridges import threads
from tapekit.bridges.operation import LinearMap, Trace
from tapekit.errors import MissingRuleError, UnsupportedError
from tapekit.ir.types import Mask, Values
from tapekit.tensorflow import audit
from tapekit.tensorflow.rules import complete_rules, custom_gradient_of

Tensors = Sequence[Any]

_TRACES: WeakValueDictionary[Hashable, _Graphs] = WeakValueDictionary()


def traced(name: str, function: Callable[..., Tensors], values: Values, taped: Mask) -> Trace:
    """`function` as it is now, with all that it closes over.

    Equal graphs, such as those of the steps of a loop, share their derivatives, which take far
    longer to trace than the function does.
    """

    def with_rules(*tensors: Any) -> Tensors:
        with complete_rules():
            return list(map(tf.identity, function(*tensors)))

    concrete = _concrete(with_rules, [tf.TensorSpec(value.shape, value.dtype) for value in values])
    definition = concrete.graph.as_graph_def()
    key = name, _digest(concrete.graph, definition), *map(id, concrete.captured_inputs)
    trace = _TRACES.get(key)
    if trace is None:
        audit.check_function(name, concrete.graph, definition)
        trace = _TRACES[key] = _Graphs(name, concrete)
    if taped not in trace.audited:
        audit.check_recorded(name, concrete.graph, taped)
        trace.audited.add(taped)
    return trace


def _digest(graph: Any, definition: Any) -> bytes:
    """A custom gradient has a new name in each trace. TensorFlow's own, such as that of `tanh`,
    get a lasting one. A user's may close over something that has changed."""
    for node in definition.node:
        if "_gradient_op_type" in node.attr:
            rule = custom_gradient_of(graph.get_operation_by_name(node.name)).get("grad_fn")
            if rule and getattr(rule, "__module__", "").startswith("tensorflow."):
                node.attr["_gradient_op_type"].s = rule.__qualname__.encode()
    return sha256(definition.SerializeToString(deterministic=True)).digest()


class _Graphs(Trace):
    framework = "TensorFlow"

    def __init__(self, name: str, concrete: Any) -> None:
        self.name, self._forward = name, concrete
        self.continuous = [t.dtype.is_floating or t.dtype.is_complex for t in concrete.outputs]
        self.result_types = [t.dtype for t in concrete.outputs]
        self.is_double = all(t.size >= 8 for t in compress(self.result_types, self.continuous))
        self.audited: set[Mask] = set()
        """The choices of taped operands that are known to be safe to record."""
        self._inputs = list(concrete.structured_input_signature[0])
        self._results = [tf.TensorSpec(t.shape, t.dtype) for t in concrete.outputs]
        self._rules: dict[Hashable, Any] = {}
        self._state: list[Any] = []

    def pinned(self) -> Callable[[], None]:
        return partial(self._check_state, self._variables())

    def _variables(self) -> list[Any]:
        """The values of the captured variables: the same object for as long as they stay."""
        now = [variable.numpy() for variable in self._forward.variables]
        if not _same(now, self._state):
            self._state = now
        return self._state

    def _check_state(self, recorded: list[Any]) -> None:
        if recorded and not _same(self._variables(), recorded):
            raise UnsupportedError(
                f"A tf.Variable that {self.name!r} closes over has changed since it was recorded. "
                f"Record again, or make it a taped value: an argument, or one of a Keras model's "
                f"weights=."
            )

    def apply(self, xs: Values) -> Values:
        _require_a_thread()
        return _arrays(self._forward(*map(tf.constant, xs)))

    def jvp(self, xs: Values, active: Mask) -> LinearMap:
        return partial(self._run, self._jvp, active, xs, [])

    def vjp(self, xs: Values, active: Mask) -> LinearMap:
        return partial(self._run, self._vjp, active, xs, ts=[])

    def hvp(self, xs: Values, active: Mask, gs: Values) -> LinearMap:
        return partial(self._run, self._hvp, active, xs, gs)

    def _run(self, rule: Any, active: Mask, xs: Values, gs: Values, ts: Values) -> Values:
        _require_a_thread()
        adjoint_types = compress(self.result_types, self.continuous)
        tangent_types = (spec.dtype for spec in compress(self._inputs, active))
        arguments = list(map(tf.constant, xs)), _cast(gs, adjoint_types), _cast(ts, tangent_types)
        key = rule.__name__, active, tuple(t is None for t in ts)
        if key not in self._rules:
            self._rules[key] = self._traced_rule(rule, active, arguments)
        return _arrays(self._rules[key](*arguments))

    def _traced_rule(self, rule: Any, active: Mask, arguments: Any) -> Any:
        what = {"_vjp": "gradient", "_jvp": "tangent"}.get(rule.__name__, "Hessian action")
        try:
            concrete = _concrete(lambda xs, gs, ts: rule(xs, active, gs, ts), arguments)
        except LookupError as error:
            raise MissingRuleError(
                f"TensorFlow cannot give the {what} of {self.name!r}: {error}"
            ) from None
        audit.check_derivative(self.name, what, self._forward.graph, active)
        if what != "gradient":
            # A tangent is the gradient's derivative by its weights, and the other by its point.
            weights = list(compress(self._results, self.continuous))
            gradient = _concrete(
                lambda xs, gs: self._vjp(xs, active, gs, []), [self._inputs, weights]
            )
            varying = [False] * len(active) + [True] * len(weights) if what == "tangent" else active
            audit.check_twice_differentiated(self.name, what, gradient.graph, varying)
        return concrete

    def _outputs(self, xs: Tensors) -> Tensors:
        return list(compress(self._forward(*xs), self.continuous))

    def _vjp(self, xs: Tensors, active: Mask, gs: Tensors, ts: Tensors) -> Tensors:
        return _pulled(lambda: self._outputs(xs), list(compress(xs, active)), lambda ys: gs)

    def _jvp(self, xs: Tensors, active: Mask, gs: Tensors, ts: Tensors) -> Tensors:
        # The gradient is linear in its weights, and its transpose is the tangent.
        with tf.GradientTape(watch_accessed_variables=False) as outer:
            weights: list[Any] = []

            def watched(ys: Tensors) -> Tensors:
                weights.extend(map(tf.zeros_like, ys))
                outer.watch(weights)
                return weights

            shares = _pulled(lambda: self._outputs(xs), list(compress(xs, active)), watched)
        return _gradient(outer, shares, weights, ts)

    def _hvp(self, xs: Tensors, active: Mask, gs: Tensors, ts: Tensors) -> Tensors:
        sources = list(compress(xs, active))
        return _pulled(lambda: self._vjp(xs, active, gs, []), sources, lambda shares: ts)


def _concrete(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*arguments)


def _require_a_thread() -> None:
    if not threads.held("TensorFlow"):
        return
    chosen = tf.config.threading.get_inter_op_parallelism_threads()
    if (chosen or threads.pool_size("TF_NUM_INTEROP_THREADS")) == 1:
        raise UnsupportedError(
            "tensorflow.call inside as_function inside a tf.function needs two threads. Start the "
            "program with tf.config.threading.set_inter_op_parallelism_threads(2)."
        )


def _pulled(
    function: Callable[[], Tensors], sources: Tensors, weights: Callable[[Tensors], Tensors]
) -> Tensors:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources)
        results = function()
    return _gradient(tape, results, sources, weights(results))


def _gradient(tape: Any, results: Tensors, sources: Tensors, weights: Tensors) -> Tensors:
    pairs = [(y, w) for y, w in zip(results, weights) if y is not None and w is not None]
    if not pairs:
        return [None] * len(sources)
    targets, seeds = map(list, zip(*pairs))
    # The gradient of a gather comes as slices.
    return [
        None if share is None else tf.convert_to_tensor(share)
        for share in tape.gradient(targets, sources, seeds)
    ]


def _cast(values: Values, dtypes: Any) -> Tensors:
    return [
        None if value is None else tf.constant(np.asarray(value, dtype.as_numpy_dtype))
        for value, dtype in zip(values, dtypes)
    ]


def _arrays(tensors: Tensors) -> Values:
    return [None if tensor is None else tensor.numpy() for tensor in tensors]


def _same(these: Values, those: Values) -> bool:
    return len(these) == len(those) and all(
        a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in zip(these, those)
    )
