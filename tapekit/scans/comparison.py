"""Compares two recordings of a step, which were made at the same values."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, partial
from itertools import zip_longest
from numbers import Number
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
from pyadjoint import Tape

from tapekit.arrays.array import Array
from tapekit.arrays.python_functions import cells_of
from tapekit.errors import UnsupportedError
from tapekit.graph.graph import Graph
from tapekit.graph.wiring import LEAF
from tapekit.ir.function import MEMO
from tapekit.scans.surroundings import REMEDY
from tapekit.sweeps.closure import Closure
from tapekit.sweeps.store import Store
from tapekit.tape.recorder import recorder_of_variable


class Recording(NamedTuple):
    closure: Closure
    closed_over: list[Array]


def require_same(first: Recording, second: Recording) -> None:
    comparison, graph = _Comparison(), second.closure.graph
    node = comparison.first_difference(first.closure, second.closure)
    if node is None:
        slots = second.closure.inputs[len(second.closure.inputs) - len(second.closed_over) :]
        for slot, a, b in zip(slots, first.closed_over, second.closed_over):
            if not comparison.is_same_variable(a._variable, b._variable):
                node = min(graph.wiring.consumers[slot], default=len(graph.ops))
                break
        else:
            return
    where = graph.describe(node) if node < len(graph.ops) else "what it returns"
    raise UnsupportedError(
        f"The step did something else when it was called again with the same arguments, as it "
        f"does with a Python counter or a random draw. {REMEDY}\n  in {where}"
    )


class _Comparison:
    """Operations are immutable, so their classes and their attributes decide what they do."""

    def __init__(self) -> None:
        self._met: dict[tuple[int, int], Any] = {}
        """Pairs that are equal, or else the answer is already no."""

    def first_difference(self, a: Closure, b: Closure) -> int | None:
        """The position of a node, or one past the last if the outputs differ."""

        def have_same(slots: Any, others: Any) -> bool:
            return slots == others and all(
                a.specs[s] == b.specs[s] and self.is_same(a.store.values[s], b.store.values[s])
                for s in slots
            )

        shift = len(a.inputs) != len(b.inputs)
        for k, (x, y) in enumerate(zip_longest(a.nodes, b.nodes)):
            if not (x and y and self.is_same(x.op, y.op) and have_same(x.inputs, y.inputs)):
                return k
        return None if have_same(a.outputs, b.outputs) and not shift else len(b.nodes)

    def is_same_variable(self, first: Any, second: Any) -> bool:
        """Whether the two were computed in the same way, on an enclosing tape."""
        todo, seen = [(first, second)], set[tuple[int, int]]()
        for a, b in todo:
            if a is b or (id(a), id(b)) in seen:
                continue
            seen.add((id(a), id(b)))
            recorder = recorder_of_variable(a)
            if recorder is not recorder_of_variable(b):
                return False
            if recorder is None:  # Inputs that the step has made, unless one may be a control.
                is_own = not (getattr(a, "owner", None) or getattr(b, "owner", None))
                if not (is_own and a.spec and self.is_same(a.own_value(), b.own_value())):
                    return False
                continue
            graph, wiring = recorder.store.graph, recorder.store.graph.wiring
            m, n = wiring.producer[a.slot], wiring.producer[b.slot]
            if LEAF in (m, n) or len(wiring.inputs[m]) != len(wiring.inputs[n]):
                return False
            if not self.is_same(graph.ops[m], graph.ops[n]) or (
                graph.ops[m] is None
                and not self.is_same(recorder.store.values[a.slot], recorder.store.values[b.slot])
            ):
                return False
            for s, t in zip(wiring.inputs[m], wiring.inputs[n]):
                if graph.variables[s] is not None and graph.variables[t] is not None:
                    todo.append((graph.variables[s], graph.variables[t]))
                elif not self.is_same(recorder.store.values[s], recorder.store.values[t]):
                    return False
        return True

    def is_same(self, a: Any, b: Any) -> bool:
        kind = type(a)
        if a is b or (id(a), id(b)) in self._met:
            return True
        if kind is not type(b):
            return False
        if issubclass(kind, np.ndarray | np.generic | Number) and np.asarray(a).dtype != object:
            return np.shape(a) == np.shape(b) and bool(np.all((a == b) | ((a != a) & (b != b))))
        if issubclass(kind, str | bytes | slice | range | np.dtype | type | np.ufunc | frozenset):
            return bool(a == b)
        self._met[id(a), id(b)] = a, b
        if issubclass(kind, Closure):
            return self.first_difference(a, b) is None
        if issubclass(kind, FunctionType) and a.__code__ is not b.__code__:
            return False
        parts, others = _parts(a), _parts(b)
        if issubclass(kind, tuple | list) and len(parts) != len(others):
            return False
        # What only one of them has is a cache.
        return all(self.is_same(part, others[key]) for key, part in parts.items() if key in others)


def _parts(value: Any) -> Mapping[Any, Any]:
    kind = type(value)
    if issubclass(kind, tuple | list):
        return dict(enumerate(value))
    if issubclass(kind, dict):
        return value  # type: ignore[no-any-return]
    if issubclass(kind, Array):
        return {0: value._current()}
    if issubclass(kind, Graph | Store | Tape):  # A closure or a cut stands for these.
        return {}
    if kind is FunctionType:
        return {0: value.__defaults__, 1: cells_of(value)}
    if kind is MethodType:
        return {0: value.__func__, 1: value.__self__}
    if kind is partial:
        return {0: value.func, 1: value.args, 2: value.keywords}
    return {
        name: part
        for name, part in getattr(value, "__dict__", {}).items()
        if not (name.startswith(MEMO) or isinstance(getattr(kind, name, None), cached_property))
    }
