"""The tape: pyadjoint's interface, on tapekit's graph and sweeps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from tapekit.graph.place import Turn, current_source
from tapekit.tape.blocks import OpBlock
from tapekit.tape.internals import TapeBase, announce_replay, package_data, progress_of
from tapekit.tape.path import Path
from tapekit.tape.recorder import Recorder, recorder_of_blocks
from tapekit.tape.relevance import Relevance, flagged, following, preceding
from tapekit.tape.seeded import SeededSweeps, Slots
from tapekit.tape.variables import Anchor, track, variable_of, variables_of
from tapekit.tape.viewing import TapeViews

T = TypeVar("T")


class Group:
    """A block that stands for others. `TapeBlock` is one."""

    members: list[Any]


def flattened(blocks: Iterable[Any]) -> list[Any]:
    leaves, todo = [], list(blocks)[::-1]
    while todo:
        block = todo.pop()
        if isinstance(block, Group):
            todo += reversed(block.members)
        else:
            leaves.append(block)
    return leaves


class Tape(TapeViews, TapeBase, Relevance):
    """A `pyadjoint.Tape` with sub-tapes, pruned sweeps and Jacobians.

    Each sweep takes `inputs=` and `outputs=`: one or a list of controls, taped values or block
    variables. It then runs only the blocks between them.
    """

    def __init__(self, blocks: Any = None, package_data: Any = None) -> None:
        super().__init__(package_data=package_data)
        self._top: list[Any] = list(blocks or ())
        leaves = flattened(self._top)
        self._set_leaves(
            blocks if len(leaves) == len(self._top) and hasattr(blocks, "steps") else leaves
        )
        self._anchor: Anchor | None = None
        self._hidden: list[Any] = []
        """What `optimize` took out of sight. Other functionals may still need it."""
        self._marked: tuple[Any, Any] = None, None
        """The controls and the functional that pyadjoint's drivers have marked."""
        recorder = recorder_of_blocks(leaves) if leaves else None
        self._recorder = recorder or Recorder()
        if recorder is None and leaves:
            self._recorder.store.moved = True  # Nothing says which point they were left at.
            for block in leaves:
                self._recorder.defer(block, None, self)

    # Recording

    def add_block(self, block: Any) -> int:
        source = current_source()
        for leaf in flattened([block]) if isinstance(block, Group) else (block,):
            if not self.leaves:
                self._recorder = recorder_of_blocks([leaf], settle=False) or self._recorder
            self._recorder.defer(leaf, source, self)
            self.leaves.append(leaf)
        self._top.append(block)
        return len(self._top) - 1

    def _add_node(self, block: OpBlock) -> None:
        """Add a block that is in the graph already."""
        self.leaves.append(block)
        self._top.append(block)

    def add_to_checkpointable_state(self, block_var: Any, last_used: int) -> None:
        # Its value refers to it only weakly, and the block has yet to take it.
        self._newest_dependency = track(block_var)

    def add_to_adjoint_dependencies(self, block_var: Any, last_used: int) -> None:
        if self._anchor is None:
            self._anchor = Anchor(self)
        track(block_var).anchor(self._anchor)

    def name_scope(self, name: Any = None) -> AbstractContextManager[None]:
        """Label what is recorded inside. Scopes nest."""
        return nullcontext() if name is None else self._recorder.scope(str(name))

    def end_timestep(self) -> None:
        if not self.timesteps:
            super().end_timestep()  # The first step holds no block, but it is a step.
        super().end_timestep()
        self._recorder.place = self._recorder.place._replace(timestep=self.latest_timestep)
        if (checkpointing := self._recorder.store.checkpointing) is not None:
            self._recorder.settle()
            checkpointing.begin_step(self._recorder.store, self.latest_timestep + 1)

    def timestepper(self, iterable: Iterable[T]) -> Iterator[T]:
        """Iterate, and make each pass through the loop's body one time step."""
        recorder = self._recorder
        scope, outer, turn = recorder.place.scope, recorder.place.turn, None
        try:
            for number, item in enumerate(self.progress_bar("Taping forward").iter(iterable)):
                if number:
                    self.end_timestep()
                    if recorder.store.checkpointing is not None:
                        recorder.store.checkpointing.expect_step()
                turn = Turn(number, scope, outer)
                recorder.place = recorder.place._replace(turn=turn)
                yield item
        finally:
            if turn is not None and recorder.place.turn is turn:
                recorder.place = recorder.place._replace(turn=outer)

    def enable_checkpointing(
        self,
        schedule: Any = None,
        gc_timestep_frequency: int | None = None,
        gc_generation: int = 2,
        *,
        memory: str | int | None = None,
    ) -> None:
        """Bound the memory of all sweeps, by computing time steps again from snapshots.

        Give a schedule of `checkpoint_schedules`, or else `memory`: bytes, or a text such as
        "2 GB". Call it before recording, which is then bounded too; a later call replaces the
        schedule. Every `gc_timestep_frequency` steps, Python collects that generation's garbage.
        """
        from tapekit.sweeps.checkpoints.checkpointing import Checkpointing

        self._recorder.settle(final=True)
        checkpointing = Checkpointing(schedule, memory, gc_timestep_frequency, gc_generation)
        checkpointing.take_over(self._recorder.store, self.latest_timestep + 1)

    # Contents

    def get_blocks(self, tag: Any = None, flat: bool = False) -> list[Any]:
        """The top level, where a sub-tape is one block, or with `flat` the leaves.

        A `tag` selects among the leaves.
        """
        if tag is not None:
            return [block for block in self.leaves if block.tag == tag]
        blocks: list[Any] = self.leaves if flat else self._top
        return blocks

    def clear_tape(self) -> None:
        super().clear_tape()
        place, self._recorder = self._recorder.place, Recorder()
        self._recorder.place = place._replace(timestep=0, scope=None, turn=None)
        self._top, self._hidden = [], []

    def copy(self) -> Tape:
        """Another list of the same blocks. It shares their values."""
        other = type(self)(package_data={k: v.copy() for k, v in package_data(self).items()})
        other._set_leaves(self.leaves)
        other._top, other._hidden = list(self._top), list(self._hidden)
        other._recorder = self._recorder
        return other

    def optimize_for_controls(self, controls: Any) -> None:
        self._hide(following(self.leaves, variables_of(controls))[1])

    def optimize_for_functionals(self, functionals: Any) -> None:
        self._hide(preceding(self.leaves, variables_of(functionals))[1])

    def _hide(self, relevant: list[bool]) -> None:
        visible = {id(block) for block, stays in zip(self.leaves, relevant) if stays}
        self._hidden += [block for block in self.leaves if id(block) not in visible]
        self._keep_only(visible)
        self._top = [b for b in self._top if not visible.isdisjoint(map(id, flattened([b])))]

    # State on block variables

    def _variables(self) -> Iterable[Any]:
        nodes, graph = self._within(), self._recorder.store.graph
        if nodes is None:
            return filter(None, graph.variables)
        slots = graph.wiring.read_by(nodes) | graph.wiring.written_by(nodes)
        return filter(None, map(graph.variables.__getitem__, slots))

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
        """Clear every `tlm_matrix`, and nothing else."""
        self._clear("tlm_matrix")

    def reset_blocks(self) -> None:
        for node in self._foreign_nodes():
            self._recorder.store.graph.blocks[node].reset()
        for data in package_data(self).values():
            data.reset()

    @contextmanager
    def save_adj_values(self) -> Iterator[None]:
        """Set all adjoint values aside, and put them back on exit."""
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
        """The point: what the tape reads from outside. All else follows from it."""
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

    def recompute(self, markings: bool = False, *, inputs: Any = None, outputs: Any = None) -> None:
        """Replay at the point. With `inputs` or `outputs`, foreign blocks are pruned too."""
        sweeps = self._sweeps(markings, inputs, outputs)
        pruned = sweeps.inputs is not None or sweeps.outputs is not None
        sweeps.hold_controls()
        announce_replay(self)
        path = Path(self._recorder.store, sweeps.sources(), sweeps.outputs, within=sweeps.within)
        path.replay(() if pruned else self._foreign_nodes(), sweeps.progress)

    def evaluate_adj(
        self,
        last_block: int = 0,
        markings: bool = False,
        *,
        inputs: Any = None,
        outputs: Any = None,
    ) -> None:
        """Carry each `adj_value` back, as far as the top-level block number `last_block`."""
        sweeps = self._sweeps(markings, inputs, outputs)
        if last_block:
            sweeps.within = self._recorder.nodes_of(flattened(self._top[last_block:]))
            if sweeps.inputs is not None:
                stated, sweeps.inputs = sweeps.inputs, None
                sweeps.inputs = tuple(dict.fromkeys(stated + sweeps.sources()))
        sweeps.adjoint()

    def evaluate_tlm(
        self, markings: bool = False, *, inputs: Any = None, outputs: Any = None
    ) -> None:
        """Carry each `tlm_value` forward."""
        self._sweeps(markings, inputs, outputs).tangent()

    def evaluate_tlm_matrix(
        self, markings: bool = False, *, inputs: Any = None, outputs: Any = None
    ) -> None:
        """Carry each `tlm_matrix` forward. If `inputs` have none, they start from the identity."""
        self._sweeps(markings, inputs, outputs).matrix()

    def evaluate_hessian(
        self, markings: bool = False, *, inputs: Any = None, outputs: Any = None
    ) -> None:
        """Carry each `hessian_value` back, for the seeds in `adj_value` and `tlm_value`."""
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
        return SeededSweeps(recorder, self._slots(inputs), self._slots(outputs), within, progress)

    def _slots(self, things: Any) -> Slots | None:
        if things is None:
            return None
        return tuple(dict.fromkeys(map(self._recorder.slot_of, variables_of(things))))

    def _flagged_inputs(self) -> list[Any]:
        """The variables with `is_control_dependent` that follow no other such variable."""
        graph = self._recorder.store.graph
        slots = {s for s, v in enumerate(graph.variables) if v and v.is_control_dependent}
        inner = graph.wiring.written_by(n for s in slots for n in graph.wiring.consumers[s])
        return [graph.variables[slot] for slot in sorted(slots - inner)]

    def _within(self) -> frozenset[int] | None:
        """The nodes of this tape, or None if they are the whole graph."""
        recorder = self._recorder
        recorder.settle(final=True)
        if len(self.leaves) + len(self._hidden) >= len(recorder.store.graph.ops):
            return None
        return self._remembered("nodes", lambda: recorder.nodes_of([*self.leaves, *self._hidden]))

    def _foreign_nodes(self) -> Slots:
        """Those that a replay runs for their side effects."""
        recorder, graph = self._recorder, self._recorder.store.graph
        recorder.settle(final=True)
        if len(self.leaves) >= len(graph.ops):
            return tuple(graph.foreign)
        nodes = self._remembered("visible", lambda: recorder.nodes_of(self.leaves))
        return tuple(node for node in graph.foreign if node in nodes)

    def _remembered(self, what: str, find: Any) -> frozenset[int]:
        # The list in the entry keeps its id from being used again.
        key, leaves = (what, id(self.leaves), len(self.leaves)), self.leaves
        nodes: frozenset[int] = self._recorder.store.planned(key, lambda: (find(), leaves))[0]
        return nodes

    def _replay_for_pyadjoint(self, functional: Any) -> None:
        recorder, always = self._recorder, self._foreign_nodes()
        store, variables = recorder.store, recorder.store.graph.variables
        candidates = [*recorder.leaves.values(), *store.given]
        controls = tuple(slot for slot in candidates if variables[slot].is_control)
        store.hold_given(controls)
        output = recorder.slot_of(variable_of(functional))
        Path(store, controls, (output,)).replay(always, progress_of(self))
