"""All that tapekit does with the private attributes of pyadjoint's tapes and blocks."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import Any

import pyadjoint
from pyadjoint.block_variable import BlockVariable
from pyadjoint.ordered_set import OrderedSet
from pyadjoint.tape import TimeStep, TimeStepSequence

from tapekit.context import locked
from tapekit.graph.columns import Column
from tapekit.graph.graph import Graph
from tapekit.sweeps.progress import Progress, silent

_NO_BAR = pyadjoint.Tape().progress_bar
_CHECKPOINT = BlockVariable.checkpoint


def _set_and_note(variable: Any, value: Any) -> None:
    """`Control.update` and a replay leave no other trace on pyadjoint's own block variables."""
    _CHECKPOINT.fset(variable, value)
    variable.was_set = True


BlockVariable.checkpoint = _CHECKPOINT.setter(_set_and_note)


def has_moved(block: Any) -> bool:
    """Whether a block that pyadjoint recorded alone may have left the point of its recording."""
    return any(
        getattr(variable, "was_set", False) or getattr(variable, "moved", False)
        for variable in (*block.get_dependencies(), *block.get_outputs())
    )


def float_operator(block: Any) -> Any:
    """The function that replays a block on `AdjFloat`."""
    return block._np_operator


def package_data(tape: Any) -> dict[Any, Any]:
    data: dict[Any, Any] = tape._package_data
    return data


def has_stock_checkpointing(tape: Any) -> bool:
    return bool(tape._checkpoint_manager)


def progress_of(tape: Any) -> Progress:
    bar = tape.progress_bar
    return silent if bar is _NO_BAR else lambda title, steps: bar(title).iter(steps)


def announce_replay(tape: Any) -> None:
    """Count a replay as pyadjoint does. Clients then empty their caches."""
    for data in tape._package_data.values():
        data.reset()
    tape._recompute_count += 1
    if isinstance(tape, TapeBase):
        tape._checkpoint_manager = None


class BlockBase(pyadjoint.Block):
    """The block of a node, which looks its variables up in the graph.

    Lists of its own would double the objects that each of Python's full collections has to walk.
    """

    _variables: Column[Any]
    _input_slots: tuple[int, ...]
    _output_slot: int
    block_helper = tag = adj_state = None

    def __init__(self, variables: Column[Any], input_slots: tuple[int, ...], output_slot: int):
        self._variables, self._input_slots, self._output_slot = variables, input_slots, output_slot

    @property
    def _dependencies(self) -> list[Any]:
        return [v for slot in self._input_slots if (v := self._variables[slot]) is not None]

    @property
    def _outputs(self) -> list[Any]:
        return [self._variables[self._output_slot]]


class _Step(TimeStep):
    """A time step that makes the attributes for pyadjoint's own checkpointing only on demand."""

    __init__ = list.__init__
    _revised_adj_deps = False
    checkpointable_state = cached_property(lambda self: OrderedSet())
    adjoint_dependencies = cached_property(lambda self: OrderedSet())
    _checkpoint = cached_property[dict[Any, Any]](lambda self: {})


class TapeBase(pyadjoint.Tape):
    """pyadjoint's lists of blocks, which hold those inside all sub-tapes, by time step.

    They are filled when someone first asks for a block. Until then the tape has all nodes of its
    graph.
    """

    _checkpoint_manager: Any
    _unlisted: array[int] | None = None
    """Until the lists are filled: the count of nodes at the start of each time step."""

    @property
    def _blocks(self) -> Any:
        if self._unlisted is not None:
            self._list_blocks()
        return self._listed

    @_blocks.setter
    def _blocks(self, blocks: Any) -> None:
        self._listed, self._unlisted = blocks, None

    @locked
    def _list_blocks(self) -> None:
        if (starts := self._unlisted) is not None:
            blocks = list(self._graph.blocks)
            self._listed, self._outermost = TimeStepSequence(), blocks
            list.extend(self._listed, blocks)
            spans = pairwise([*(starts or [0] * bool(blocks)), len(blocks)])
            self._listed.steps.extend(_Step(blocks[start:stop]) for start, stop in spans)
            self._unlisted = None

    @property
    def _graph(self) -> Graph:
        raise NotImplementedError

    @property
    def _leaves(self) -> Any:
        return self._blocks

    @property
    def _top(self) -> list[Any]:
        """The blocks, with each sub-tape as one."""
        if self._unlisted is not None:
            self._list_blocks()
        return self._outermost

    @_top.setter
    def _top(self, blocks: list[Any]) -> None:
        self._outermost = blocks

    def _count_leaves(self) -> int:
        return len(self._listed if self._unlisted is None else self._graph.ops)

    def _count_steps(self) -> int:
        if self._unlisted is None:
            return len(self._listed.steps)
        return len(self._unlisted) or min(1, self._count_leaves())

    @property
    def latest_timestep(self) -> int:
        return max(self._count_steps() - 1, 0)

    def _begin_step(self) -> None:
        if self._unlisted is None:
            self._listed.steps.append(_Step())
        elif count := self._count_leaves():
            self._unlisted.extend([count] if self._unlisted else [0, count])
        else:
            self._unlisted.append(0)

    def _keep_only(self, ids: set[int]) -> None:
        steps = [TimeStep(b for b in step if id(b) in ids) for step in self.timesteps]
        self._blocks = TimeStepSequence(steps=steps)

    def _set_leaves(self, blocks: Iterable[Any]) -> None:
        self._blocks = TimeStepSequence(blocks=blocks)

    def _replay_for_pyadjoint(self, functional: Any) -> None:
        raise NotImplementedError

    # pyadjoint's ReducedFunctional counts a replay, and then hands it to the checkpoint manager
    # if there is one. A manager that stayed would make clients think that checkpointing is on.
    @property
    def _recompute_count(self) -> int:
        return self._replays

    @_recompute_count.setter
    def _recompute_count(self, count: int) -> None:
        self._replays = count
        if count:
            self._checkpoint_manager = _OneReplay(self)


class _OneReplay:
    def __init__(self, tape: TapeBase) -> None:
        self.tape = tape

    def recompute(self, functional: Any) -> None:
        self.tape._checkpoint_manager = None
        self.tape._replay_for_pyadjoint(functional)
