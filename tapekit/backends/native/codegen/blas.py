"""Calls the BLAS that SciPy has, on a kernel's own buffers."""

from __future__ import annotations

from typing import Any

from llvmlite import binding, ir
from numba.extending import get_cython_function_address

from tapekit.backends.native.codegen.instructions import DOUBLE, LONG

_SYMBOL, _BYTE = "tapekit_dgemm", ir.IntType(8)


def link_blas() -> None:
    binding.add_symbol(_SYMBOL, get_cython_function_address("scipy.linalg.cython_blas", "dgemm"))


def gemm(builder: Any, a: Any, b: Any, c: Any, *numbers: Any) -> None:
    """`c = a @ b`, given its rows and columns, the inner length, and which factors are flipped.

    To Fortran each matrix is its transpose, so the factors change places.
    """
    rows, columns, inner, left, right = (number.constant for number in numbers)

    def reference(value: Any) -> Any:
        place = builder.alloca(value.type)
        builder.store(value, place)
        return place

    def integer(number: int) -> Any:
        return reference(LONG(number))  # A BLAS with 32-bit integers reads the lower half.

    arguments = [
        *(reference(_BYTE(ord("T" if flipped else "N"))) for flipped in (right, left)),
        *map(integer, (columns, rows, inner)),
        reference(DOUBLE(1)),
        *(b.address, integer(inner if right else columns)),
        *(a.address, integer(rows if left else inner)),
        reference(DOUBLE(0)),
        *(c.address, integer(columns)),
    ]
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(ir.Function(builder.module, kind, _SYMBOL), arguments)
