"""Which side of a tie the kinks take: `abs`, `maximum`, `minimum` and `clip`.

`maximum` splits a tie and `abs` takes a side, so each is right among its own kind. Together they
would give `maximum(x, 0) + log1p(exp(-abs(x)))` no slope at zero. So all kinks of a quantity whose
`abs` is on the tape take the side of that `abs`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tapekit.arrays.array import is_live
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of
from tapekit.arrays.registry import implements
from tapekit.arrays.ufuncs import apply_rule
from tapekit.graph.wiring import LEAF
from tapekit.ops.eigen import Eigenvalues
from tapekit.ops.elementwise import Elementwise, elementwise
from tapekit.ops.ufuncs import CHOICES, ONE_SIDED, RULES
from tapekit.sweeps.store import Store
from tapekit.tape.working import recorder_of

_DEPTH = 3
"""How many operations back two values are compared, to see that they are one quantity."""


def clipped(a: Any, low: Any, high: Any) -> Any:
    """`np.clip`, with at least one bound. Between two, an entry on a bound keeps its slope."""
    a = lift(a)
    if _is_open(low) or _is_open(high):
        a = a if low is None else np.maximum(a, low)
        return a if high is None else np.minimum(a, high)
    a = apply_rule(ONE_SIDED[np.maximum, 1], a, lift(low))
    return apply_rule(ONE_SIDED[np.minimum, -1], a, lift(high))


def _is_open(bound: Any) -> bool:
    return bound is None or (not is_live(bound := lift(bound)) and np.isinf(data_of(bound)).all())


def is_of_spectrum(a: Any) -> bool:
    """Whether these are eigenvalues or singular values, of which a repeated one has no slope."""
    if not is_live(a) or a._tape is None or a._variable is None:
        return False
    recorder, slot = recorder_of(a._tape), getattr(a._variable, "slot", None)
    graph = recorder.store.graph
    for _ in range(2 * _DEPTH if getattr(a._variable, "home", None) is recorder.home else 0):
        if slot is None or (node := graph.wiring.producer[slot]) == LEAF:
            break
        if isinstance(graph.ops[node], Eigenvalues):
            return True
        slot = next((s for s in graph.wiring.inputs[node] if graph.variables[s] is not None), None)
    return False


def kink(function: np.ufunc, *operands: Any) -> Any:
    """`abs`, `maximum` or one of their kin, of lifted operands."""
    result = apply_rule(RULES[function], *operands)
    if is_live(result) and result.dtype.kind == "f":
        store = recorder_of(result._tape).store
        if store not in _KINKS:
            _KINKS[store] = _Kinks()
        _KINKS[store].add(store, store.graph.wiring.producer[result._variable.slot])
    return result


for _function in (np.fabs, *CHOICES):
    implements(_function)(partial(kink, _function))


class _Kinks:
    """Those of one tape. Nothing is compared before its first `abs`."""

    def __init__(self) -> None:
        self.unseen: list[int] = []
        self.split: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
        """By quantity: the nodes that split its ties, each with the sign in which it reads it."""
        self.sides: dict[Hashable, int] = {}
        """By quantity: the sign that its zeros are given."""

    def add(self, store: Store, node: int) -> None:
        inputs = store.graph.wiring.inputs
        self.unseen.append(node)
        while self.unseen and (self.sides or len(inputs[node]) == 1):
            latest = self.unseen.pop()
            quantity, sign = _quantity(store, *inputs[latest])
            self.split[quantity].append((latest, sign))
            if len(inputs[latest]) == 1:
                self.sides.setdefault(quantity, sign)
            for other, sign in self.split.pop(quantity) if quantity in self.sides else ():
                _take_side(store, other, sign * self.sides[quantity])


_KINKS: WeakKeyDictionary[Store, _Kinks] = WeakKeyDictionary()


def _take_side(store: Store, node: int, side: int) -> None:
    graph, op = store.graph, store.graph.ops[node]
    assert isinstance(op, Elementwise)
    if (rule := ONE_SIDED[op.rule.function, side]) is not op.rule:
        graph.ops[node] = graph.blocks[node].op = elementwise(rule, op.shapes)


def _quantity(store: Store, slot: int, less: int | None = None) -> tuple[Hashable, int]:
    """A name for `slot - less` that its multiples share, and the sign of this multiple."""
    graph, sign = store.graph, 1
    for _ in range(2 * _DEPTH):
        if less is not None and _is_zero(store, slot):
            slot, sign = less, -sign
        elif less is not None and not _is_zero(store, less):
            break
        less, node = None, graph.wiring.producer[slot]
        if node == LEAF or not isinstance(op := graph.ops[node], Elementwise):
            break
        operands = graph.wiring.inputs[node]
        if op.name == "multiply" and graph.variables[operands[0]] is None:
            operands = operands[::-1]
        if op.name == "subtract":
            slot, less = operands
        elif op.name == "negative":
            slot, sign = operands[0], -sign
        elif op.name in ("multiply", "divide") and (factor := _sign(store, operands[1])):
            slot, sign = operands[0], sign * factor
        else:
            break
    if less is None:
        return _name(store, slot), sign
    first, second = _name(store, slot), _name(store, less)
    return frozenset((first, second)), sign if first < second else -sign


def _name(store: Store, slot: int, depth: int = _DEPTH) -> int:
    """Equal for values that are computed alike, as each `x[0]` is."""
    graph = store.graph
    node = graph.wiring.producer[slot]
    if graph.variables[slot] is None and not graph.spec(slot).shape:
        return hash(str(complex(store.values[slot])))
    if node == LEAF or not depth or graph.ops[node] is None:
        return slot
    return hash((graph.ops[node], *[_name(store, s, depth - 1) for s in graph.wiring.inputs[node]]))


def _is_zero(store: Store, slot: int) -> bool:
    return store.graph.variables[slot] is None and not store.values[slot].any()


def _sign(store: Store, slot: int) -> int:
    """That which all entries have now, or else zero."""
    value = store.values[slot]
    if value is None or value.dtype.kind == "c":
        return 0
    return 1 if (value > 0).all() else -1 if (value < 0).all() else 0
