"""A block that is not tapekit's as an operation, and its first two derivatives as three more.

Such a block finds its values, derivatives and flags on its block variables. So each of these puts
its operands there, calls the block, collects what it left, and puts back what was there before.
A derivative of a foreign type may be None, which is zero.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from itertools import compress
from math import prod
from typing import Any

import numpy as np
from pyadjoint.block_variable import BlockVariable

from tapekit.context import THREAD
from tapekit.errors import MissingRuleError
from tapekit.graph.graph import Graph
from tapekit.ir.builder import Tangents, Var, present, spread
from tapekit.ir.op import Op
from tapekit.ir.types import Mask, Shape, Slots, Value, Values, is_continuous
from tapekit.ops.arithmetic import Derived
from tapekit.ops.clients import unborrowed
from tapekit.ops.foreign_values import detached, zero_like
from tapekit.sweeps.foreign_calls import call, has_matrix_method, lent, recomputed, replay_block
from tapekit.sweeps.foreign_vectors import from_matrices, to_matrices
from tapekit.sweeps.store import Store

COLUMNS: ContextVar[Sequence[Shape] | None] = ContextVar("columns", default=None)
"""While tangents have a batch axis: the shapes of the inputs whose entries that axis runs over."""

SWEEP_STATE: dict[str, Any] = {
    **dict.fromkeys(["adj_value", "tlm_value", "hessian_value", "tlm_matrix"]),
    **dict.fromkeys(["is_control", "is_control_dependent", "is_functional_dependency"], False),
}
"""What pyadjoint's sweeps keep on a block variable, each with its value between sweeps."""

_CLEARED = SWEEP_STATE | {"is_functional_dependency": True}


def _store() -> Store:
    store: Store = THREAD.context.running[-1]
    return store


class Foreign(Op):
    """A foreign block, run on the store that is being swept. The `free` slots are controls."""

    is_multiple = has_effect = True

    def __init__(self, graph: Graph, number: int, free: frozenset[int]) -> None:
        self.graph, self.number, self.free = graph, number, free
        self.name = type(graph.blocks[number]).__name__
        read, self.written = graph.wiring.inputs[number], graph.wiring.outputs[number]
        self.declared = tuple(dict.fromkeys(read))
        self.ins = tuple(dict.fromkeys([*read, *self._referred(read)]))
        self.outs = tuple([slot for slot in self.written if slot not in free])
        self.cut = [slot for slot in self.written if slot in free]
        """Outputs that are controls. To the block itself they are still what it computes."""
        self.varying = [slot for slot in self.outs if is_continuous(graph.specs[slot])]
        self.variables = {slot: graph.variables[slot] for slot in read + self.written}

    def _referred(self, slots: Slots) -> Iterator[int]:
        """Slots that these only refer to, as a Firedrake boundary condition does to its value."""
        for slot in slots:
            other = getattr(self.graph.variables[slot], "_checkpoint", None)
            home = isinstance(other, BlockVariable) and getattr(other, "home", None)
            if home and home.wiring is self.graph.wiring:
                yield other.slot  # type: ignore[union-attr]

    def apply(self, *xs: Value) -> Value:
        store = _store()
        with lent(store, zip(self.ins, xs), self.written):
            self.graph.blocks[self.number].reset()
            replay_block(store, self.number)
            # The source of a borrowed value is out of date again when this call has ended.
            return [unborrowed(store.get(slot)) for slot in self.outs]

    def jvp(self, ts: Tangents, y: Any, xs: Sequence[Var]) -> Tangents:
        given = {slot: t for slot, t in zip(self.declared, ts) if t is not None}
        if not given:
            return [None] * len(y)
        specs = [self.graph.specs[slot] for slot in self.varying]
        op, operands = _Tangent(self, list(given)), [*given.values(), *xs, *y]
        found = xs[0].builder.add_multiple(op, specs, operands)
        return spread(found, [slot in self.varying for slot in self.outs])


