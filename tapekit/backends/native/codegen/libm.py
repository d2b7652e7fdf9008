"""Calls of the C library's functions, which take whole vectors where glibc's libmvec has them.

A vector's results may differ from libm's in the last digits. So a single entry goes through the
vector function too: equal operands then give equal results, wherever in a loop they stand.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from llvmlite import binding, ir

from tapekit.backends.native.codegen.instructions import DOUBLE, call, declared

_LIBRARY = "libmvec.so.1"
_INSTRUCTION_SETS = ("avx512f", "e", 8), ("avx2", "d", 4)
"""A processor's feature, its letter in the vector function ABI, and its lanes."""


@cache
def vector_form() -> tuple[str, int] | None:
    """How the names of the vector functions begin, and their lanes."""
    try:
        binding.load_library_permanently(_LIBRARY)
    except RuntimeError:
        return None
    features = binding.get_host_cpu_features()
    forms = ((f"_ZGV{x}N{n}", n) for feature, x, n in _INSTRUCTION_SETS if features.get(feature))
    return next(forms, None)


def call_libm(name: str, builder: Any, *values: Any) -> Any:
    form, operands = vector_form(), "v" * len(values)
    if form is None or not binding.address_of_symbol(symbol := f"{form[0]}{operands}_{name}"):
        return call(name, builder, *values)
    single, lanes = f"one_{name}", form[1]
    if single not in builder.module.globals:
        function = declared(builder.module, single, DOUBLE, len(values))
        _through(
            function, declared(builder.module, symbol, ir.VectorType(DOUBLE, lanes), len(values))
        )
        variant = f"_ZGV_LLVM_N{lanes}{operands}_{single}({symbol})"
        # llvmlite's own `add` takes only the attributes that have no value.
        set.add(function.attributes, f'"vector-function-abi-variant"="{variant}"')
    return call(single, builder, *values)


def _through(function: ir.Function, vector: ir.Function) -> None:
    """Gives `function` a body, which fills all lanes of `vector` alike."""
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder, kind = ir.IRBuilder(function.append_basic_block()), vector.ftype.return_type
    zero, everywhere = ir.IntType(32)(0), ir.VectorType(ir.IntType(32), kind.count)(None)
    firsts = [builder.insert_element(kind(None), x, zero) for x in function.args]
    filled = [builder.shuffle_vector(x, x, everywhere) for x in firsts]
    builder.ret(builder.extract_element(builder.call(vector, filled), zero))
