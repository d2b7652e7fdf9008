"""The base of users' blocks, and the one block class of all of tapekit's own operations."""

from __future__ import annotations

from typing import Any

import pyadjoint

from tapekit.errors import TapeError
from tapekit.graph.graph import Graph
from tapekit.ops.base import Op, Value
from tapekit.ops.ufuncs import SPLIT_ABS
from tapekit.sweeps import adjoint, hessian, tangent
from tapekit.sweeps.plan import Keep, Plan, State
from tapekit.sweeps.replay import refresh
from tapekit.sweeps.split_abs import with_split_abs
from tapekit.sweeps.store import Store
from tapekit.sweeps.tie_sides import has_ties
from tapekit.tape.internals import BlockBase
from tapekit.tape.recorder import recorder_of_variable


class Block(pyadjoint.Block):
    """`pyadjoint.Block`, with optional methods that give a whole Jacobian in one call.

    Without them, a Jacobian goes through `evaluate_tlm_component` column by column.

    Args:
        ad_block_tag: A tag, by which `Tape.get_blocks` finds the block.

    >>> import tapekit as tk
    >>> class Double(tk.Block):
    ...     def evaluate_adj_component(self, inputs, adj_inputs, *rest):
    ...         return 2 * adj_inputs[0]
    >>> with tk.push_tape() as tape:
    ...     x, y, block = tk.array(3.0), tk.array(6.0), Double()
    ...     block.add_dependency(x)
    ...     _ = tape.add_block(block)
    ...     block.add_output(y.create_block_variable())
    >>> tk.compute_gradient(y, tk.Control(x))
    2.0
    """

    @property
    def _offers_tlm_matrix(self) -> bool:
        kind = type(self)
        return (
            kind.evaluate_tlm_matrix_component is not Block.evaluate_tlm_matrix_component
            or kind.evaluate_tlm_matrix is not Block.evaluate_tlm_matrix
        )

    def evaluate_tlm_matrix(self, markings: bool = False) -> None:
        dependencies = self.get_dependencies()
        matrices = [getattr(variable, "tlm_matrix", None) for variable in dependencies]
        outputs = enumerate(self.get_outputs())
        relevant = [(i, v) for i, v in outputs if v.is_control_dependent or not markings]
        if not relevant or all(matrix is None for matrix in matrices):
            return
        with pyadjoint.stop_annotating():
            inputs = [variable.saved_output for variable in dependencies]
            prepared = self.prepare_evaluate_tlm_matrix(inputs, matrices, relevant)
            for index, variable in relevant:
                variable.tlm_matrix = self.evaluate_tlm_matrix_component(
                    inputs, matrices, variable, index, prepared
                )

    def prepare_evaluate_tlm_matrix(
        self, inputs: list[Any], tlm_inputs: list[Any], relevant_outputs: list[tuple[int, Any]]
    ) -> Any:
        """Work that all outputs share. Its result is passed on as `prepared`."""
        return None

    def evaluate_tlm_matrix_component(
        self,
        inputs: list[Any],
        tlm_inputs: list[Any],
        block_variable: Any,
        idx: int,
        prepared: Any = None,
    ) -> Any:
        """The `tlm_matrix` of output `idx`, from that of each dependency in `tlm_inputs`.

        A `tlm_matrix` is None for zero, or a list with an array for each input of the sweep, of
        shape `value.shape + input.shape`.
        """
        raise NotImplementedError


class OpBlock(BlockBase):
    """A node with an operation. Sweeps go around it; these methods serve pyadjoint's own loops."""

    __slots__ = ("op",)
    op: Op

    @property
    def tf_name(self) -> str:
        return self.op.name

    def __str__(self) -> str:
        return self.op.name

    def _store(self) -> tuple[Store, Any]:
        (output,) = self.get_outputs()
        recorder = recorder_of_variable(output)
        if recorder is None:
            raise TapeError(f"The tape that recorded this {self.op.name!r} block is gone.")
        return recorder.store, output

    def recompute(self, markings: bool = False) -> None:
        # The store knows what is stale, and computes it when it is read.
        store, output = self._store()
        if output.slot in store.held and not output.is_control:
            store.release(output.slot)
        if self.op.is_guard:
            refresh(store, fresh=[output.slot])

    def _plan(self, markings: bool) -> tuple[Store, Any, Plan]:
        store, output = self._store()
        graph = store.graph
        slots = graph.wiring.inputs[graph.wiring.producer[output.slot]]
        refresh(store, fresh=[output.slot, *slots])
        inputs = [
            slot
            for slot in dict.fromkeys(slots)
            if (variable := graph.variables[slot]) and graph.spec(slot).continuous
            if variable.is_control_dependent or not markings
        ]
        plan = Plan(graph, inputs, [output.slot], frozen=slots)
        return store, output, with_split_abs(store, plan, is_one_block=True)

    def evaluate_adj(self, markings: bool = False) -> None:
        if self.get_outputs()[0].adj_value is not None:
            store, _, plan = self._plan(markings)
            state = adjoint.run(store, plan, _seeds(plan.graph, plan.outputs, "adj_value"))
            _deliver(plan, state, "add_adj_output")

    def evaluate_tlm(self, markings: bool = False) -> None:
        if any(variable.tlm_value is not None for variable in self.get_dependencies()):
            store, output, plan = self._plan(markings)
            state = tangent.run(store, plan, _seeds(plan.graph, plan.inputs, "tlm_value"))
            if state[output.slot] is not None:
                output.add_tlm_output(state[output.slot])

    def evaluate_hessian(self, markings: bool = False) -> None:
        output = self.get_outputs()[0]
        if output.hessian_value is not None or output.adj_value is not None:
            store, output, plan = self._plan(markings)
            if self.op.name in SPLIT_ABS and has_ties(store, plan):
                raise TapeError(
                    "An abs is at zero beside a maximum or minimum, so its Hessian cannot be taken "
                    "block by block. Use tapekit's Tape and ReducedFunctional."
                )
            weights = _seeds(plan.graph, plan.outputs, "adj_value")
            first = hessian.prepare(store, plan, adjoint.run(store, plan, weights, Keep.EVERYTHING))
            directions = _seeds(plan.graph, plan.inputs, "tlm_value")
            tangents = tangent.run(store, plan, directions, Keep.EVERYTHING)
            seeds = _seeds(plan.graph, plan.outputs, "hessian_value")
            _deliver(plan, hessian.run(store, plan, first, tangents, seeds), "add_hessian_output")


def _seeds(graph: Graph, slots: tuple[int, ...], name: str) -> dict[int, Value]:
    values = {slot: getattr(graph.variables[slot], name) for slot in slots}
    return {s: graph.variables[s].as_derivative(v) for s, v in values.items() if v is not None}


def _deliver(plan: Plan, state: State, method: str) -> None:
    for slot in plan.inputs:
        if state[slot] is not None:
            getattr(plan.graph.variables[slot], method)(state[slot])
