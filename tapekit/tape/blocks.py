"""The base of users' blocks, and the one block class of all of tapekit's own operations."""

from __future__ import annotations

from typing import Any, cast

import pyadjoint

from tapekit.errors import TapeError
from tapekit.graph.columns import Column
from tapekit.graph.graph import Graph
from tapekit.ir.op import Op
from tapekit.ir.types import Slots, Values
from tapekit.ops.arithmetic import Kink
from tapekit.ops.ufuncs import SPLIT_ABS
from tapekit.sweeps.point import Point
from tapekit.sweeps.replay import refresh
from tapekit.sweeps.split_abs import with_split_abs
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Seeds, Subgraph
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
    """The block of one of tapekit's operations. Only pyadjoint's own loops call its methods."""

    __slots__ = ("op",)

    def __init__(self, op: Op, variables: Column[Any], inputs: Slots, output: int) -> None:
        super().__init__(variables, inputs, output)
        self.op = op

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

    def _point(self, markings: bool) -> _BlockPoint:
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
        function = Subgraph(
            graph,
            inputs,
            [output.slot],
            slots,
            graph.wiring.producer[output.slot : output.slot + 1],
        )
        return _BlockPoint(store, with_split_abs(store, function, is_one_block=True))

    def evaluate_adj(self, markings: bool = False) -> None:
        if self.get_outputs()[0].adj_value is not None:
            point = self._point(markings)
            point.deliver(point.gradient(point.of_output("adj_value")), "add_adj_output")

    def evaluate_tlm(self, markings: bool = False) -> None:
        if any(variable.tlm_value is not None for variable in self.get_dependencies()):
            point = self._point(markings)
            (tangent,) = point.tangent(point.of_inputs("tlm_value"))
            if tangent is not None:
                self.get_outputs()[0].add_tlm_output(tangent)

    def evaluate_hessian(self, markings: bool = False) -> None:
        output = self.get_outputs()[0]
        if output.hessian_value is not None or output.adj_value is not None:
            point = self._point(markings)
            store, nodes = point.store, point.function.nodes
            for op, inputs, _, _ in nodes if self.op.name in SPLIT_ABS else ():
                if op.splits and cast(Kink, op).is_tied([store.values[inputs[0]]]):
                    raise TapeError(
                        "An abs is at zero beside a maximum or minimum, so its Hessian cannot be "
                        "taken block by block. Use tapekit's Tape and ReducedFunctional."
                    )
            g, t = point.of_output("adj_value"), point.of_inputs("tlm_value")
            point.deliver(
                point.hessian(g, t, point.of_output("hessian_value")), "add_hessian_output"
            )


Graph.new_block = OpBlock


class _BlockPoint(Point):
    """The derivatives of one block, with seeds and results on its block variables."""

    def of_inputs(self, name: str) -> Seeds:
        return self._seeds(self.function.inputs, name)

    def of_output(self, name: str) -> Seeds:
        return self._seeds(self.function.outputs, name)

    def _seeds(self, slots: Slots, name: str) -> Seeds:
        variables = self.store.graph.variables
        values = {slot: getattr(variables[slot], name) for slot in slots}
        return {s: variables[s].as_derivative(v) for s, v in values.items() if v is not None}

    def deliver(self, results: Values, method: str) -> None:
        for slot, result in zip(self.function.inputs, results):
            if result is not None:
                getattr(self.store.graph.variables[slot], method)(result)

    def _refuse_kinks(self) -> None:
        """Nothing is refused, since what follows the block is not known here."""
