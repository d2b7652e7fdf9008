"""Calls the BLAS that SciPy has, on a kernel's own buffers."""

from __future__ import annotations

import ctypes
from typing import Any

from llvmlite import binding, ir
from scipy.linalg import cython_blas

from tapekit.backends.native.codegen.instructions import DOUBLE, LONG

_SYMBOL, _BYTE = "tapekit_dgemm", ir.IntType(8)


def link_blas() -> None:
    binding.add_symbol(_SYMBOL, exported_address(cython_blas, "dgemm"))


def exported_address(module: Any, name: str) -> int:
    """The address of a C function that a Cython module exports."""
    capsule, kind, api = module.__pyx_capi__[name], ctypes.PYFUNCTYPE, ctypes.pythonapi
    signature = kind(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    pointer = kind(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", api)
    )
    return int(pointer(capsule, signature(capsule)))


def gemm(builder: Any, a: Any, b: Any, c: Any, k: Any, *numbers: Any) -> None:
    """`c[k] = a[k] @ b[k]`, given its rows and columns, the inner length, and what is flipped.

    To Fortran each matrix is its transpose, so the factors change places.
    """
    rows, columns, inner, left, right = (number.constant for number in numbers)

    def reference(value: Any) -> Any:
        module = builder.module
        place = ir.GlobalVariable(module, value.type, module.get_unique_name("argument"))
        place.initializer, place.global_constant, place.linkage = value, True, "private"
        return place

    def matrix(stack: Any, size: int) -> Any:
        return builder.gep(stack.address, [builder.mul(k, LONG(size))])

    def integer(number: int) -> Any:
        return reference(LONG(number))  # A BLAS with 32-bit integers reads the lower half.

    arguments = [
        *(reference(_BYTE(ord("T" if flipped else "N"))) for flipped in (right, left)),
        *map(integer, (columns, rows, inner)),
        reference(DOUBLE(1)),
        *(matrix(b, inner * columns), integer(inner if right else columns)),
        *(matrix(a, rows * inner), integer(rows if left else inner)),
        reference(DOUBLE(0)),
        *(matrix(c, rows * columns), integer(columns)),
    ]
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(ir.Function(builder.module, kind, _SYMBOL), arguments)
