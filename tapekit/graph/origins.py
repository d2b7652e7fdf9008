"""What a value was computed from, where the tape that reads it has no node for that work."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import ref

if TYPE_CHECKING:
    from tapekit.graph.wiring import Wiring


class Recorded(NamedTuple):
    """Slots of a recording, as a function of all that they read but `given`."""

    wiring: Wiring
    slots: tuple[int, ...]
    given: Collection[int] = ()


class Origin:
    """Says what one value was computed from. It holds no data.

    The value is its `holder`, and has it as the attribute `_origin`.
    """

    __slots__ = ("entries", "holder", "meant_for", "parents", "recorded", "result_of", "uses")

    def __init__(
        self, holder: Any, parents: Iterable[Origin] = (), recorded: Recorded | None = None
    ) -> None:
        self.holder = None if holder is None else ref(holder)
        self.parents, self.recorded = tuple(parents), recorded
        self.result_of: str = ""
        """The name of tapekit's own call that gave the value or one of its parents, if any."""
        self.uses = 0
        """One for each recording that has read it, and two for each origin made from it."""
        if recorded is not None:
            recorded.wiring.has_exports = True
        for parent in self.parents:
            parent.uses += 2
            self.result_of = self.result_of or parent.result_of
        self.meant_for: Wiring | None = None
        """The recording that was paused when it was computed, and so takes it as a constant."""
        self.entries: Any = None
        """A mask, if only some entries depend on the parents, as in a buffer."""

    def pruned(self) -> Origin:
        """Skip the parents that can no longer become controls.

        Else a long run would keep them all.
        """
        if not self.parents:
            return self
        kept: list[Origin] = []
        todo, seen = list(dict.fromkeys(self.parents)), set(self.parents)
        for parent in todo:
            if not parent._is_spent(self):
                kept.append(parent)
                continue
            for earlier in parent.parents:
                if earlier not in seen:
                    seen.add(earlier)
                    todo.append(earlier)
        self.parents = tuple(kept)
        return self

    def _is_spent(self, child: Origin) -> bool:
        if self.recorded is not None or self.meant_for not in (None, child.meant_for):
            return False
        return self.holder is None or getattr(self.holder(), "_origin", None) is not self


CONVERTED: ContextVar[Origin | None] = ContextVar("converted", default=None)
"""While it is set, the origin of each value that is converted to plain is added to its parents."""


class Ancestry:
    """All that some values were computed from, off the tape and on earlier ones."""

    def __init__(self, reader: Wiring | None) -> None:
        self.reader = reader
        self.origins: set[Origin] = set()
        self.slots: dict[Wiring, set[int]] = {}

    def add(self, start: Origin) -> Iterator[Origin]:
        """Follow `start` back. Yields each new origin, once its slots have been added."""
        todo = [start]
        for origin in todo:
            if origin in self.origins:
                continue
            self.origins.add(origin)
            if origin.meant_for is None or origin.meant_for is not self.reader:
                todo += origin.parents
            if origin.recorded is not None:
                wiring, slots, given = origin.recorded
                known = self.slots.setdefault(wiring, set())
                stop = known.union(given) if given else known
                new = wiring.read_by(wiring.upstream(slots, stop)).union(slots) - stop
                known |= new
                todo += [wiring.origins[slot] for slot in new.intersection(wiring.origins)]
            yield origin