class _Derivative(Derived):
    """Its operands are some derivatives, and then the block's inputs and outputs."""

    is_multiple = True

    def __init__(self, block: Foreign, ins: list[int]) -> None:
        self.block, self.name, self.ins, self.outs = block, block.name, ins, block.varying
        self.slots = block.ins + block.outs

    def jvp(self, ts: Tangents, y: Any, xs: Sequence[Var]) -> Tangents:
        raise MissingRuleError(
            f"The {self.block.graph.describe(self.block.number)} is a pyadjoint block, which has "
            f"two orders of derivatives and no third. Write that part as taped code, which has "
            f"every order."
        )

    @contextmanager
    def _lent(self, operands: Values) -> Iterator[None]:
        """Set the block's variables up for this sweep, and restore them afterwards."""
        block, store = self.block, _store()
        variables = block.variables.values()
        before = [[getattr(variable, name, None) for name in _CLEARED] for variable in variables]
        try:
            for variable in variables:
                for name, value in _CLEARED.items():
                    setattr(variable, name, value)
            for slot in self.ins + self.outs + block.cut:
                block.variables[slot].is_control_dependent = True
            for slot in block.free.intersection(block.declared):
                block.variables[slot].is_control = True
            is_overruled = not store.held.keys().isdisjoint(block.cut)
            with (
                lent(store, zip(self.slots, operands[-len(self.slots) :])),
                recomputed(store, block.number) if is_overruled else nullcontext(),
            ):
                yield
        finally:
            for variable, values in zip(variables, before):
                for name, value in zip(_CLEARED, values):
                    setattr(variable, name, value)

    def _call(self, method: str) -> None:
        call(_store(), self.block.number, method, self.block.free, markings=True)

    def _put(self, name: str, values: Mapping[int, Value]) -> None:
        for slot, value in values.items():
            # The block may write into what it is given.
            setattr(self.block.variables[slot], name, detached(value))

    def _get(self, name: str, slot: int) -> Value:
        variable = self.block.variables[slot]
        value = getattr(variable, name)
        if value is None or self.block.graph.specs[slot] is None:
            return value
        return variable.as_derivative(value)

    def _filled(self, slots: Sequence[int], values: Values, batch: Shape = ()) -> list[Value]:
        """`values` with zeros in place of None, which tapekit's own operations do not take."""
        specs = map(self.block.graph.specs.__getitem__, slots)
        return [
            np.zeros(batch + spec.shape, spec.dtype)[()] if spec and value is None else value
            for spec, value in zip(specs, values)
        ]

    def _cotangents(self, name: str, method: str, sums: Mapping[int, Value]) -> list[Value]:
        for slot, value in sums.items():
            setattr(self.block.variables[slot], name, value)
        self._call(method)
        return self._filled(self.ins, [self._get(name, slot) for slot in self.ins])


class _Tangent(_Derivative):
    accumulates = True

    def apply(self, *xs: Value) -> Value:
        ts, columns, graph = dict(zip(self.ins, xs)), COLUMNS.get(), self.block.graph
        if columns is None:
            return self._filled(self.outs, self._tangents(ts, xs))
        width = sum(map(prod, columns))
        if has_matrix_method(graph.blocks[self.block.number]):
            return self._filled(self.outs, self._tangent_matrices(ts, xs, columns), (width,))
        rows = [
            self._filled(
                self.outs, self._tangents({s: t if t is None else t[k] for s, t in ts.items()}, xs)
            )
            for k in range(width)
        ]
        return [
            [row[k] for row in rows]
            if spec is None
            else np.array([row[k] for row in rows]).reshape((width, *spec.shape))
            for k, spec in enumerate(map(graph.specs.__getitem__, self.outs))
        ]

    def _tangents(self, ts: Mapping[int, Value], xs: Values) -> list[Value]:
        if all(t is None for t in ts.values()):
            return [None] * len(self.outs)
        with self._lent(xs):
            self._put("tlm_value", ts)
            self._call("evaluate_tlm")
            return [self._get("tlm_value", slot) for slot in self.outs]

    def _tangent_matrices(
        self, ts: Mapping[int, Value], xs: Values, columns: Sequence[Shape]
    ) -> list[Value]:
        graph, variables = self.block.graph, self.block.variables
        with self._lent(xs):
            for slot, t in ts.items():
                variables[slot].tlm_matrix = to_matrices(graph, slot, t, columns)
            self._call("evaluate_tlm_matrix")
            return [from_matrices(graph, s, variables[s].tlm_matrix, columns) for s in self.outs]

    def transposed(self, g: Tangents, xs: Sequence[Var], linear: Mask) -> Tangents:
        return self.accumulated([None] * len(xs), g, xs, linear)

    def accumulated(self, sums: Tangents, g: Tangents, xs: Sequence[Var], linear: Mask) -> Tangents:
        count = len(self.ins)
        op = _Cotangent(
            self.block, self.ins, [*compress(self.outs, g)], [*compress(self.ins, sums)]
        )
        operands = [*present(g), *present(sums[:count]), *xs[count:]]
        totals = xs[0].builder.add_multiple(op, [x.spec for x in xs[:count]], operands)
        return [*totals, *[None] * (len(xs) - count)]


