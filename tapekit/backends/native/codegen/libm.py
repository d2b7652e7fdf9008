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
    form, module, count = vector_form(), builder.module, len(values)
    if form is None or not binding.address_of_symbol(symbol := f"{form[0]}{'v' * count}_{name}"):
        return call(name, builder, *values)
    if f"one_{name}" not in module.globals:
        vector = declared(module, symbol, ir.VectorType(DOUBLE, form[1]), count)
        _through(_single(name, vector), vector)
    return _call_single(name, builder, *values)


def _call_single(name: str, builder: Any, *values: Any) -> Any:
    # On some processors LLVM would keep to narrower vectors, and so not find the vector form.
    _set_attribute(builder.function, "prefer-vector-width", "512")
    return call(f"one_{name}", builder, *values)


def _set_attribute(function: ir.Function, name: str, value: str) -> None:
    """llvmlite's own `add` takes only the attributes that have no value."""
    set.add(function.attributes, f'"{name}"="{value}"')


def _single(name: str, vector: ir.Function) -> ir.Function:
    """A function of single entries, which LLVM replaces by `vector` in a loop."""
    count, lanes = len(vector.args), vector.ftype.return_type.count
    function = declared(vector.module, f"one_{name}", DOUBLE, count)
    function.linkage = "internal"
    function.attributes.add("noinline")
    variant = f"_ZGV_LLVM_N{lanes}{'v' * count}_{function.name}({vector.name})"
    _set_attribute(function, "vector-function-abi-variant", variant)
    return function


def _through(function: ir.Function, vector: ir.Function) -> None:
    """Gives `function` a body, which fills all lanes of `vector` alike."""
    builder, kind = ir.IRBuilder(function.append_basic_block()), vector.ftype.return_type
    zero, everywhere = ir.IntType(32)(0), ir.VectorType(ir.IntType(32), kind.count)(None)
    firsts = [builder.insert_element(kind(None), x, zero) for x in function.args]
    filled = [builder.shuffle_vector(x, x, everywhere) for x in firsts]
    builder.ret(builder.extract_element(builder.call(vector, filled), zero))


def fmod(builder: Any, *values: Any) -> Any:
    """As exact as libm's, which takes a step for each bit of the quotient."""
    module, (_, lanes) = builder.module, vector_form() or ("", 2)
    if "one_fmod" not in module.globals:
        vector = declared(module, "many_fmod", ir.VectorType(DOUBLE, lanes), 2)
        _define_fmod(vector)
        _define_fmod(_single("fmod", vector))
    return _call_single("fmod", builder, *values)


def _define_fmod(function: ir.Function) -> None:
    function.linkage = "weak_odr"  # Each kernel has it, and LLVM leaves its signature alone.
    function.attributes.add("noinline")
    b, kind = ir.IRBuilder(function.append_basic_block()), function.ftype.return_type
    count = getattr(kind, "count", 1)

    def apply(name: str, *values: Any) -> Any:
        symbol = f"llvm.{name}.{'' if kind == DOUBLE else f'v{count}'}f64"
        return b.call(declared(b.module, symbol, kind, len(values)), values)

    size, divisor = (apply("fabs", x) for x in function.args)
    times = apply("trunc", b.fdiv(size, divisor))
    rest = apply("fma", b.fneg(times), divisor, size)
    is_hard = b.or_(
        b.fcmp_unordered(">=", times, kind(2.0**52)),
        b.fcmp_unordered("uno", rest, rest),
    )
    lanes = b.bitcast(is_hard, ir.IntType(count))
    with b.if_then(b.icmp_unsigned("!=", lanes, lanes.type(0)), likely=False):
        b.ret(b.frem(*function.args))
    # The division may have rounded up to a whole number.
    rest = b.select(b.fcmp_ordered("<", rest, kind(None)), b.fadd(rest, divisor), rest)
    b.ret(apply("copysign", rest, function.args[0]))
