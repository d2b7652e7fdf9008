"""Searches, running sums and solves: work that is no loop over independent entries."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from math import prod

from tapekit.backends.native.primitives import KernelOp
from tapekit.backends.native.terms import Procedure, Term, Terms
from tapekit.ir.builder import Tangents, Var, emit
from tapekit.ir.function import Function
from tapekit.ir.op import OUTPUT
from tapekit.ir.types import Mask
from tapekit.ops.arithmetic import add, negative

_CUMULATIVE_SUM = """def kernel(table, first, last):
    x = array(table, 0)
    y = array(table, 1)
    for i in range({outer}):
        start = {size} * i + {start}
        for k in range({inner}):
            store(y, start + k, load(x, start + k))
        for j in range(1, {length}):
            at = start + {step} * j
            for k in range({inner}):
                store(y, at + k, load(y, at + k - {step}) + load(x, at + k))
"""
_SHARED_SEARCH = 16_384
"""From so many keys on, threads share a search."""
_SEARCH = """def kernel(table, first, last):
    entries = array(table, 0)
    keys = array(table, 1)
    y = array(table, 2)
    for i in range({turns}):
        key = load(keys, i)
        at = 0
"""
# As in NumPy, a NaN passes every entry.
_HALVING = "        at += {half} * ~(load(entries, at + {half} - 1) {stops} key)\n"
_FOUND = "        store(y, i, from_index(at))\n"


def insertion_points(terms: Terms, entries: Term, keys: Term, passes_equals: bool) -> Term:
    """`np.searchsorted`. The steps have no branches, so the searches for several keys overlap."""
    count, steps, extent = entries.size + 1, [], keys.size * (keys.size >= _SHARED_SEARCH)
    while count > 1:
        steps.append(_HALVING.format(half=count // 2, stops=">" if passes_equals else ">="))
        count -= count // 2
    source = "".join([_SEARCH.format(turns="first, last" if extent else keys.size), *steps, _FOUND])
    return terms.call(
        Procedure(source, 8 * len(steps) * keys.size, extent), keys.shape, entries, keys
    )


def cumulative_sum(terms: Terms, x: Term, axis: int, is_backward: bool) -> Term:
    """It adds in NumPy's order. `axis` counts from the start."""
    length, inner = x.shape[axis], prod(x.shape[axis + 1 :])
    source = _CUMULATIVE_SUM.format(
        outer=prod(x.shape[:axis]),
        length=length,
        inner=inner,
        size=length * inner,
        start=(length - 1) * inner if is_backward else 0,
        step=-inner if is_backward else inner,
    )
    return terms.call(Procedure(source, 4 * x.size), x.shape, x)


class KernelSolve(KernelOp):
    """A linear solve, whose term is `substitute(terms, load, factor, *tables, back)`.

    Its operands are the load, the factor, so many `tables`, the matrix, and the tables of
    `changes`. The matrix is there only for its tangent. The two `changes` multiply that tangent,
    and its transpose, by a solution. Each takes the matrix, the solution, its own tables and the
    tangent.
    """

    name = "solve"

    def __init__(
        self, substitute: Callable[..., Term], changes: Sequence[Function], tables: int, back: bool
    ) -> None:
        self.substitute, self.changes, self.tables, self.back = substitute, changes, tables, back
        self.arity: int = 2 + tables

    def value(self, terms: Terms, *xs: Term) -> Term:
        return self.substitute(terms, *xs, self.back)

    def reads(self, active: Mask) -> Iterable[int]:
        further = [OUTPUT, *range(self.arity + 1, len(active))] if active[self.arity] else []
        return [*range(1, self.arity), *further]

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        load, change = ts[0], ts[self.arity]
        if change is not None:
            matrix, *tables = xs[self.arity :]
            count = len(tables) // 2
            operands = [matrix, y, *(tables[count:] if self.back else tables[:count]), change]
            (moved,) = y.builder.inline(self.changes[self.back], operands)
            load = add(load, moved and negative(moved))
        return load and emit(self, y.spec, load, *xs[1:])

    def transposed(self, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        op = KernelSolve(self.substitute, self.changes, self.tables, not self.back)
        return [emit(op, g.spec, g, *xs[1:]), *[None] * (len(xs) - 1)]