class _Cotangent(_Derivative):
    """The VJP, from the cotangents of the `weighted` outputs.

    It adds to the sums so far of the `summed` inputs.
    """

    has_effect = True  # The block remembers what its second order reads.

    def __init__(self, block: Foreign, ins: list[int], weighted: list[int], summed: list[int]):
        super().__init__(block, ins)
        self.weighted, self.summed = weighted, summed

    def apply(self, *xs: Value) -> Value:
        gs, sums = _by_slot(xs, self.weighted, self.summed)
        if all(g is None for g in gs.values()):
            return self._filled(self.ins, list(map(sums.get, self.ins)))
        with self._lent(xs):
            self._put("adj_value", gs)
            return self._cotangents("adj_value", "evaluate_adj", sums)

    def jvp(self, ts: Tangents, y: Any, xs: Sequence[Var]) -> Tangents:
        parts = _by_slot(ts, self.weighted, self.summed, self.slots)
        parts[2] = {s: t for s, t in parts[2].items() if s in self.block.variables}
        given = [{slot: t for slot, t in part.items() if t is not None} for part in parts]
        op = _SecondOrder(self.block, self.ins, [self.weighted, *map(list, given)])
        derivatives = [*xs[: len(self.weighted)], *[t for part in given for t in part.values()]]
        operands = [*derivatives, *xs[-len(self.slots) :]]
        return xs[0].builder.add_multiple(op, [each.spec for each in y], operands)


class _SecondOrder(_Derivative):
    """The JVP of a `_Cotangent`, which has to have run first, since the block remembers it.

    `groups` lists the slots of the operands: cotangents, their tangents, sums so far, and tangents.
    """

    def __init__(self, block: Foreign, ins: list[int], groups: list[list[int]]) -> None:
        super().__init__(block, ins)
        self.groups = groups

    def apply(self, *xs: Value) -> Value:
        block, (gs, hs, sums, ts) = self.block, _by_slot(xs, *self.groups)
        if all(value is None for value in (*gs.values(), *hs.values())):
            return self._filled(self.ins, list(map(sums.get, self.ins)))
        with self._lent(xs):
            if block.cut:
                # The sweep's tangents of those are the controls' directions, and not the block's.
                self._put("tlm_value", {s: t for s, t in ts.items() if s in block.declared})
                self._call("evaluate_tlm")
            for name, values in ("adj_value", gs), ("tlm_value", ts), ("hessian_value", hs):
                self._put(name, values)
            for slot in self.outs:
                # Without a second-order adjoint, the block would skip its own curvature too.
                variable, g, h = block.variables[slot], gs.get(slot), hs.get(slot)
                if h is None and g is not None:
                    variable.hessian_value = zero_like(g, variable)
                elif g is None and h is not None:
                    variable.adj_value = zero_like(h, variable)
            return self._cotangents("hessian_value", "evaluate_hessian", sums)


def _by_slot(operands: Values, *groups: Sequence[int]) -> list[dict[int, Any]]:
    given = iter(operands)
    return [dict(zip(slots, given)) for slots in groups]
