"""The sweeps of a tape, and the state that they keep on its block variables."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import numpy as np

from tapekit.graph.graph import Graph
from tapekit.ir.types import Slots
from tapekit.sweeps.turns import Use, in_turn
from tapekit.tape.groups import flattened
from tapekit.tape.internals import TapeBase, announce_replay, package_data, progress_of
from tapekit.tape.path import Path
from tapekit.tape.recorder import Recorder
from tapekit.tape.relevance import Relevance, flagged
from tapekit.tape.seeded import SeededSweeps
from tapekit.tape.variables import variable_of, variables_of

Method = Callable[..., None]


def _or_by_position(*names: str) -> Callable[[Method], Method]:
    """Lets a sweep take pyadjoint's arguments `names` by position. They are flags or numbers."""

    def decorate(sweep: Method) -> Method:
        @wraps(sweep)
        def either(self: Sweeping, *given: Any, **named: Any) -> None:
            if 0 < len(given) <= len(names) and isinstance(given[0], int | np.integer | np.bool_):
                given, named = (), dict(zip(names, given), **named)
            in_turn(self._recorder.store, Use.DERIVATIVE, sweep, self, *given, **named)

        return either

    return decorate


class Sweeping(TapeBase, Relevance):
    """The part of `Tape` that reads a recording."""

    _recorder: Recorder
    _hidden: list[Any]
    """The blocks that `optimize` took off the list. Other functionals may still need them."""
    _marked: tuple[Any, Any] = None, None
    """The controls and the functional that pyadjoint's drivers have marked."""

    @property
    def _graph(self) -> Graph:
        return self._recorder.store.graph

    def _variables(self) -> Iterable[Any]:
        """The block variables that exist so far. Others are made on demand."""
        nodes, graph = self._within(), self._graph
        if nodes is None:
            return list(graph.variables.made.values())
        slots = graph.wiring.read_by(nodes) | graph.wiring.written_by(nodes)
        return filter(None, map(graph.variables.made.get, slots))

    def _clear(self, name: str) -> None:
        for variable in self._variables():
            if getattr(variable, name, None) is not None:
                setattr(variable, name, None)

    def reset_variables(self, types: Any = None) -> None:
        types = ("adjoint",) if types is None else (types,) if isinstance(types, str) else types
        names = {"adjoint": "adj_value", "tlm": "tlm_value", "hessian": "hessian_value"}
        for kind in {*names, "tlm_matrix"}.intersection(types):
            self._clear(names.get(kind, kind))
        graph = self._recorder.store.graph
        for node in self._foreign_nodes():
            graph.blocks[node].reset_variables(types)

    def reset_tlm_values(self) -> None:
        self.reset_variables("tlm")

    def reset_hessian_values(self) -> None:
        self.reset_variables("hessian")

    def reset_tlm_matrix_values(self) -> None:
        """Clear every `tlm_matrix`, and nothing else.

        Returns:
            Nothing.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape:
        ...     x = tk.array(2.0)
        ...     J = x**3
        >>> tape.evaluate_tlm_matrix(inputs=x)
        >>> tape.reset_tlm_matrix_values()
        >>> J.block_variable.tlm_matrix is None
        True
        """
        self._clear("tlm_matrix")

    def reset_blocks(self) -> None:
        for node in self._foreign_nodes():
            self._recorder.store.graph.blocks[node].reset()
        for data in package_data(self).values():
            data.reset()

    @contextmanager
    def save_adj_values(self) -> Iterator[None]:
        """Set all adjoint values aside, and put them back on exit.

        Yields:
            Nothing.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape:
        ...     x = tk.array(2.0)
        ...     J = x**3
        >>> J.block_variable.adj_value = 1.0
        >>> with tape.save_adj_values():
        ...     inside = J.block_variable.adj_value
        >>> inside, J.block_variable.adj_value
        (None, 1.0)
        """
        saved = [(variable, variable.adj_value) for variable in self._variables()]
        notes = self._recorder.notes
        left = notes.pop("adj_value", {})
        self._clear("adj_value")
        try:
            yield
        finally:
            self._clear("adj_value")
            notes["adj_value"] = left
            for variable, value in saved:
                variable.adj_value = value

    def checkpoint_block_vars(self, controls: Any = (), tag: Any = None) -> dict[Any, Any]:
        """The point: what the tape reads from outside. All else follows from it.

        Args:
            controls: Further controls to include.
            tag: It is ignored.

        Returns:
            The value of each such block variable, for `restore_block_vars`.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape:
        ...     x = tk.array(2.0)
        ...     J = x**3
        >>> float(tape.checkpoint_block_vars()[x.block_variable])
        2.0
        """
        read, _ = self.find_absolute_dependencies_outputs()
        state: dict[Any, Any] = {v: v.checkpoint for v in (*read, *variables_of(list(controls)))}
        state["package_data"] = {k: v.checkpoint() for k, v in package_data(self).items()}
        return state

    def restore_block_vars(self, block_vars: dict[Any, Any]) -> None:
        for variable, value in block_vars.items():
            if variable != "package_data":
                variable.checkpoint = value
        for key, data in package_data(self).items():
            data.restore_from_checkpoint(block_vars["package_data"][key])

    @contextmanager
    def marked_control_dependents(self, controls: Any) -> Iterator[None]:
        with self._marking((controls, self._marked[1])), self.marked_nodes(controls):
            yield

    @contextmanager
    def marked_functional_dependencies(self, functional: Any) -> Iterator[None]:
        variables, _ = self.find_relevant_dependencies(functional)
        with self._marking((self._marked[0], functional)):  # noqa: SIM117
            with flagged(variables, "is_functional_dependency"):
                yield

    @contextmanager
    def _marking(self, marked: tuple[Any, Any]) -> Iterator[None]:
        outer, self._marked = self._marked, marked
        try:
            yield
        finally:
            self._marked = outer

    # Sweeps

    @_or_by_position("markings")
    def recompute(self, inputs: Any = None, outputs: Any = None, markings: bool = False) -> None:
        """Replay at the point. With `inputs` or `outputs`, foreign blocks are pruned too.

        Args:
            inputs, outputs: If given, only the blocks between them run.
            markings: Whether those default to what pyadjoint's drivers have marked.

        Returns:
            Nothing. The values are each block variable's `saved_output`.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape:
        ...     x = tk.array(2.0)
        ...     J = x**3
        >>> tk.Control(x).update(tk.array(3.0))
        >>> tape.recompute()
        >>> float(J.block_variable.saved_output)
        27.0
        """
        sweeps = self._sweeps(markings, inputs, outputs)
        pruned = sweeps.inputs is not None or sweeps.outputs is not None
        sweeps.hold_controls()
        announce_replay(self)
        path = sweeps.path(sweeps.sources(), sweeps.outputs)
        if pruned:
            path.store.side_effects = ()
        path.replay(sweeps.progress)

    @_or_by_position("last_block", "markings")
    def evaluate_adj(
        self,
        inputs: Any = None,
        outputs: Any = None,
        markings: bool = False,
        *,
        last_block: int = 0,
    ) -> None:
        """Carry each `adj_value` back.

        Args:
            inputs, outputs: If given, only the blocks between them run.
            markings: Whether those default to what pyadjoint's drivers have marked.
            last_block: The number of the top-level block at which it stops.

        Returns:
            Nothing. The results are each block variable's `adj_value`.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape:
        ...     x = tk.array(2.0)
        ...     J = x**3
        >>> J.block_variable.adj_value = 1.0
        >>> tape.evaluate_adj()
        >>> float(x.block_variable.adj_value)
        12.0
        """
        sweeps = self._sweeps(markings, inputs, outputs)
        if last_block:
            sweeps.within = self._recorder.nodes_of(flattened(self._top[last_block:]))
            if sweeps.inputs is not None:
                stated, sweeps.inputs = sweeps.inputs, None
                sweeps.inputs = tuple(dict.fromkeys(stated + sweeps.sources()))
        sweeps.adjoint()

    @_or_by_position("markings")
    def evaluate_tlm(self, inputs: Any = None, outputs: Any = None, markings: bool = False) -> None:
        """Carry each `tlm_value` forward.

        Args:
            inputs, outputs: If given, only the blocks between them run.
            markings: Whether those default to what pyadjoint's drivers have marked.

        Returns:
            Nothing. The results are each block variable's `tlm_value`.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape:
        ...     x = tk.array(2.0)
        ...     J = x**3
        >>> x.block_variable.tlm_value = 0.5
        >>> tape.evaluate_tlm()
        >>> float(J.block_variable.tlm_value)
        6.0
        """
        self._sweeps(markings, inputs, outputs).tangent()

    @_or_by_position("markings")
    def evaluate_tlm_matrix(
        self, inputs: Any = None, outputs: Any = None, markings: bool = False
    ) -> None:
        """Carry each `tlm_matrix` forward. If `inputs` have none, they start from the identity.

        Args:
            inputs, outputs: If given, only the blocks between them run.
            markings: Whether those default to what pyadjoint's drivers have marked.

        Returns:
            Nothing. Each block variable's `tlm_matrix` lists its Jacobian by each input.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape:
        ...     x = tk.array(2.0)
        ...     J = x**3
        >>> tape.evaluate_tlm_matrix(inputs=x)
        >>> float(J.block_variable.tlm_matrix[0])
        12.0
        """
        self._sweeps(markings, inputs, outputs).matrix()

    @_or_by_position("markings")
    def evaluate_hessian(
        self, inputs: Any = None, outputs: Any = None, markings: bool = False
    ) -> None:
        """Carry each `hessian_value` back, for the seeds in `adj_value` and `tlm_value`.

        Args:
            inputs, outputs: If given, only the blocks between them run.
            markings: Whether those default to what pyadjoint's drivers have marked.

        Returns:
            Nothing. The results are each block variable's `hessian_value`.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape:
        ...     x = tk.array(2.0)
        ...     J = x**3
        >>> J.block_variable.adj_value, x.block_variable.tlm_value = 1.0, 0.5
        >>> tape.evaluate_hessian()
        >>> float(x.block_variable.hessian_value)
        6.0
        """
        sweeps = self._sweeps(markings, inputs, outputs)
        sweeps.hessian(default_weights=markings and self._marked[1] is not None)

    def _sweeps(self, markings: bool, inputs: Any, outputs: Any) -> SeededSweeps:
        within = self._within()
        if markings:
            inputs = self._marked[0] if inputs is None else inputs
            outputs = self._marked[1] if outputs is None else outputs
            if inputs is None:
                inputs = self._flagged_inputs()
        recorder, progress = self._recorder, progress_of(self)
        recorder.store.side_effects = self._foreign_nodes()
        return SeededSweeps(recorder, self._slots(inputs), self._slots(outputs), within, progress)

    def _slots(self, things: Any) -> Slots | None:
        if things is None:
            return None
        return tuple(dict.fromkeys(map(self._recorder.slot_of, variables_of(things))))

    def _flagged_inputs(self) -> list[Any]:
        """The variables with `is_control_dependent` that follow no other such variable."""
        graph = self._recorder.store.graph
        slots = {s for s, v in list(graph.variables.made.items()) if v.is_control_dependent}
        inner = graph.wiring.written_by(n for s in slots for n in graph.wiring.consumers[s])
        return [graph.variables[slot] for slot in sorted(slots - inner)]

    def _within(self) -> frozenset[int] | None:
        """The nodes of this tape, or None if they are the whole graph."""
        recorder = self._recorder
        recorder.settle(final=True)
        if self._count_leaves() + len(self._hidden) >= len(recorder.store.graph.ops):
            return None
        return self._remembered("nodes", lambda: recorder.nodes_of([*self._leaves, *self._hidden]))

    def _foreign_nodes(self) -> Slots:
        """The foreign nodes that a replay runs for their side effects."""
        recorder, graph = self._recorder, self._recorder.store.graph
        recorder.settle(final=True)
        if not graph.foreign or self._count_leaves() >= len(graph.ops):
            return tuple(graph.foreign)
        nodes = self._remembered("visible", lambda: recorder.nodes_of(self._leaves))
        return tuple(node for node in graph.foreign if node in nodes)

    def _remembered(self, what: str, find: Any) -> frozenset[int]:
        # The list in the entry keeps its id from being used again.
        key, leaves = (what, id(self._leaves), len(self._leaves)), self._leaves
        nodes: frozenset[int] = self._recorder.store.planned(key, lambda: (find(), leaves))[0]
        return nodes

    def _replay_for_pyadjoint(self, functional: Any) -> None:
        recorder = self._recorder
        recorder.store.side_effects = self._foreign_nodes()
        store, variables = recorder.store, recorder.store.graph.variables
        candidates = [*recorder.leaves.values(), *store.given]
        controls = tuple(slot for slot in candidates if variables[slot].is_control)
        store.hold_given(controls)
        output = recorder.slot_of(variable_of(functional))
        in_turn(store, Use.MOVE, Path(store, controls, (output,)).replay, progress_of(self))
