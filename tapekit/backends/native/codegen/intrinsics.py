"""The names that the source of a kernel calls. Each emits a few instructions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from tapekit.backends.native.codegen.blas import gemm
from tapekit.backends.native.codegen.exponentials import EXPONENTIALS
from tapekit.backends.native.codegen.instructions import (
    DOUBLE,
    LONG,
    Buffer,
    constant,
    declared,
    instruction,
    shaped,
)
from tapekit.backends.native.codegen.lanes import load_lanes, store_lanes, transpose
from tapekit.backends.native.codegen.libm import call_libm, fmod
from tapekit.backends.native.functions import EXPENSIVE, FUNCTIONS
from tapekit.backends.native.processor import processor


def _tagged(builder: Any, address: Any, number: Any) -> Buffer:
    node, zero = builder.module.add_metadata, LONG(0)
    kind = node([f"buffer {number.constant}", node(["tapekit"]), zero])
    return Buffer(address, node([kind, kind, zero]))


def _array(builder: Any, table: Any, number: Any) -> Buffer:
    address = builder.inttoptr(builder.load(builder.gep(table, [number])), DOUBLE.as_pointer())
    return _tagged(builder, address, number)


def _scratch(builder: Any, size: Any, number: Any) -> Buffer:
    """Doubles on the stack of the thread, with a number that no other buffer has."""
    address = builder.alloca(DOUBLE, size)
    address.align = 64
    return _tagged(builder, address, number)


def _load(builder: Any, buffer: Buffer, offset: Any) -> Any:
    value = builder.load(builder.gep(buffer.address, [offset], inbounds=True))
    value.set_metadata("tbaa", buffer.tag)
    return value


def _load_index(builder: Any, buffer: Buffer, offset: Any) -> Any:
    """Loads from a buffer of 32-bit integers."""
    integers = Buffer(builder.bitcast(buffer.address, ir.IntType(32).as_pointer()), buffer.tag)
    return builder.sext(_load(builder, integers, offset), LONG)


def _store(
    combine: Callable[..., Any] | None, builder: Any, buffer: Buffer, offset: Any, value: Any
) -> None:
    if combine is not None:
        value = combine(builder, _load(builder, buffer, offset), value)
    entry = builder.gep(buffer.address, [offset], inbounds=True)
    builder.store(value, entry).set_metadata("tbaa", buffer.tag)


def _sum(builder: Any, old: Any, new: Any) -> Any:
    """An addition that LLVM may reorder.

    All other arithmetic rounds as NumPy's, so ties stay ties.
    """
    return builder.fadd(old, new, flags=["reassoc", "nsz"])


def _extreme(comparison: str) -> Callable[..., Any]:
    def build(builder: Any, a: Any, b: Any) -> Any:
        chosen = builder.select(builder.fcmp_ordered(comparison, a, b), a, b)
        return builder.select(builder.fcmp_unordered("uno", a, a), a, chosen)

    return build


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed(">", a, b), a, b)


def _smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def _clamp(builder: Any, index: Any, length: Any) -> Any:
    return _smaller(
        builder,
        _larger(builder, index, index.type(None)),
        builder.sub(length, constant(length.type, 1)),
    )


def _wrap(builder: Any, index: Any, length: Any) -> Any:
    rest = builder.srem(index, length)
    return builder.select(
        builder.icmp_signed("<", rest, rest.type(None)), builder.add(rest, length), rest
    )


def _inside(builder: Any, index: Any, start: Any, stop: Any) -> Any:
    return builder.icmp_unsigned("<", builder.sub(index, start), builder.sub(stop, start))


def _call(builder: Any, address: Any, *arguments: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [LONG] * len(arguments))
    builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, LONG.as_pointer())


def _claim(builder: Any, address: Any, turn: Any) -> Any:
    earlier = builder.atomic_rmw("max", _word(builder, address), turn, "acq_rel")
    return builder.icmp_signed("<", earlier, turn)


def _relax(builder: Any) -> Any:
    """The pause of a spin loop. It returns about how many cycles that took."""
    if not processor().has("sse2"):
        return LONG(1)
    builder.call(declared(builder.module, "llvm.x86.sse2.pause", ir.VoidType(), []), [])
    return LONG(100)


def _instruction(name: str) -> Callable[..., Any]:
    return partial(instruction, name)


COMBINATIONS = {
    "store_add": _sum,
    "store_maximum": _instruction("maximum"),
    "store_minimum": _instruction("minimum"),
}
"""By the name of a store: what it makes of the old entry and the value."""

INTRINSICS: dict[str, Callable[..., Any]] = {
    **{
        name: partial(call_libm, "pow" if name == "power" else name.replace("arc", "a"))
        for name, function in FUNCTIONS.items()
        if function.cost >= EXPENSIVE
    },
    **EXPONENTIALS,
    **{name: _instruction(name) for name in ("floor", "ceil", "trunc", "rint", "sqrt", "copysign")},
    "absolute": _instruction("fabs"),
    "maximum": _extreme(">"),
    "minimum": _extreme("<"),
    "where": ir.IRBuilder.select,
    "fmod": fmod,
    "gemm": gemm,
    "array": _array,
    "scratch": _scratch,
    "zero_lanes": lambda builder, width: ir.VectorType(DOUBLE, width.constant)(None),
    "load_lanes": load_lanes,
    "store_lanes": store_lanes,
    "transpose": transpose,
    "load": _load,
    "load_index": _load_index,
    "store": partial(_store, None),
    **{name: partial(_store, combine) for name, combine in COMBINATIONS.items()},
    "from_index": lambda builder, index: builder.sitofp(index, shaped(DOUBLE, index)),
    "as_real": lambda builder, mask: builder.uitofp(mask, shaped(DOUBLE, mask)),
    "as_index": lambda builder, value: builder.fptosi(value, shaped(LONG, value)),
    "larger": _larger,
    "smaller": _smaller,
    "clamp": _clamp,
    "wrap": _wrap,
    "inside": _inside,
    # The driver's own, which work on addresses.
    "call": _call,
    "relax": _relax,
    "give_way": _call,
    "words": _word,
    "peek": lambda builder, at: builder.load_atomic(_word(builder, at), "acquire", 8),
    "count": lambda builder, at: builder.atomic_rmw("add", _word(builder, at), LONG(1), "acq_rel"),
    "claim": _claim,
}
"""Each takes a builder, and then the operands. Those of arithmetic may be vectors, if all are."""
