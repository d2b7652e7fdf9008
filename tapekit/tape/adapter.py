"""Recording on a tape of pyadjoint's own."""

from __future__ import annotations

from typing import Any

from pyadjoint.tape import TapePackageData

from tapekit.errors import InputError
from tapekit.tape.groups import Group, flattened
from tapekit.tape.internals import has_moved, has_stock_checkpointing
from tapekit.tape.recorder import Recorder, recorder_of_blocks


class Adapter(TapePackageData):
    """Keeps a recorder on a plain `pyadjoint.Tape`, which does not report its new blocks."""

    def __init__(self, recorder: Recorder | None = None) -> None:
        self.recorder, self.seen = recorder, 0
        self.blocks: Any = None

    def caught_up(self, tape: Any) -> Recorder:
        if has_stock_checkpointing(tape):
            raise InputError(
                "tapekit cannot work on a pyadjoint.Tape that has checkpointing enabled. "
                "Use a tapekit.Tape."
            )
        blocks = tape.get_blocks()
        if blocks is not self.blocks:
            self.blocks, self.seen = blocks, 0
        if self.recorder is None:
            own = [block for block in blocks if getattr(block, "_wrapped", None) is None]
            self.recorder = recorder_of_blocks(flattened(own)) or Recorder()
        if self.seen < len(blocks):
            graph = self.recorder.store.graph
            known = set() if self.seen else set(map(id, graph.blocks.made.values()))
            for top in blocks[self.seen :]:
                if isinstance(top, Group):
                    top._join(tape, self.recorder)
                for block in flattened([top]):
                    if id(block) not in known:
                        self.recorder.store.moved |= tape.recompute_count > 0 or has_moved(block)
                        self.recorder.defer(block, None, None, tape)
                self.seen += 1
        return self.recorder

    def clear(self) -> None:
        self.recorder = self.blocks = None

    def copy(self) -> Adapter:
        return Adapter(self.recorder)

    def reset(self) -> None: ...

    def checkpoint(self) -> None: ...

    def restore_from_checkpoint(self, state: Any) -> None:
        """Tell the stores of the checkpoints that pyadjoint has written directly."""
        if self.recorder is not None:
            for variable in list(self.recorder.leaves):
                variable.checkpoint = variable._checkpoint

    def continue_checkpointing(self) -> None: ...

    def pause_checkpointing(self) -> None: ...
