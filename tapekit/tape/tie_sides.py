"""Gives the kinks of one quantity the same side of its tie.

`maximum` splits a tie and `abs` takes a side, so each is right among its own kind. Together they
would give `maximum(x, 0) + log1p(exp(-abs(x)))` no slope at zero. So all kinks of a quantity whose
`abs` is on the tape take the side of that `abs`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from weakref import WeakKeyDictionary

import numpy as np

from tapekit.graph.wiring import LEAF
from tapekit.ops.elementwise import Elementwise, elementwise
from tapekit.ops.ufuncs import ONE_SIDED
from tapekit.sweeps.store import Store
from tapekit.tape.variables import FloatVariable

_FACTORS = 6
"""How many factors and signs are taken off a quantity."""
_DEPTH = 2
"""How many operations back two values are compared, to see that they are one."""
_NUMBERS = float, np.integer


def align(store: Store, node: int) -> None:
    """Call it for a new node that may be a kink. It may change the rules of earlier ones."""
    if (op := store.graph.ops[node]) is not None and (op.name, 1) in ONE_SIDED:
        if store not in _KINKS:
            _KINKS[store] = _Kinks()
        _KINKS[store].add(store, node)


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
    if (rule := ONE_SIDED[op.name, side]) is not op.rule:
        graph.ops[node] = elementwise(rule, op.shapes)


def _quantity(store: Store, slot: int, less: int | None = None) -> tuple[Hashable, int]:
    """A name for `slot - less` that its multiples share, and the sign of this multiple."""
    graph, sign = store.graph, 1
    for _ in range(_FACTORS):
        if less is not None and _is_zero(store, slot):
            slot, sign = less, -sign
        elif less is not None and not _is_zero(store, less):
            break
        less, node = None, graph.wiring.producer[slot]
        if node == LEAF or not isinstance(op := graph.ops[node], Elementwise):
            break
        operands = graph.wiring.inputs[node]
        if _is_reflected(op) or (op.name == "multiply" and _is_constant(store, operands[0])):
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


def _is_reflected(op: Elementwise) -> bool:
    """As the blocks of an `AdjFloat` on the right of an operator are."""
    return op.name in ("subtract", "divide") and next(iter(op.rule.first)) == 1


def _is_constant(store: Store, slot: int) -> bool:
    """pyadjoint makes a new `AdjFloat` of each plain number that it meets."""
    variable, wiring = store.graph.variables[slot], store.graph.wiring
    if type(variable) is FloatVariable and wiring.producer[slot] == LEAF:
        return len(wiring.consumers[slot]) == 1
    return variable is None


def _name(store: Store, slot: int, depth: int = _DEPTH) -> int:
    """Equal for values that are computed alike, as each `x[0]` is."""
    graph, value = store.graph, store.values[slot]
    if (node := graph.wiring.producer[slot]) == LEAF:
        is_number = isinstance(value, _NUMBERS) and _is_constant(store, slot)
        return hash(float(value).hex()) if is_number else slot
    if not depth or (op := graph.ops[node]) is None:
        return slot
    return hash((op, *[_name(store, s, depth - 1) for s in graph.wiring.inputs[node]]))


def _is_zero(store: Store, slot: int) -> bool:
    return _is_constant(store, slot) and not np.count_nonzero(store.values[slot])


def _sign(store: Store, slot: int) -> int:
    """That which all entries have now, or else zero."""
    if isinstance(value := store.values[slot], _NUMBERS):
        return 1 if value > 0 else -1 if value < 0 else 0
    if value is None or value.dtype.kind not in "iuf":
        return 0
    return 1 if (value > 0).all() else -1 if (value < 0).all() else 0
