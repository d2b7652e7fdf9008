"""Calls of the C library's functions, which take whole vectors where glibc's libmvec has them.

A vector's results may differ from libm's in the last digits. So a single entry goes through the
vector function too: equal operands then give equal results, wherever in a loop they stand.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from llvmlite import binding, ir

from tapekit.backends.native.codegen.instructions import (
    INT,
    call,
    constant,
    instruction,
    is_vector,
    splat,
)
from tapekit.backends.native.processor import processor

_LIBRARY = "libmvec.so.1"
_PREFIXES = {"avx512f": "_ZGVeN8", "avx2": "_ZGVdN4"}
"""How the names begin in the vector function ABI, by the processor's feature."""


@cache
def vector_prefix() -> str | None:
    try:
        binding.load_library_permanently(_LIBRARY)
    except RuntimeError:
        return None
    return next((start for feature, start in _PREFIXES.items() if processor().has(feature)), None)


def call_libm(name: str, builder: Any, *values: Any) -> Any:
    prefix, first = vector_prefix(), values[0]
    if prefix and binding.address_of_symbol(symbol := f"{prefix}{'v' * len(values)}_{name}"):
        if is_vector(first):
            return call(symbol, builder, *values)
        filled = [splat(builder, x, processor().lanes) for x in values]
        return builder.extract_element(call(symbol, builder, *filled), INT(0))
    if not is_vector(first):
        return call(name, builder, *values)
    result = first
    for lane in map(INT, range(first.type.count)):
        one = call(name, builder, *[builder.extract_element(x, lane) for x in values])
        result = builder.insert_element(result, one, lane)
    return result


def fmod(b: Any, x: Any, y: Any) -> Any:
    """As exact as libm's, which takes a step for each bit of the quotient."""
    kind = x.type
    size, divisor = instruction("fabs", b, x), instruction("fabs", b, y)
    times = instruction("trunc", b, b.fdiv(size, divisor))
    rest = instruction("fma", b, b.fneg(times), divisor, size)
    is_hard = b.or_(
        b.fcmp_unordered(">=", times, constant(kind, 2.0**52)), b.fcmp_unordered("uno", rest, rest)
    )
    # The division may have rounded up to a whole number.
    rest = b.select(b.fcmp_ordered("<", rest, kind(None)), b.fadd(rest, divisor), rest)
    easy, before = instruction("copysign", b, rest, x), b.block
    lanes = b.bitcast(is_hard, ir.IntType(getattr(kind, "count", 1)))
    with b.if_then(b.icmp_unsigned("!=", lanes, lanes.type(0)), likely=False):
        hard, detour = b.frem(x, y), b.block
    result = b.phi(kind)
    result.add_incoming(easy, before)
    result.add_incoming(hard, detour)
    return result
