"""Linear solves, inverses, determinants and products."""

from __future__ import annotations

import operator
from collections import namedtuple
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from tapekit.arrays.array import is_live
from tapekit.arrays.functions.linalg.operands import is_complex, once, square
from tapekit.arrays.functions.support import in_doubles
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import record
from tapekit.arrays.registry import implements
from tapekit.errors import InputError, SolveError
from tapekit.ops.dense_solve import dense_solve
from tapekit.ops.dense_systems import GENERAL, STACKED, System
from tapekit.ops.determinants import Determinant, Inverse, LogDeterminant
from tapekit.ops.discrete import Query

SlogdetResult = namedtuple("SlogdetResult", "sign logabsdet")


def factor_of(system: System, a: Any) -> Any:
    if system.is_own_factor or not a.size:
        return a
    return once(a, system, lambda: record(Query(system.factorise, "factorise"), a))


def solved(system: System, a: Any, b: Any, transposed: bool = False, factor: Any = None) -> Any:
    """The solution for one matrix `a`, and a vector, a matrix or a stack of matrices `b`."""
    b, n = in_doubles(b), a.shape[-1]
    if not b.ndim or b.shape[-min(2, b.ndim)] != n:
        raise InputError(f"A matrix of size {n} cannot be solved with a right side of {b.shape}.")
    if not b.size:
        return b * np.ones((), a.dtype)
    if b.ndim > 2:
        columns = np.moveaxis(b, -2, 0)
        x = solved(system, a, np.reshape(columns, (n, -1)), transposed, factor)
        return np.moveaxis(np.reshape(x, columns.shape), 0, -2)
    factor = factor_of(system, a) if factor is None else factor
    # The factor is all that a constant matrix has to leave on the tape.
    op = dense_solve(system, b.shape, b.ndim == 1, transposed)
    return record(op, factor, _live_or_zero(a), b)


def _live_or_zero(a: Any) -> Any:
    return a if is_live(a) else np.float64(0)


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    a, b = square(a), in_doubles(b)
    if a.ndim == 2:
        return solved(GENERAL, a, b)
    core = b.shape[-2:]
    if core[:1] != a.shape[-1:]:
        raise InputError(f"Matrices of {a.shape} cannot be solved with right sides of {b.shape}.")
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = spread(a, stack + a.shape[-2:]), spread(b, stack + core)
    return record(dense_solve(STACKED, b.shape, len(core) == 1, False), a, _live_or_zero(a), b)


def spread(x: Any, shape: tuple[int, ...]) -> Any:
    return x if x.shape == shape else np.broadcast_to(x, shape)


@implements(np.linalg.inv)
def inv(a: Any) -> Any:
    a = square(a)
    return record(Inverse(a.shape, is_complex(a)), a)


@implements(np.linalg.det)
def det(a: Any) -> Any:
    a = square(a)
    return record(Determinant(a.shape, is_complex(a)), a)


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    a = square(a)
    both = record(LogDeterminant(a.shape, is_complex(a)), a)
    size, sign = np.moveaxis(both, -1, 0)
    if is_complex(a):
        return SlogdetResult(np.where(size == -np.inf, 0.0, np.exp(1j * sign)), size)
    return SlogdetResult(np.sign(sign), size)


@implements(np.linalg.tensorsolve)
def tensorsolve(a: Any, b: Any, axes: Any = None) -> Any:
    a, b = lift(a), lift(b)
    if axes is not None:
        a = np.moveaxis(a, axes, range(-len(axes), 0))
    shape = a.shape[b.ndim :]
    if a.size != prod(shape) ** 2:
        raise SolveError("Input arrays must satisfy prod(a.shape[b.ndim:]) == prod(b.shape)")
    return np.reshape(solve(np.reshape(a, (prod(shape),) * 2), np.ravel(b)), shape)


@implements(np.linalg.tensorinv)
def tensorinv(a: Any, ind: int = 2) -> Any:
    a = lift(a)
    if ind <= 0:
        raise InputError("Invalid ind argument.")
    first, last = a.shape[:ind], a.shape[ind:]
    return np.reshape(inv(np.reshape(a, (prod(first), prod(last)))), last + first)


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Any:
    a, n = square(a), operator.index(n)
    if n == 0:
        return np.zeros_like(a) + np.eye(a.shape[-1])
    if n < 0:
        return matrix_power(inv(a), -n)
    if n == 1:
        return a
    even = matrix_power(a @ a, n // 2)
    return even @ a if n % 2 else even


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Any:
    """From the end at which the chain is narrower."""
    arrays = [lift(a) for a in arrays]
    if len(arrays) < 2:
        raise InputError("Expecting at least two arrays.")
    if prod(arrays[0].shape[:-1]) <= prod(arrays[-1].shape[1:]):
        return reduce(np.dot, arrays)
    return reduce(lambda right, left: np.dot(left, right), arrays[::-1])
