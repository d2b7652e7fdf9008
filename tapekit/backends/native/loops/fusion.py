"""Decides which terms get memory, and which of them are computed in one loop.

All other terms are computed where they are read, entry by entry.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from math import prod

from tapekit.backends.native.functions import FUNCTIONS
from tapekit.backends.native.loops.ordering import AxisOrders, Order, Reads
from tapekit.backends.native.loops.scalars import Entry, Scalars, entry_in_part
from tapekit.backends.native.terms import Term, TermKind, ancestors
from tapekit.ir.types import Shape

IN_CACHE = 4096
"""Up to this size, storing an array costs next to nothing."""

SHARED = 16_384
"""From this size on, threads share a loop."""

_STORE_COST, _SMALL_STORE_COST, _GATHER_COST = 20, 6, 8
_MOST_REPEATED_CODE = 120
_PAD_COST, _LONG_ROW = 3, 64
_DEEPEST = 60
_SHORTEST_SHARED, _EVENLY_SHARED = 8, 32


def domain(term: Term) -> Shape:
    """The shape of the loop that computes a stored term."""
    return term.operands[1].shape if term.kind is TermKind.PATCH else term.shape


def shared_axis(shape: Shape, order: Order, patch: Term | None = None) -> int | None:
    """An axis of a loop that threads can divide, since no two then write to one entry."""
    axes = [k for k in order if shape[k] >= _SHORTEST_SHARED]
    if patch is not None:
        sources = {axis.source for axis in patch.window.axes} if patch.window else set()
        axes = [k for k in axes if k in sources]
    # A few components would divide unevenly, and otherwise than the sums over them do.
    axes.sort(key=lambda k: shape[k] < _EVENLY_SHARED)
    return axes[0] if axes and prod(shape) >= SHARED else None


class Fusion:
    """`loops` lists the terms that each loop stores, in running order."""

    def __init__(self, known: Collection[Term], wanted: Sequence[Term]) -> None:
        self.known = set(known)
        self.terms = [term for term in ancestors(wanted, self.known) if term not in self.known]
        self._scalars = Scalars()
        self._patches: dict[Term, list[Term]] = defaultdict(list)
        self.stored = {*wanted, *self._needing_memory()} - self.known
        self.reads: dict[Term, Reads] = {}
        self._wanted = wanted
        self.axes = AxisOrders({}, (), {})
        # Whether a term is computed twice depends on the loops, and the loops on what is stored.
        self._store_repeated({})
        if overlapping := set(self._overlapping_sources()):
            self.stored |= overlapping
            self._store_repeated({})
        self._store_repeated({term: i for i, loop in enumerate(self._schedule()) for term in loop})
        self.loops = self._schedule()

    def _needing_memory(self) -> Iterator[Term]:
        depths: dict[Term, int] = {}
        for term in self.terms:
            depths[term] = 1 + max((depths.get(x, 0) for x in term.operands), default=0)
            if term.kind in (TermKind.PATCH, TermKind.CALL) or depths[term] > _DEEPEST:
                depths[term] = 0
                yield term
            if term.kind is TermKind.PATCH and term.operands[0].kind is not TermKind.FILL:
                self._patches[term.operands[0]].append(term)
                yield term.operands[0]
            elif term.kind is TermKind.READ and term.window is None:
                yield term.operands[0]
            elif term.kind is TermKind.CALL:
                yield from term.operands

    def _overlapping_sources(self) -> Iterator[Term]:
        """The sources of updates that read what they overwrite, as `x[a:b] = np.roll(x[a:b], 1)`.

        Storing such a source costs less than copying `x`.
        """
        for patch in self.reads:
            if patch.kind is TermKind.PATCH and not self.spares_its_base(patch):
                source = patch.operands[1]
                if source.size < patch.size and source not in self.known:
                    yield source

    def _own_entry(self, term: Term) -> Entry:
        return tuple(self._scalars.counter(k + 1, 0, n) for k, n in enumerate(domain(term)))

    def _operand_entries(self, term: Term, entry: Entry) -> list[tuple[Term, Entry | None]]:
        """What one entry of a term reads. The base of a patch is not read, but taken over."""
        first, window = term.operands[:1], term.window
        if term.kind is TermKind.CALL:
            return [(x, None) for x in term.operands]
        if term.kind is TermKind.READ:
            at = None if window is None else self._scalars.entry_in_array(window, entry)
            return [(first[0], at), *((x, entry) for x in term.operands[1:])]
        if term.kind is TermKind.SELECT and window is not None:
            return [(first[0], entry), (term.operands[1], entry_in_part(window, entry))]
        return [(x, entry) for x in term.operands[term.kind is TermKind.PATCH :]]

    def _costs(self) -> dict[Term, int]:
        """The cost of one entry of each term, from the stored terms on.

        Each unit of work is a bit in a set, so that shared work counts once.
        """
        cones: dict[Term, int] = {}
        costs, used = {}, 0
        for term in [*self.known, *self.terms]:
            cone = 0
            if term not in self.known:
                own = _own_cost(term)
                cone, used = (2**own - 1) << used, used + own
                for x in term.operands:
                    cone |= cones[x] if x.shape or not term.shape else 0
                costs[term] = cone.bit_count()
            if term in self.known or term in self.stored:
                cone, used = 1 << used, used + 1
            cones[term] = cone
        return costs

    def _store_repeated(self, loop_numbers: Mapping[Term, int]) -> None:
        costs = self._costs()
        uses: dict[Term, set[tuple[Hashable, Shape, Entry]]] = defaultdict(set)
        for term in reversed(self.terms):
            if term not in self.stored and self._is_worth_storing(term, costs[term], uses[term]):
                self.stored.add(term)
            if term in self.stored:
                first = min((n for n, _, _ in uses[term] if isinstance(n, int)), default=None)
                loop = loop_numbers.get(term, first)
                if term.kind is TermKind.PATCH and not loop_numbers:
                    loop = None
                uses[term] = {(loop, domain(term), self._own_entry(term))}
            for loop_key, shape, entry in uses[term]:
                for x, at in self._operand_entries(term, entry):
                    if at is not None:
                        uses[x].add((loop_key, shape, at))
        self.reads = {term: self._reads(term) for term in self.terms if term in self.stored}
        domains = {term: domain(term) for term in self.reads}
        self.axes = AxisOrders(self.reads, self._wanted, domains)

    def nest_of(self, root: Term) -> tuple[Shape, Order, int | None]:
        """The shape of a stored term's loop, the order of its axes, and the one for threads."""
        shape, order = domain(root), self.axes.of_loop[root]
        return (
            shape,
            order,
            shared_axis(shape, order, root if root.kind is TermKind.PATCH else None),
        )

    def _is_worth_storing(
        self, term: Term, cost: int, uses: Collection[tuple[Hashable, Shape, Entry]]
    ) -> bool:
        if not term.operands:
            return False
        if term.kind is TermKind.READ and self._is_in_the_way(term, len(uses)):
            return True
        if term.kind is TermKind.READ and term.window is not None:
            return False
        if (len(uses) - 1) * cost > _MOST_REPEATED_CODE:
            return True
        if term.kind is TermKind.SELECT and cost <= _PAD_COST and term.shape[-1:] >= (_LONG_ROW,):
            return False  # The interior of a long row has no tests, so a pad costs nothing there.
        evaluations = sum(prod(shape) if term.shape else 1 for _, shape, _ in uses)
        storing = _STORE_COST if term.size > IN_CACHE else _SMALL_STORE_COST
        return evaluations * cost > term.size * (cost + storing)

    def _is_in_the_way(self, read: Term, uses: int) -> bool:
        """Whether to copy a small part of an array that is later patched, to avoid copying the
        array.
        """
        array = read.operands[0]
        if 2 * read.size > array.size or array not in self._patches:
            return False
        patch = self._patches[array][0]
        feeds = read in ancestors(patch.operands[1:], self.stored | self.known)
        return uses > 1 or not feeds or not _is_harmless(read, patch)

    def _reads(self, root: Term) -> Reads:
        found: Reads = set()
        todo = self._operand_entries(root, self._own_entry(root))
        seen = set(todo)
        for term, entry in todo:
            if entry is None or term in self.stored or term in self.known:
                found.add((term, entry))
            else:
                new = [use for use in self._operand_entries(term, entry) if use not in seen]
                seen.update(new)
                todo.extend(new)
        return found

    def reads_in_step(self, root: Term, array: Term) -> bool:
        """Whether each entry of `root` reads no other entry of `array` than its own."""
        own = self._own_entry(root) if domain(root) == array.shape else ()
        return all(entry == own for term, entry in self.reads[root] if term is array)

    def spares_its_base(self, patch: Term) -> bool:
        """Whether the source of a patch reads no entry of the base that is written earlier."""
        base, own = patch.operands[0], self._own_entry(patch)
        entries = {entry for term, entry in self.reads[patch] if term is base}
        if not entries or patch.operands[1].size == 1:
            return True
        if patch.window is None or not patch.window.is_injective:
            return False
        written = self._scalars.entry_in_array(patch.window, own)
        return all(
            entry is not None
            and (
                entry == written
                or any(a.high < b.low or b.high < a.low for a, b in zip(entry, written))
            )
            for entry in entries
        )

    def needs(self, root: Term) -> set[Term]:
        """The stored terms that have to be computed before `root`."""
        base = root.operands[:1] if root.kind is TermKind.PATCH else ()
        stored_base = (x for x in base if x.kind is not TermKind.FILL)
        return {*(term for term, _ in self.reads[root]), *stored_base}

    def _schedule(self) -> list[list[Term]]:
        needs = {term: self.needs(term) - self.known for term in self.reads}
        readers: dict[Term, set[Term]] = defaultdict(set)
        for term in self.reads:
            for array in self.needs(term):
                readers[array].add(term)
        nests = {term: self.nest_of(term) for term in self.reads}
        loops: list[list[Term]] = []
        done: set[Term] = set()

        def would_copy(term: Term) -> bool:
            return term.kind is TermKind.PATCH and len(readers[term.operands[0]] - done) > 1

        while waiting := [term for term in self.reads if term not in done]:
            # A loop waits if it can, and a large one longest: more may get ready to join it.
            ready = [term for term in waiting if needs[term] <= done]
            later = {nests[term] for term in waiting if not needs[term] <= done}
            first = min(ready, key=lambda x: (would_copy(x), nests[x] in later, prod(domain(x))))
            loop: list[Term] = []
            for term in waiting:
                if term is first or (
                    TermKind.CALL not in (first.kind, term.kind)
                    and nests[term] == nests[first]
                    and not would_copy(term)
                    and all(self._can_follow(term, x, loop) for x in needs[term] - done)
                ):
                    loop.append(term)
            loops.append(loop)
            done.update(loop)
        return loops

    def _can_follow(self, term: Term, array: Term, loop: list[Term]) -> bool:
        is_base = term.kind is TermKind.PATCH and term.operands[0] is array
        in_register = array in loop and array.kind is not TermKind.PATCH
        return in_register and not is_base and self.reads_in_step(term, array)


def _own_cost(term: Term) -> int:
    if term.kind is TermKind.APPLY:
        return FUNCTIONS[term.data].cost
    if term.kind is TermKind.READ and len(term.operands) > 1:
        return _GATHER_COST
    return int(term.kind is TermKind.SELECT)


def _is_harmless(read: Term, patch: Term) -> bool:
    if read.window is None or patch.window is None:
        return False
    return read.window == patch.window or patch.window.misses(read.window)
