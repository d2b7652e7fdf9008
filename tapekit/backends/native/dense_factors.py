"""Solves with LAPACK's dense and banded factors, on a kernel's own buffers.

A load has a row for each unknown. A routine of BLAS or LAPACK gets its address and its numbers from
a table, so the source of a kernel holds no address.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import NamedTuple

import numpy as np

from tapekit.backends.native.codegen.blas import exported_address
from tapekit.backends.native.terms import Procedure, Term, Terms
from tapekit.ir.types import Value

_COPY = """def kernel(table, first, last):
    b = array(table, 0)
    factor = array(table, 1)
    x = array(table, {result})
    for i in range({size}):
        store(x, i, load(b, i))
"""

_SWAP = """        p = as_index(load(factor, {pivots} + j)) - {base}
        if p != j:
            for c in range({count}):
                kept = load(x, {count} * p + c)
                store(x, {count} * p + c, load(x, {count} * j + c))
                store(x, {count} * j + c, kept)
"""
_DOWN, _UP = "    for j in range({n}):\n", "    for i in range({n}):\n        j = {n} - 1 - i\n"

_SUBTRACT = """        for k in range(1, smaller({width}, {room}) + 1):
            weight = load(factor, {entry})
            for c in range({{count}}):
                at = {{count}} * ({target}) + c
                store(x, at, load(x, at) - weight * load(x, {{count}} * ({source}) + c))
"""
_DIVIDE = """        inverse = 1.0 / load(factor, {diagonal} + j)
        for c in range({count}):
            store(x, {count} * j + c, load(x, {count} * j + c) * inverse)
"""

_TRIDIAGONAL = """def kernel(table, first, last):
    a = array(table, 0)
    factor = array(table, 2)
    for i in range({n}):
        store(factor, i, load(a, 2 * {n} + i))
        store(factor, {n} + i, load(a, {n} + i))
        store(factor, 2 * {n} + i, load(a, smaller(i + 1, {n} - 1)))
        store(factor, 3 * {n} + i, 0.0)
    at = table[2]
    call(peek(table[1]), table[1] + 8, {rows}, at + 8 * ({n} - 1))
    for i in range({n}):
        j = {n} - 1 - i
        store(factor, 4 * {n} + j, from_index(load_index(factor, 8 * {n} + j)))
    store(factor, {n} - 1, 0.0)
    store(factor, 3 * {n} - 1, 0.0)
"""


@cache
def routine_table(library: str, name: str, *numbers: int) -> Value:
    """What a kernel needs to call BLAS or LAPACK: the address, these integers, and 1.0."""
    address = exported_address(import_module(f"scipy.linalg.cython_{library}"), name)
    # A library with 32-bit integers reads the lower half of each, and a letter is the lowest byte.
    return np.append(np.array([address, *numbers], np.int64).view(float), 1.0)


class Triangle(NamedTuple):
    """Which triangle of a row-major square matrix a substitution uses, and how."""

    is_lower: bool
    is_unit: bool = False
    is_transposed: bool = False

    def flipped(self) -> Triangle:
        return self._replace(is_transposed=not self.is_transposed)


_LETTERS = "LUNTR"


def triangle_table(n: int, count: int) -> Value:
    return routine_table(
        "blas", "dtrsm" if count > 1 else "dtrsv", *map(ord, _LETTERS), n, count, 1
    )


def _by_blas(triangle: Triangle, count: int) -> str:
    """The source of one triangular solve. Fortran sees the matrix and the loads transposed."""
    names = *_LETTERS, "n", "count", "1", "1.0"
    places = {name: f"table[2] + {8 * k}" for k, name in enumerate(names, 1)}
    places |= {"a": "table[1]", "x": "table[3]"}
    half, diagonal = "LU"[triangle.is_lower], "NU"[triangle.is_unit]
    given = [half, "TN"[triangle.is_transposed], diagonal, "n", "a", "n", "x", "1"]
    if count > 1:
        flip = "NT"[triangle.is_transposed]
        given = ["R", half, flip, diagonal, "count", "n", "1.0", "a", "n", "x", "count"]
    return f"    call(peek(table[2]), {', '.join(map(places.__getitem__, given))})\n"


def dense_solve(
    terms: Terms, operands: tuple[Term, ...], triangles: tuple[Triangle, ...], back: bool
) -> Term:
    """Substitutes with each of the `triangles` in turn, or with `back` solves by the transpose.

    The operands are the load, the factor and the `triangle_table`. If the factor has an extra row,
    that holds the pivots.
    """
    load, factor, _ = operands
    n, count = load.shape[0], load.size // load.shape[0]
    steps = [_by_blas(each.flipped() if back else each, count) for each in triangles]
    if factor.shape[0] > n:
        steps.insert(0, (_UP if back else _DOWN) + _SWAP)
    source = (_COPY + "".join(steps[::-1] if back else steps)).format(
        result=3, size=load.size, n=n, count=count, pivots=n * n, base=0
    )
    return terms.call(Procedure(source, n * load.size // 2), load.shape, *operands)


class Bands(NamedTuple):
    """Where the factors of a band lie. Column `j` has its entry `k` rows below the diagonal at
    `lower + (k - 1) * n + j`, and `k` rows above at `diagonal + k * stride + j`."""

    below: int
    above: int
    lower: int
    diagonal: int
    stride: int
    pivots: int
    base: int
    """The number of the first row among the pivots."""


def banded_solve(terms: Terms, load: Term, factor: Term, bands: Bands, back: bool) -> Term:
    """Substitutes in a banded LU factor. LAPACK would call BLAS for each row and each column."""
    n = load.shape[0]

    def subtracting(width: int, room: str, entry: str, other: str) -> str:
        target, source = ("j", other) if back else (other, "j")
        return _SUBTRACT.format(width=width, room=room, entry=entry, target=target, source=source)

    lower = subtracting(bands.below, f"{n - 1} - j", f"{bands.lower - n} + {n} * k + j", "j + k")
    upper = subtracting(bands.above, "j", f"{bands.diagonal} + {bands.stride} * k + j", "j - k")
    steps = _DOWN + _SWAP + lower + _UP + _DIVIDE + upper
    if back:
        steps = _DOWN + upper + _DIVIDE + _UP + lower + _SWAP
    sizes = {"result": 2, "size": load.size, "n": n, "count": load.size // n}
    source = (_COPY + steps).format(**sizes, **bands._asdict())
    work = 4 * load.size * (1 + bands.below + bands.above)
    return terms.call(Procedure(source, work), load.shape, load, factor)


def tridiagonal_factor(terms: Terms, bands: Term, table: Term) -> Term:
    """As `Tridiagonal.factorise`, but a pivot may be zero. `table` is that of LAPACK's `dgttrf`."""
    n = bands.shape[1]
    source = _TRIDIAGONAL.format(n=n, rows=", ".join(f"at + {8 * n * k}" for k in range(5)))
    return terms.call(Procedure(source, 20 * n), (5, n), bands, table)
