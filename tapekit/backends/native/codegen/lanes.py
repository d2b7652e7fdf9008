"""Intrinsics for procedures that hold whole vectors in their variables."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from tapekit.backends.native.codegen.instructions import DOUBLE, LONG, shuffled


def _address(builder: Any, buffer: Any, offset: Any, kind: ir.VectorType) -> Any:
    return builder.bitcast(builder.gep(buffer.address, [offset], inbounds=True), kind.as_pointer())


def load_lanes(builder: Any, buffer: Any, offset: Any, width: Any) -> Any:
    kind = ir.VectorType(DOUBLE, width.constant)
    value = builder.load(_address(builder, buffer, offset, kind), align=8, typ=kind)
    value.set_metadata("tbaa", buffer.tag)
    return value


def store_lanes(builder: Any, buffer: Any, offset: Any, value: Any) -> None:
    address = _address(builder, buffer, offset, value.type)
    builder.store(value, address, align=8).set_metadata("tbaa", buffer.tag)


def transpose(builder: Any, *operands: Any) -> None:
    """Copies a square tile. Source and target are each a buffer, a start and a stride of rows."""
    source, start, stride, target, other_start, other_stride, width = operands
    count = width.constant

    def offsets(start: Any, stride: Any) -> list[Any]:
        return [builder.add(start, LONG(k * stride.constant), flags=["nsw"]) for k in range(count)]

    rows = [load_lanes(builder, source, offset, width) for offset in offsets(start, stride)]
    # Each round exchanges one bit of the row's number with that bit of the lane's.
    for bit in (1 << k for k in range(count.bit_length() - 1)):
        low = [count + k - bit if k & bit else k for k in range(count)]
        for k in (k for k in range(count) if not k & bit):
            first, second = rows[k], rows[k + bit]
            rows[k] = shuffled(builder, first, low, second)
            rows[k + bit] = shuffled(builder, first, [lane + bit for lane in low], second)
    for offset, row in zip(offsets(other_start, other_stride), rows):
        store_lanes(builder, target, offset, row)
