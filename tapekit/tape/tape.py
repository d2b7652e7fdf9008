"""The tape: pyadjoint's interface, on tapekit's graph and sweeps."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from tapekit.context import LOCK
from tapekit.graph.calls import current_anchor, current_site
from tapekit.graph.place import Iteration
from tapekit.tape.blocks import OpBlock
from tapekit.tape.groups import Group, flattened
from tapekit.tape.internals import has_moved, package_data
from tapekit.tape.recorder import Recorder, recorder_of_blocks
from tapekit.tape.relevance import following, preceding
from tapekit.tape.sweeping import Sweeping
from tapekit.tape.variables import Anchor, track, variables_of
from tapekit.tape.viewing import TapeViews

T = TypeVar("T")


class Tape(TapeViews, Sweeping):
    """A `pyadjoint.Tape` with sub-tapes, pruned sweeps and Jacobians.

    Each sweep takes `inputs` and `outputs`: one or a list of controls, taped values or block
    variables. It then runs only the blocks between them. pyadjoint's own positional arguments,
    `last_block` and `markings`, are told from those by their types.

    Args:
        blocks: Blocks to begin with.
        package_data: What pyadjoint's clients keep on a tape.

    >>> import tapekit as tk
    >>> with tk.push_tape() as tape:
    ...     x = tk.array(2.0)
    ...     J = x**3
    >>> isinstance(tape, tk.Tape), len(tape.get_blocks())
    (True, 1)
    """

    def __init__(self, blocks: Any = None, package_data: Any = None) -> None:
        super().__init__(package_data=package_data)
        self._top = list(blocks or ())
        leaves = flattened(self._top)
        self._set_leaves(
            blocks if len(leaves) == len(self._top) and hasattr(blocks, "steps") else leaves
        )
        self._anchor: Anchor | None = None
        self._hidden = []
        recorder = recorder_of_blocks(leaves) if leaves else None
        self._recorder = recorder or Recorder()
        if recorder is None and leaves:
            self._recorder.store.moved = any(map(has_moved, leaves))
            for block in leaves:
                self._recorder.defer(block, None, None, self)
        if not (self._top or self.timesteps):
            self._unlisted = array("i")

    # Recording

    def add_block(self, block: Any) -> int:
        (source, call), leaves = current_site(), self._leaves
        with LOCK:
            if is_group := isinstance(block, Group):
                block._join(self, self._recorder)
            for leaf in flattened([block]) if is_group else (block,):
                if not leaves:
                    self._recorder = recorder_of_blocks([leaf], settle=False) or self._recorder
                self._recorder.defer(leaf, source, call, self)
                leaves.append(leaf)
            self._top.append(block)
            return len(self._top) - 1

    def _add_node(self, block: OpBlock) -> None:
        """Add a block that is in the graph already."""
        self._listed.append(block)
        self._outermost.append(block)

    def add_to_checkpointable_state(self, block_var: Any, last_used: int) -> None:
        # Its value refers to it only weakly, and the block has yet to take it.
        self._newest_dependency = track(block_var)

    def add_to_adjoint_dependencies(self, block_var: Any, last_used: int) -> None:
        if self._anchor is None:
            self._anchor = Anchor(self)
        track(block_var).anchor(self._anchor)

    def name_scope(self, name: Any = None) -> AbstractContextManager[None]:
        """Label what is recorded inside. Scopes nest.

        Args:
            name: The label. None opens no scope.

        Returns:
            A context manager.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape, tape.name_scope("heat"):
        ...     y = 2 * tk.array(1.0)
        >>> "heat" in tape.summary()
        True
        """
        return nullcontext() if name is None else self._recorder.scope(str(name))

    def end_timestep(self) -> None:
        if not self._count_steps():
            self._begin_step()  # The first step holds no block, but it is a step.
        self._begin_step()
        self._recorder.place = self._recorder.place._replace(timestep=self.latest_timestep)
        if (checkpointing := self._recorder.store.checkpointing) is not None:
            self._recorder.settle()
            checkpointing.begin_step(self._recorder.store, self.latest_timestep + 1)

    def timestepper(self, iterable: Iterable[T]) -> Iterator[T]:
        """Iterate, and make each pass through the loop's body one time step.

        Args:
            iterable: What the loop runs over.

        Yields:
            Its items.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape:
        ...     u = x = tk.array(1.0)
        ...     for _ in tape.timestepper(range(3)):
        ...         u = u * x
        >>> len(tape.timesteps)
        3
        """
        recorder = self._recorder
        scope, outer = recorder.place.scope, recorder.place.iteration
        turn: Iteration | None = None
        try:
            for number, item in enumerate(self.progress_bar("Taping forward").iter(iterable)):
                if number:
                    self.end_timestep()
                    if recorder.store.checkpointing is not None:
                        recorder.store.checkpointing.expect_step()
                here = current_anchor()
                anchor = turn.anchor if turn and turn.anchor == here else here  # Kept once.
                turn = Iteration(number, scope, outer, anchor)
                recorder.place = recorder.place._replace(iteration=turn)
                yield item
        finally:
            if turn is not None and recorder.place.iteration is turn:
                recorder.place = recorder.place._replace(iteration=outer)

    def enable_checkpointing(
        self,
        schedule: Any = None,
        gc_timestep_frequency: int | None = None,
        gc_generation: int = 2,
        *,
        memory: str | int | None = None,
    ) -> None:
        """Bound the memory of all sweeps, by computing time steps again from snapshots.

        Call it before recording, which is then bounded too. A later call replaces the schedule.

        Args:
            schedule: One of `checkpoint_schedules`.
            gc_timestep_frequency: Every so many steps, Python collects garbage.
            gc_generation: The generation that it collects.
            memory: In place of a schedule: bytes, or a text such as "2 GB".

        Returns:
            Nothing.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape:
        ...     tape.enable_checkpointing(memory="1 MB")
        ...     u = x = tk.array(1.0)
        ...     for _ in tape.timestepper(range(3)):
        ...         u = u * x
        >>> tk.compute_gradient(u, tk.Control(x))
        4.0
        """
        from tapekit.sweeps.checkpoints.checkpointing import Checkpointing

        self._recorder.settle(final=True)
        checkpointing = Checkpointing(schedule, memory, gc_timestep_frequency, gc_generation)
        checkpointing.take_over(self._recorder.store, self.latest_timestep + 1)

    # Contents

    def get_blocks(self, tag: Any = None, flat: bool = False) -> list[Any]:
        """The blocks, in the order of recording.

        Args:
            tag: If given, the blocks with this tag, inside sub-tapes too.
            flat: Whether each sub-tape is replaced by the blocks inside it.

        Returns:
            A list. At the top level, a sub-tape is one block.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape, tk.record_tape_block():
        ...     y = 2 * tk.array(1.0) + 1
        >>> len(tape.get_blocks()), len(tape.get_blocks(flat=True))
        (1, 2)
        """
        if tag is not None:
            return [block for block in self._leaves if block.tag == tag]
        blocks: list[Any] = self._leaves if flat else self._top
        return blocks

    def clear_tape(self) -> None:
        super().clear_tape()
        place, self._recorder = self._recorder.place, Recorder()
        self._recorder.place = place._replace(timestep=0, scope=None, iteration=None)
        self._top, self._hidden, self._unlisted = [], [], array("i")

    def copy(self) -> Tape:
        """Another list of the same blocks. It shares their values.

        Returns:
            The new tape.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape:
        ...     x = tk.array(2.0)
        ...     J = x**3
        >>> tape.copy().get_blocks() == tape.get_blocks()
        True
        """
        other = type(self)(package_data={k: v.copy() for k, v in package_data(self).items()})
        other._set_leaves(self._leaves)
        other._top, other._hidden = list(self._top), list(self._hidden)
        other._recorder = self._recorder
        return other

    def optimize_for_controls(self, controls: Any) -> None:
        self._hide(following(self._leaves, variables_of(controls))[1])

    def optimize_for_functionals(self, functionals: Any) -> None:
        self._hide(preceding(self._leaves, variables_of(functionals))[1])

    def _hide(self, relevant: list[bool]) -> None:
        visible = {id(block) for block, stays in zip(self._leaves, relevant) if stays}
        self._hidden += [block for block in self._leaves if id(block) not in visible]
        self._keep_only(visible)
        self._top = [b for b in self._top if not visible.isdisjoint(map(id, flattened([b])))]
