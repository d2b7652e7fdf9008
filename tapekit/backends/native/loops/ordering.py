"""Orders the axes of loops, and of the temporaries between them, so that memory is contiguous.

It matters where a model works on a transpose, or keeps a few components along its last axis.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from math import prod

from tapekit.backends.native.loops.scalars import Entry
from tapekit.backends.native.terms import Term, TermKind
from tapekit.ir.types import Shape

Order = tuple[int, ...]
"""Axes, the innermost last."""

Reads = set[tuple[Term, Entry | None]]
"""Stored terms, each with an entry that is read. None may be any entry."""

_SHORT = 4


class AxisOrders:
    """`reads` lists the stored terms, operands first. Inputs and results keep NumPy's order."""

    def __init__(
        self, reads: Mapping[Term, Reads], wanted: Collection[Term], domains: Mapping[Term, Shape]
    ) -> None:
        self.of_loop: dict[Term, Order] = {}
        self._of_memory: dict[Term, Order] = {}
        fixed = {*wanted, *(x for read in reads.values() for x, at in read if at is None)}
        fixed.update(term for term in reads if term.kind is TermKind.CALL)
        for term in reversed(list(reads)):
            if term.kind is TermKind.PATCH and (term in fixed or term.window is None):
                fixed.update((term, term.operands[0]))
        for term, read in reads.items():
            if term.kind is TermKind.PATCH:
                self._of_memory[term] = self.of_memory(term.operands[0])
            is_free = term.kind is not TermKind.PATCH and term not in fixed
            self.of_loop[term] = self._loop_order(term, domains[term], read, is_free)
            if is_free:
                self._of_memory[term] = self.of_loop[term]

    def of_memory(self, term: Term) -> Order:
        return self._of_memory.get(term) or tuple(range(len(term.shape)))

    def _fastest(self, term: Term) -> int | None:
        return next((k for k in reversed(self.of_memory(term)) if term.shape[k] > 1), None)

    def _loop_order(self, root: Term, shape: Shape, reads: Reads, is_free: bool) -> Order:
        """Each array votes, with its size, for the axis along which it is read contiguously."""
        voters = {
            (array, part.depth - 1)
            for array, entry in reads
            if entry is not None and (fastest := self._fastest(array)) is not None
            for part, _ in entry[fastest].parts
        }
        votes: Counter[int | None] = Counter()
        for array, axis in voters:
            votes[axis] += min(array.size, prod(shape))
        if not is_free and (own := self._fastest(root)) is not None:
            through = root.window if root.kind is TermKind.PATCH else None
            votes[through.axes[own].source if through else own] += 2 * min(root.size, prod(shape))
        axes = range(len(shape))
        # Sizes that differ by a boundary count as equal.
        most = max((votes[k] for k in axes if shape[k] > _SHORT), default=0)
        inner = [k for k in axes if shape[k] > _SHORT and votes[k] >= 0.8 * most][-1:]
        return (*(k for k in axes if k not in inner), *inner)
