"""Checks whether the *loose* switches make jumps: those on a field, which steps do not locate.

Upwinding and limiters switch somewhere in every step, but stay continuous, and then a gradient
needs no location. Only the entrywise operations around a switch decide that. So each entry that has
switched is bisected across its step, all such entries at once.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from tapekit.backends.interpreter import Executable
from tapekit.ir.function import Function, Node, memoised
from tapekit.ir.pruning import pruned
from tapekit.ir.types import Mask, Shape, Slots, Value, Values
from tapekit.ode.history import Leg
from tapekit.ode.right_side import differs
from tapekit.ode.smooth import Smooth, can_move
from tapekit.ode.switches import numpy_name
from tapekit.ops.elementwise import Elementwise
from tapekit.ops.indexing import Locate

_BISECTIONS = 14, 36
"""For all entries, and then for those that look like jumps."""
_JUMP = 1e-3
"""Relative to the change over the step."""
_ROUNDING = 1e-12
"""Relative to the largest entry."""
_BATCH, _MOST_CROSSINGS = 50_000, 50
_TABLES = {"take": 0, "searchsorted": 0, "digitize": 1, "astype": None, "round": None}
"""The other operations that act entry by entry, and the operand that each reads as a whole."""

Points = dict[int, Value]


def _is_entrywise(node: Node, moving: set[int]) -> bool:
    op, inputs = node.op, node.inputs
    if isinstance(op, Elementwise | Locate):
        return isinstance(op, Elementwise) or len(op.template) == 1
    table = _TABLES.get(name := numpy_name(op))
    return name in _TABLES and len(inputs) < 3 and (table is None or inputs[table] not in moving)


class _Region:
    """The entrywise nodes of one shape that lead to or from some of the `switches`."""

    def __init__(self, function: Function, moving: set[int], shape: Shape, switches: Slots) -> None:
        self.shape, self.switches, specs = shape, switches, function.specs
        nodes = [n for n in function.nodes if n.outputs[0] in moving and _is_entrywise(n, moving)]
        nodes, after = [n for n in nodes if specs[n.outputs[0]].shape == shape], set(switches)  # type: ignore[union-attr]
        for node in nodes:
            after.update(() if after.isdisjoint(node.inputs) else node.outputs)
        own = {node.outputs[0] for node in nodes}
        read = {s for node in function.nodes if node.outputs[0] not in own for s in node.inputs}
        self.exits = sorted(after & read.union(function.outputs[:1]))
        self.nodes = pruned(function.replace(nodes, (), [*self.exits, *switches])).nodes
        tables = {n.inputs[k] for n in self.nodes if (k := _TABLES.get(n.op.name)) is not None}
        self.tables = sorted(tables)
        self.leaves = sorted({s for node in self.nodes for s in node.inputs} - own - tables)

    def gathered(self, values: Points, where: Value) -> list[Value]:
        return [np.broadcast_to(values[slot], self.shape)[where] for slot in self.leaves]

    def _at(self, tables: Points, ends: Any, fraction: Value) -> tuple[Value, Value]:
        """The switches, and the values that leave the region, with a column for each entry."""
        values = dict(tables)
        for slot, a, b in zip(self.leaves, *ends):
            values[slot] = (
                np.where(a == b, a, a + fraction * (b - a)) if a.dtype.kind in "fc" else a
            )
        for op, inputs, (output,), _ in self.nodes:
            run = op.rule.function if isinstance(op, Elementwise) else op.apply
            values[output] = run(*[values[slot] for slot in inputs])
        sides, exits = ([values[slot] for slot in own] for own in (self.switches, self.exits))
        return np.array(sides, float), 1.0 * np.array(exits).reshape(-1, len(fraction))

    def _bisected(self, tables: Points, ends: Any, low: Value, high: Value, count: int) -> Any:
        sides = self._at(tables, ends, low)[0]
        for _ in range(count):
            middle = (low + high) / 2
            is_past = differs(sides, self._at(tables, ends, middle)[0]).any(0)
            low, high = np.where(is_past, low, middle), np.where(is_past, middle, high)
        return low, high

    def has_jump(self, tables: Points, ends: Any) -> bool:
        """`ends` are the leaves of some entries, at the start and at the end of their steps."""
        start = np.zeros(len(ends[0][0]))
        for _ in range(_MOST_CROSSINGS):
            (sides, first), (later, last) = (
                self._at(tables, ends, x) for x in (start, 0 * start + 1)
            )
            floor = _ROUNDING * abs(last).max(1, keepdims=True, initial=0, where=np.isfinite(last))
            if not (switches := differs(sides, later).any(0)).any():
                return False
            ends, first, last = _picked(ends, switches), first[:, switches], last[:, switches]
            low, start = self._bisected(
                tables, ends, start[switches], 0 * start[switches] + 1, _BISECTIONS[0]
            )
            before, after = (self._at(tables, ends, x)[1] for x in (low, start))
            limit = _JUMP * (abs(before - first) + abs(last - after)) + floor
            if (is_steep := (abs(after - before) > limit).any(0)).any():
                few = _picked(ends, is_steep)
                bracket = self._bisected(
                    tables, few, low[is_steep], start[is_steep], _BISECTIONS[1]
                )
                before, after = (self._at(tables, few, x)[1] for x in bracket)
                if np.any(abs(after - before) > limit[:, is_steep]):
                    return True
        return False


def _picked(ends: Any, where: Value) -> Any:
    return [[x[where] for x in end] for end in ends]


class _Survey:
    """The loose switches of one branch that move with a derivative."""

    def __init__(self, form: Smooth, varying: Mask) -> None:
        self._form, switches = form, [s for s in form.loose if can_move(s.reads, varying)]
        self.sides = tuple([switch.node.outputs[0] for switch in switches])
        doubtful = [switch.node for switch in switches if not switch.is_kink]
        self.opaque = [n.outputs[0] for n in doubtful if not _is_entrywise(n, form.moving)]
        self.can_jump, function = bool(doubtful), form.part((*form.slope.outputs, *self.sides))
        by_shape: dict[Shape, Slots] = {}
        for (slot,) in (node.outputs for node in doubtful if node.outputs[0] not in self.opaque):
            shape = function.specs[slot].shape  # type: ignore[union-attr]
            by_shape[shape] = (*by_shape.get(shape, ()), slot)
        self.regions = [_Region(function, form.moving, *item) for item in by_shape.items()]
        self._slots = (*self.sides, *{s for r in self.regions for s in r.leaves + r.tables})

    @cached_property
    def _run(self) -> Executable:
        return Executable(pruned(self._form.part(self._slots)))

    def steps(self, leg: Leg) -> Iterator[tuple[Points, Points]]:
        """The values at the start and at the end of each."""
        states, last = [*leg.rows[:, 0], leg.at(leg.nodes[-1:])[0]], None
        for t, y in zip(leg.nodes, states):
            values = dict(zip(self._slots, leg.regime.run(self._run, t, y)))
            if last is not None:
                yield last, values
            last = values


_survey = memoised(_Survey)


def roughness(legs: Iterable[Leg], varying: Mask, many: int) -> float:
    """How many kinks the steps have passed over, up to about `many`. Infinite if one is a jump.

    `varying` says which parameters have derivatives.
    """
    kinks = 0
    for leg in legs:
        survey = _survey(leg.regime.form, varying[leg.regime.own])
        batches: list[list[Values]] = [[] for _ in survey.regions]
        for k, (a, b) in enumerate(survey.steps(leg) if survey.sides else (), 1):
            if kinks > many and not survey.can_jump:
                break
            changes = {slot: differs(a[slot], b[slot]) for slot in survey.sides}
            kinks += sum(map(np.count_nonzero, changes.values()))
            if any(changes[slot].any() for slot in survey.opaque):
                return np.inf
            for region, batch in zip(survey.regions, batches):
                if (where := np.any([changes[slot] for slot in region.switches], 0)).any():
                    batch.append((region.gathered(a, where), region.gathered(b, where)))
                if batch and (k == len(leg.widths) or sum(len(x[0][0]) for x in batch) > _BATCH):
                    ends = [list(map(np.concatenate, zip(*end))) for end in zip(*batch)]
                    if region.has_jump({slot: a[slot] for slot in region.tables}, ends):
                        return np.inf
                    batch.clear()
    return kinks
