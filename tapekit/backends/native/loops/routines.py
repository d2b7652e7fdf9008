"""Puts fused loops into kernels, and gives each stored term a buffer."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tapekit.backends.native.loops.fusion import Fusion, shared_axis
from tapekit.backends.native.loops.nests import Nest, NestBuilder
from tapekit.backends.native.terms import Procedure, Term, TermKind, Terms

_LOOP_LENGTH = 12
_KERNEL_LENGTH = 250
"""Loops join a kernel up to so many scalars: the time to compile one grows faster than it does."""


@dataclass
class Kernel:
    """Nests that run one after the other. A nest that threads share has a kernel to itself."""

    nests: list[Nest]
    length: int

    @property
    def extent(self) -> int:
        return self.nests[0].extent

    @property
    def work(self) -> int:
        return sum(nest.entries * len(nest.scalars()) // len(nest.pieces) for nest in self.nests)


class ProcedureCall(NamedTuple):
    procedure: Procedure
    buffers: list[int]

    @property
    def extent(self) -> int:
        return self.procedure.extent

    @property
    def work(self) -> int:
        return self.procedure.work


class Routine:
    """The kernels that compute `wanted` from `known`. The first buffers are those of `known`.

    It may overwrite a known term: by patching one that it no longer needs, or by writing a result
    into one that is `spent`. `overwritten` has the numbers of those buffers.
    """

    def __init__(
        self, known: Sequence[Term], wanted: Sequence[Term], spent: Collection[Term] = ()
    ) -> None:
        self.sizes = [term.size for term in known]
        self.overwritten: set[int] = set()
        self.kernels: list[Kernel | ProcedureCall] = []
        self._count, self._wanted, self._spent = len(known), set(wanted), set(spent)
        self._fusion = fusion = Fusion(known, wanted)
        self._buffers = {term: number for number, term in enumerate(known)}
        self._idle: list[int] = []
        self._last_loop = {
            array: number
            for number, loop in enumerate(fusion.loops)
            for term in loop
            for array in fusion.needs(term)
        }
        for number, loop in enumerate(fusion.loops):
            self._add_loop(number, loop)
        self.results = [self._buffers[term] for term in wanted]
        self.loops = sum(len(k.nests) if isinstance(k, Kernel) else 1 for k in self.kernels)

    def _add_loop(self, number: int, loop: list[Term]) -> None:
        buffers, fusion = self._buffers, self._fusion
        ending = [x for x in buffers if self._last_loop.get(x) == number and x not in self._wanted]
        targets = []
        for term in loop:
            old = next((x for x in ending if self._can_replace(term, x, loop)), None)
            if old is None:
                buffer = self._new_buffer(term.size)
                if term.kind is TermKind.PATCH:
                    self._copy(term.operands[0], buffer)
            else:
                ending.remove(old)
                buffer = buffers[old]
                if buffer < self._count:
                    self.overwritten.add(buffer)
            targets.append((term, buffer))
        first, buffer = targets[0]
        if first.kind is TermKind.CALL:
            operands = [buffers[x] for x in first.operands]
            self.kernels.append(ProcedureCall(first.data, [*operands, buffer]))
        elif first.size:
            shape, order, shared = fusion.nest_of(first)
            self._add_nest(NestBuilder(shape, order, targets, buffers, fusion.axes).nest(shared))
        buffers.update(targets)
        ending += [x for x in loop if self._last_loop.get(x) == number and x not in self._wanted]
        self._idle += [buffers[x] for x in ending if x not in fusion.known]

    def _can_replace(self, term: Term, old: Term, loop: list[Term]) -> bool:
        fusion = self._fusion
        if term.kind is TermKind.PATCH:
            alone = not any(old in fusion.needs(other) for other in loop if other is not term)
            return old is term.operands[0] and alone and fusion.spares_its_base(term)
        return (
            term.kind is not TermKind.CALL
            and old.shape == term.shape
            and fusion.axes.of_memory(old) == fusion.axes.of_memory(term)
            and (old in self._spent or old not in fusion.known)
            and not any(other.kind is TermKind.PATCH and other.operands[0] is old for other in loop)
            and all(fusion.reads_in_step(other, old) for other in loop)
        )

    def _new_buffer(self, size: int) -> int:
        for buffer in reversed(self._idle):
            if self.sizes[buffer] == size:
                self._idle.remove(buffer)
                return buffer
        self.sizes.append(size)
        return len(self.sizes) - 1

    def _copy(self, base: Term, buffer: int) -> None:
        if base.kind is not TermKind.FILL or base.data is not None:
            axes = self._fusion.axes
            order = axes.of_memory(base)
            builder = NestBuilder(base.shape, order, [(base, buffer)], self._buffers, axes)
            self._add_nest(builder.nest(shared_axis(base.shape, order)))

    def _add_nest(self, nest: Nest) -> None:
        length = len(nest.scalars()) + _LOOP_LENGTH * (len(nest.outer) + len(nest.pieces))
        last = self.kernels[-1] if self.kernels else None
        is_open = not nest.extent and last and not last.extent
        if is_open and isinstance(last, Kernel) and last.length + length <= _KERNEL_LENGTH:
            last.nests.append(nest)
            last.length += length
        else:
            self.kernels.append(Kernel([nest], length))


@lru_cache(maxsize=256)
def copying(size: int) -> Routine:
    terms = Terms()
    source = terms.input((size,))
    return Routine([source], [terms.apply("negative", terms.apply("negative", source))])


@lru_cache(maxsize=256)
def zeroing(size: int) -> Routine:
    return Routine([], [Terms().fill((size,), 0)])


@lru_cache(maxsize=256)
def adding(size: int) -> Routine:
    terms = Terms()
    a, b = terms.input((size,)), terms.input((size,))
    return Routine([a, b], [terms.add(a, b)])
