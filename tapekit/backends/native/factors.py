"""Solves with a sparse factor from inside a kernel.

A factor's size depends on its pivots, so a kernel gets a *handle*: a table of addresses. If many
solves share the factor, the table points at a copy of its triangles. Otherwise it holds a callback
to the factor's own `solve`, which saves that copy.
"""

from __future__ import annotations

import ctypes
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np

from tapekit.backends.native.memory import Buffer, Cell
from tapekit.backends.native.sparse import packed_indices
from tapekit.backends.native.terms import Procedure, Term, Terms
from tapekit.ir.types import Spec, Value
from tapekit.solvers.factor import Factor
from tapekit.solvers.substitution import Substitution

_FEWEST_READERS = 16
_ARRAYS = "rows columns scales inverses lower lower_starts lower_at upper upper_starts upper_at z"
_NAMES = _ARRAYS.split()

_HEAD = """def kernel(table, first, last):
    b = array(table, 0)
    factor = words(table[1])
    x = array(table, 2)
    if factor[0] != 0:
        call(factor[0], table[0], table[2], {count}, {back:d})
        return
""" + "".join(f"    {name} = array(factor, {k})\n" for k, name in enumerate(_NAMES, 1))

_AHEAD = """    for c in range({count}):
        for i in range({n}):
            total = load(b, {count} * load_index(rows, i) + c)
            for k in range(load_index(lower_starts, i), load_index(lower_starts, i + 1)):
                total -= load(lower, k) * load(z, load_index(lower_at, k))
            store(z, i, total)
        for j in range({n}):
            i = {n} - 1 - j
            total = load(z, i) * load(inverses, i)
            stop = load_index(upper_starts, i + 1)
            for step in range(1, stop - load_index(upper_starts, i) + 1):
                total -= load(upper, stop - step) * load(z, load_index(upper_at, stop - step))
            store(z, i, total)
            store(x, {count} * load_index(columns, i) + c, total * load(scales, i))
"""

_BACK = """    for c in range({count}):
        for i in range({n}):
            store(z, i, load(b, {count} * load_index(columns, i) + c) * load(scales, i))
        for i in range({n}):
            known = load(z, i)
            store(z, i, known * load(inverses, i))
            for k in range(load_index(upper_starts, i), load_index(upper_starts, i + 1)):
                at = load_index(upper_at, k)
                store(z, at, load(z, at) - load(upper, k) * known)
        for j in range({n}):
            i = {n} - 1 - j
            known = load(z, i)
            store(x, {count} * load_index(rows, i) + c, known)
            for k in range(load_index(lower_starts, i), load_index(lower_starts, i + 1)):
                at = load_index(lower_at, k)
                store(z, at, load(z, at) - load(lower, k) * known)
"""

_CALLBACK = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
_TRIANGLES: WeakKeyDictionary[Factor, list[Buffer]] = WeakKeyDictionary()


def is_factor(spec: Spec | None) -> bool:
    """Whether a kernel's operand is a `Factor`, the only Python object that kernels take."""
    return spec is not None and spec.dtype == object


def sparse_solve(terms: Terms, load: Term, handle: Term, back: bool) -> Term:
    """Solves for a vector or for columns. With `back`, it solves by the transpose."""
    n = load.shape[0]
    source = (_HEAD + (_BACK if back else _AHEAD)).format(n=n, count=load.size // n, back=back)
    return terms.call(Procedure(source, 100 * load.size), load.shape, load, handle)


def _buffers(factors: Substitution) -> list[Buffer]:
    """In the order of `_NAMES`, but for the work space."""
    arrays = [
        packed_indices(factors.rows),
        packed_indices(factors.columns),
        factors.scales,
        1 / factors.pivots,
    ]
    for triangle in factors.lower, factors.upper:
        arrays += (
            np.append(triangle.data, 0),
            packed_indices(triangle.indptr),
            packed_indices(triangle.indices),
        )
    return list(map(_buffer, arrays))


def _buffer(array: Value) -> Buffer:
    return Buffer(array, array.ctypes.data)


class Handle(Cell):
    """Holds a factor for `readers` solves in kernels. An error in the callback goes to `errors`."""

    def __init__(self, readers: float, errors: list[BaseException]) -> None:
        super().__init__()
        self._is_shared, self._errors = readers >= _FEWEST_READERS, errors
        self._words = np.zeros(1 + len(_NAMES), np.int64)
        self._table = _buffer(self._words.view(float))
        self.address, self._arrays, own = self._table.address, list[Buffer](), ref(self)
        self._callback = _CALLBACK(lambda *arguments: Handle._solve(own(), *arguments))
        self.put(None)

    def put(self, value: Value) -> None:
        self.value, self._arrays = value, []
        self._words[0] = ctypes.cast(self._callback, ctypes.c_void_p).value or 0
        if value is None or not self._is_shared:
            return
        if value not in _TRIANGLES:
            factors = value.as_substitution()
            _TRIANGLES[value] = [] if factors is None else _buffers(factors)
        if triangles := _TRIANGLES[value]:
            self._arrays = [*triangles, _buffer(np.empty(value.shape))]
            self._words[:] = 0, *[each.address for each in self._arrays]

    def _solve(self: Any, source: int, target: int, count: int, back: int) -> None:
        # Nothing can be raised through machine code.
        try:
            if not self._errors:
                factor, (n,) = self.value, self.value.shape
                doubles, shape = ctypes.c_double * (n * count), (n, count)[: 1 + (count > 1)]
                b, x = (
                    np.ndarray(shape, float, doubles.from_address(at)) for at in (source, target)
                )
                x[...] = factor.solve_transposed(b) if back else factor.solve(b)
        except BaseException as error:
            self._errors.append(error)
