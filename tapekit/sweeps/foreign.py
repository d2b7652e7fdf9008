"""Runs a block that is not tapekit's through its own methods.

Such a block finds its derivatives and flags on its block variables. So a step puts the sweep's
state there, calls the block, collects what it left, and puts back what was there before.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from math import prod
from typing import Any

import numpy as np

from tapekit.errors import MissingRuleError, TapeError
from tapekit.graph.origins import CONVERTED, Origin
from tapekit.ops.base import Shape, Value
from tapekit.sweeps import undeclared
from tapekit.sweeps.client_faults import announce_point, mended
from tapekit.sweeps.foreign_values import detached, zero_like
from tapekit.sweeps.plan import Plan, State
from tapekit.sweeps.store import ELSEWHERE, Store
from tapekit.sweeps.sweep import Sweep
from tapekit.sweeps.tlm_matrices import from_matrices, to_matrices

_CLEARED = {
    "adj_value": None,
    "tlm_value": None,
    "hessian_value": None,
    "tlm_matrix": None,
    "is_control": False,
    "is_control_dependent": False,
    "is_functional_dependency": True,
}


def _call(
    store: Store, node: int, method: str, controls: Collection[int] = (), **arguments: Any
) -> None:
    block = store.graph.blocks[node]
    outer, store.running_node = store.running_node, node
    token = CONVERTED.set(read := Origin(None))
    try:
        with mended(block, method):
            getattr(block, method)(**arguments)
    except NotImplementedError as error:
        if isinstance(error, TapeError):
            raise
        detail = f" It said: {error}." if error.args and isinstance(error.args[0], str) else ""
        pruning = ", and pass prune_replay=True" if method == "recompute" else ""
        raise MissingRuleError(
            f"{type(block).__name__} does not implement {method}.{detail} Give it the method "
            f"{method}_component, or choose controls and outputs whose path avoids it{pruning}."
        ) from error
    finally:
        store.running_node = outer
        CONVERTED.reset(token)
    if read.parents:
        undeclared.check(store, node, read.parents, controls)


@contextmanager
def _recomputed(store: Store, node: int) -> Iterator[None]:
    """Run a block. Until the exit, even the outputs that are controls hold what it computed."""
    outputs = store.graph.wiring.outputs[node]
    # A block skips all its outputs if one is marked as a control.
    marked = [v for slot in outputs if (v := store.graph.variables[slot]).is_control]
    try:
        for variable in marked:
            variable.is_control = False
        announce_point(store.graph.blocks[node], (id(store), store.epoch))
        _call(store, node, "recompute")
        yield
    finally:
        for variable in marked:
            variable.is_control = True
        for slot in outputs:
            if slot in store.held:
                store.restore_held(slot)


def replay(store: Store, node: int) -> None:
    outputs = store.graph.wiring.outputs[node]
    with _recomputed(store, node):
        pass
    for slot in outputs:
        if store.graph.specs[slot] is None and store.graph.variables[slot].finish_replay():
            store.values[slot] = ELSEWHERE
        store.stale[slot] = False


def has_matrix_method(block: Any) -> bool:
    return getattr(block, "_offers_tlm_matrix", False) is True


class Foreign:
    """The steps of one foreign node of a plan."""

    def __init__(self, plan: Plan, node: int, keep: bool = False, spent: Iterable[int] = ()):
        self.graph, self.node, self.keep = plan.graph, node, keep
        ins, outs = self.graph.wiring.inputs[node], self.graph.wiring.outputs[node]
        self.variables = {slot: self.graph.variables[slot] for slot in ins + outs}
        self.ins = [slot for slot in dict.fromkeys(ins) if slot in plan.active]
        self.outs = [slot for slot, active in zip(outs, plan.active_outputs(node)) if active]
        self.free, self.controls = plan.free, plan.free.intersection(ins)
        self.cut = [slot for slot in outs if slot in plan.free]
        """Outputs that are controls. To the block itself they are still what it computes."""
        self.spent = tuple(spent)

    @contextmanager
    def _lent(self, store: Store) -> Iterator[None]:
        """The block's variables, cleared of other sweeps' state and flagged for this one."""
        variables = self.variables.values()
        before = [[getattr(variable, name, None) for name in _CLEARED] for variable in variables]
        try:
            for variable in variables:
                for name, value in _CLEARED.items():
                    setattr(variable, name, value)
            for slot in self.ins + self.outs + self.cut:
                self.variables[slot].is_control_dependent = True
            for slot in self.controls:
                self.variables[slot].is_control = True
            is_overruled = not store.held.keys().isdisjoint(self.cut)
            with _recomputed(store, self.node) if is_overruled else nullcontext():
                yield
        finally:
            for variable, values in zip(variables, before):
                for name, value in zip(_CLEARED, values):
                    setattr(variable, name, value)

    def _put(self, name: str, slots: Sequence[int], state: State) -> None:
        for slot in slots:
            # The block may write into what it is given.
            setattr(self.variables[slot], name, detached(state[slot]))

    def _get(self, name: str, slot: int) -> Value:
        variable = self.variables[slot]
        value = getattr(variable, name)
        if value is None or self.graph.specs[slot] is None:
            return value
        return variable.as_derivative(value)

    def _pull(self, sweep: Sweep, state: State, name: str, method: str) -> None:
        for slot in self.ins:
            setattr(self.variables[slot], name, state[slot])
        _call(sweep.store, self.node, method, self.free, markings=True)
        for slot in self.ins:
            state[slot] = self._get(name, slot)
        if not self.keep:
            for slot in self.outs:
                state[slot] = None

    def adjoint(self, sweep: Sweep, state: State, out: int, ins: tuple[int, ...]) -> None:
        if any(state[slot] is not None for slot in self.outs):
            with self._lent(sweep.store):
                self._put("adj_value", self.outs, state)
                self._pull(sweep, state, "adj_value", "evaluate_adj")

    def hessian(self, sweep: Sweep, state: State, out: int, ins: tuple[int, ...]) -> None:
        adjoint = sweep.adjoint
        if all(state[slot] is None and adjoint[slot] is None for slot in self.outs):
            return
        with self._lent(sweep.store):
            if self.cut:
                # The sweep's tangents of those are the controls' directions, and not the block's.
                self._put("tlm_value", self.ins, sweep.tangent)
                _call(sweep.store, self.node, "evaluate_tlm", self.free, markings=True)
            self._put("adj_value", self.outs, adjoint)
            self._put("tlm_value", self.ins + self.outs, sweep.tangent)
            self._put("hessian_value", self.outs, state)
            for slot in self.outs:
                # Without a second-order adjoint, the block would skip its own curvature too.
                variable = self.variables[slot]
                if state[slot] is None and adjoint[slot] is not None:
                    variable.hessian_value = zero_like(adjoint[slot], variable)
                elif adjoint[slot] is None and state[slot] is not None:
                    variable.adj_value = zero_like(state[slot], variable)
            self._pull(sweep, state, "hessian_value", "evaluate_hessian")

    def tangent(self, sweep: Sweep, state: State, out: int, ins: tuple[int, ...]) -> None:
        if any(state[slot] is not None for slot in self.ins):
            if sweep.columns is None:
                results = self._push(sweep, state)
            elif has_matrix_method(self.graph.blocks[self.node]):
                results = self._push_matrices(sweep, state, sweep.columns)
            else:
                results = self._push_columns(sweep, state, sum(map(prod, sweep.columns)))
            for slot, result in zip(self.outs, results):
                state[slot] = result
        for slot in self.spent:
            state[slot] = None

    def _push(self, sweep: Sweep, tangents: State) -> list[Value]:
        if all(tangents[slot] is None for slot in self.ins):
            return [None] * len(self.outs)
        with self._lent(sweep.store):
            self._put("tlm_value", self.ins, tangents)
            _call(sweep.store, self.node, "evaluate_tlm", self.free, markings=True)
            return [self._get("tlm_value", slot) for slot in self.outs]

    def _push_columns(self, sweep: Sweep, state: State, width: int) -> list[Value]:
        columns = [
            self._push(sweep, {s: None if state[s] is None else state[s][k] for s in self.ins})
            for k in range(width)
        ]
        results: list[Value] = []
        for position, slot in enumerate(self.outs):
            spec, tangents = self.graph.specs[slot], [column[position] for column in columns]
            if spec is None:
                results.append(tangents)
            else:
                zero = np.zeros(spec.shape, spec.dtype)
                stacked = np.array([zero if t is None else t for t in tangents])
                results.append(stacked.reshape((width, *spec.shape)))
        return results

    def _push_matrices(self, sweep: Sweep, state: State, columns: Sequence[Shape]) -> list[Value]:
        graph, variables = self.graph, self.variables
        with self._lent(sweep.store):
            for slot in self.ins:
                variables[slot].tlm_matrix = to_matrices(graph, slot, state[slot], columns)
            _call(sweep.store, self.node, "evaluate_tlm_matrix", self.free, markings=True)
            return [from_matrices(graph, s, variables[s].tlm_matrix, columns) for s in self.outs]
