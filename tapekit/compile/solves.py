"""Linear solves inside a segment. A factor that many steps share is made before them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tapekit.ad.jvp import jvp
from tapekit.backends.native import dense_factors
from tapekit.backends.native.dense_factors import Bands, Triangle
from tapekit.backends.native.factors import sparse_solve
from tapekit.backends.native.procedures import KernelSolve
from tapekit.backends.native.terms import Term, Terms
from tapekit.backends.native.windows import Axis, Window, keeping, window
from tapekit.compile.body import Body, Decomposition, Starts, doubles
from tapekit.compile.matrices import acting
from tapekit.ir.builder import Var
from tapekit.ir.function import Function
from tapekit.ir.op import Op
from tapekit.ir.pruning import pruned
from tapekit.ir.types import Shape, Spec, is_complex
from tapekit.ops import dense_systems as systems
from tapekit.ops.dense_solve import DenseSolve
from tapekit.ops.discrete import Query
from tapekit.ops.elementwise import WHERE
from tapekit.ops.linear_solve import LinearSolve
from tapekit.ops.sparse_solve import Solve

_MOST_UNKNOWNS, _MOST_PRODUCTS = 2**15, 2**22
"""A larger sparse solve does not feel the interpreter, and its solver may have threads."""

Product = Callable[[Body, Var, Var, bool], Var]
"""Of a matrix, or of its transpose, with what has the shape of the load."""


def is_solve(op: Op) -> bool:
    return isinstance(op, LinearSolve) or (isinstance(op, Query) and op.name == "factorise")


def solving(op: Any, specs: Sequence[Spec]) -> Decomposition | str:
    if any(map(is_complex, specs)) or not all(spec.size for spec in specs):
        return "its values are complex, or it has none"
    if isinstance(op, Query):
        is_tridiagonal = isinstance(getattr(op.function, "__self__", None), systems.Tridiagonal)
        return Decomposition(_tridiagonal) if is_tridiagonal else "LAPACK factorises it as fast"
    if type(op) is DenseSolve and isinstance(op.system, systems.Single):
        return Decomposition(_dense, (op.system, op.by_transpose))
    if type(op) is not Solve:
        return "it iterates, or its matrix is singular or one of a stack"
    pattern = op.action.pattern
    if op.action.height > _MOST_UNKNOWNS or pattern.nnz * specs[-1].size > (
        _MOST_PRODUCTS * op.action.height
    ):
        return "it is large enough to take all the time itself"
    return Decomposition(_sparse, (op.action,))


def _solved(
    body: Body,
    xs: Sequence[Var],
    substitute: Callable[..., Term],
    times: Product,
    back: bool,
    *tables: Var,
) -> Var:
    """`substitute(terms, load, factor, *tables, back)` solves with the matrix of `times`."""
    factor, matrix, load = xs
    changes, others = list[Function](), list[Var]()
    # A constant dense matrix leaves only its factor.
    for transposed in (False, True) if matrix.shape else ():
        inner = Body()
        a, y = inner.input(matrix.spec), inner.input(load.spec)
        product = inner.finish([times(inner, a, y, transposed)])
        changes.append(pruned(jvp(product, [a.slot]), is_final=False))
        others += map(body.table, inner.tables.values())
    op = KernelSolve(substitute, changes, len(tables), back)
    return body.add(op, doubles(load.shape), [load, factor, *tables, matrix, *others])


def _sparse(body: Body, xs: list[Var], shape: Shape, _: Starts, action: Any) -> Var:
    def times(body: Body, data: Var, x: Var, transposed: bool) -> Var:
        own = action if transposed == action.transposed else action.reverse
        return acting(body, [data, x], shape, (), own)

    return _solved(body, xs, sparse_solve, times, action.transposed)


def _dense(body: Body, xs: list[Var], shape: Shape, _: Starts, system: Any, back: bool) -> Var:
    n = shape[0]
    if isinstance(system, systems.Banded):

        def by_bands(terms: Terms, load: Term, factor: Term, back: bool) -> Term:
            return dense_factors.banded_solve(terms, load, factor, _bands(system, n), back)

        return _solved(body, xs, by_bands, partial(_banded_product, system), back)
    # LAPACK's factors are stored by columns, and Cholesky's by rows.
    triangles: tuple[Triangle, ...] = Triangle(False, True, True), Triangle(True, False, True)
    if isinstance(system, systems.Definite):
        triangles = Triangle(True), Triangle(True).flipped()
    elif isinstance(system, systems.Triangular):
        triangles = (Triangle(system.lower, system.unit),)
        if not system.unit:
            _check_pivots(body, xs[0], window((n, n), (n,), [Axis(0), Axis(0)]))

    def by_blas(terms: Terms, *operands: Any) -> Term:
        return dense_factors.dense_solve(terms, operands[:-1], triangles, operands[-1])

    table = body.table(dense_factors.triangle_table(n, xs[2].spec.size // n))
    return _solved(body, xs, by_blas, partial(_dense_product, system), back, table)


def _bands(system: systems.Banded, n: int) -> Bands:
    if isinstance(system, systems.Tridiagonal):
        return Bands(1, 2, lower=0, diagonal=n, stride=n - 1, pivots=4 * n, base=1)
    below, above = system.below, system.below + system.above
    return Bands(below, above, (above + 1) * n, above * n, -n, (above + below + 1) * n, base=0)


def _tridiagonal(body: Body, xs: list[Var], shape: Shape, _: Starts) -> Var:
    table = body.table(dense_factors.routine_table("lapack", "dgttrf", shape[1]))
    factor = body.discrete(shape, dense_factors.tridiagonal_factor, xs[0], table)
    _check_pivots(body, factor, window(shape, shape[1:], [Axis(None, 1), Axis(0)]))
    return factor


def _check_pivots(body: Body, factor: Var, pivots: Window) -> None:
    """Hands a zero pivot to the interpreter, which raises the usual error."""

    def is_zero(terms: Terms, factor: Term) -> Term:
        return terms.apply("equal", terms.read(factor, pivots), terms.fill(pivots.part, 0))

    body.check(is_zero, factor)


def _banded_product(system: systems.Banded, body: Body, a: Var, x: Var, transposed: bool) -> Var:
    total, columns = body.filled(x.shape, 0), [Axis(1)] * (len(x.shape) - 1)
    for band, i, j in system.diagonals:
        part, (into, source) = (i.stop - i.start, *x.shape[1:]), (j, i) if transposed else (i, j)
        written, read = (
            window(x.shape, part, [Axis(0, s.start), *columns]) for s in (into, source)
        )
        entries = body.read(a, window(a.shape, part, [Axis(None, band), Axis(0, j.start)]))
        products = body.apply(np.multiply, entries, body.read(x, read))
        total = body.update(total, products, written, True)
    return total


def _dense_product(system: systems.Single, body: Body, a: Var, x: Var, transposed: bool) -> Var:
    if isinstance(system, systems.Triangular):
        is_read = body.table(system.read(np.ones(a.shape)))
        a = body.elementwise(WHERE, a.shape, is_read, a, body.filled(a.shape, 0))
    wide, columns = (*a.shape, *x.shape[1:]), [2] * (len(x.shape) - 1)
    entries = body.read(a, keeping(a.shape, wide, [1, 0] if transposed else [0, 1]))
    factors = body.read(x, keeping(x.shape, wide, [1, *columns]))
    return body.sum(body.apply(np.multiply, entries, factors), x.shape, [0, *columns])
