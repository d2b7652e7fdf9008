"""Products that use each entry many times: by `tiles`, or by BLAS where a factor is very large."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from math import prod
from typing import NamedTuple

from tapekit.backends.native.primitives import KernelOp
from tapekit.backends.native.terms import Procedure, Term, Terms
from tapekit.backends.native.tiles import Loop, tiled_product
from tapekit.backends.native.windows import keeping
from tapekit.ir.builder import Tangents, Var, emit
from tapekit.ir.types import Mask, Shape
from tapekit.ops.arithmetic import add

Labels = Sequence[Hashable]

_CACHED = 2**18
"""Tiles read one factor many times, which then should have no more entries than this."""

_GEMM = """def kernel(table, first, last):
    for k in range({}):
        gemm(array(table, 0), array(table, 1), array(table, 2), k, {}, {}, {}, {:d}, {:d})
"""


class _Array(NamedTuple):
    """Its `labels` leave out the axes of length one, which do not show in memory."""

    term: Term
    every_label: Labels

    @property
    def labels(self) -> list[Hashable]:
        return [label for label, n in zip(self.every_label, self.term.shape) if n > 1]


class MatrixProduct(KernelOp):
    """As `einsum`. No label repeats within an array, and each is on at least two of the three.

    There are rows, columns and a sum: each array lacks an axis that is longer than one.
    """

    name = "matmul"

    def __init__(self, left: Labels, right: Labels, output: Labels) -> None:
        self.left, self.right, self.output = left, right, output

    def value(self, terms: Terms, a: Term, b: Term) -> Term:
        lengths = dict(zip([*self.left, *self.right], a.shape + b.shape))
        return _Product(terms, lengths).of(_Array(a, self.left), _Array(b, self.right), self.output)

    def reads(self, active: Mask) -> Iterable[int]:
        return [1 - position for position in (0, 1) if active[position]]

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        t, u = ts
        return add(t and emit(self, y.spec, t, xs[1]), u and emit(self, y.spec, xs[0], u))

    def transposed(self, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        a, b = xs
        if linear[0]:
            return emit(MatrixProduct(self.output, self.right, self.left), a.spec, g, b), None
        return None, emit(MatrixProduct(self.left, self.output, self.right), b.spec, a, g)


class _Product(NamedTuple):
    terms: Terms
    lengths: dict[Hashable, int]

    def shape(self, labels: Labels) -> Shape:
        return tuple(self.lengths.get(label, 1) for label in labels)

    def size(self, labels: Labels) -> int:
        return prod(self.shape(labels))

    def ordered(self, x: _Array, labels: Labels) -> _Array:
        sources = [labels.index(label) if label in labels else None for label in x.every_label]
        window = keeping(x.term.shape, self.shape(labels), sources)
        return _Array(self.terms.read(x.term, window), labels)

    def of(self, a: _Array, b: _Array, output: Labels) -> Term:
        result = [label for label in output if self.size([label]) > 1]
        stack = [label for label in result if label in a.labels and label in b.labels]
        free = [label for label in result if label not in stack]
        if free[-1] in a.labels:
            a, b = b, a
        rows, columns = ([label for label in free if label in x.labels] for x in (a, b))
        summed = [label for label in a.labels if label not in result]
        is_across = a.labels[-1] not in summed
        if self.size(summed) * max(self.size(columns), self.size(rows) * is_across) > _CACHED:
            found = self._by_blas(a, b, stack, rows, summed, columns)
        else:
            found = self._by_tiles(a, b, result if result[-1] in free else stack + free, summed)
        return self.ordered(found, output).term

    def _by_blas(self, a: _Array, b: _Array, *groups: list[Hashable]) -> _Array:
        stack, rows, summed, columns = groups
        factors, flips = [], []
        for x, first, second in ((a, rows, summed), (b, summed, columns)):
            flips.append(x.labels == stack + second + first)
            factors.append(x.term if flips[-1] else self.ordered(x, stack + first + second).term)
        sizes, result = list(map(self.size, (stack, rows, columns, summed))), stack + rows + columns
        procedure = Procedure(_GEMM.format(*sizes, *flips), prod(sizes) // 4)
        return _Array(self.terms.call(procedure, self.shape(result), *factors), result)

    def _by_tiles(self, a: _Array, b: _Array, result: list[Hashable], summed: Labels) -> _Array:
        """The vectors run along the last axes of the result, as far as `b` ends with them too."""
        if b.labels[-1] != result[-1]:
            b = self.ordered(
                b, sorted(b.labels, key=lambda k: result.index(k) if k in result else -1)
            )
        count = 1
        while (label := result[-count - 1]) == b.labels[-count - 1] and label not in a.labels:
            count += 1

        def loop(label: Hashable) -> Loop:
            arrays = a.labels, b.labels, result
            strides = (self.size(x[x.index(label) + 1 :]) if label in x else 0 for x in arrays)
            return Loop(self.lengths[label], *strides)

        outer = _merged(map(loop, result[:-count]))
        rows = max(each for each in outer if not each.b)
        outer.remove(rows)
        procedure = tiled_product(
            outer, rows, _merged(map(loop, summed)), self.size(result[-count:])
        )
        return _Array(self.terms.call(procedure, self.shape(result), a.term, b.term), result)


def _merged(loops: Iterable[Loop]) -> list[Loop]:
    """Two neighbours are one loop, if they lie so in all three arrays."""
    merged: list[Loop] = []
    for loop in loops:
        if merged and merged[-1][1:] == tuple(loop.length * stride for stride in loop[1:]):
            loop = loop._replace(length=merged.pop().length * loop.length)
        merged.append(loop)
    return merged
