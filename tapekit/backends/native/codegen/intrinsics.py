"""The names that generated source calls, for Numba. Each is a few instructions without a branch."""

from __future__ import annotations

from collections.abc import Callable
from math import inf, nan
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, register_model

from tapekit.backends.native.codegen.exponentials import EXPONENTIALS
from tapekit.backends.native.functions import DEAR, FUNCTIONS

_DOUBLE, _LONG = ir.DoubleType(), ir.IntType(64)
_REAL, _INDEX, _MASK = types.float64, types.int64, types.boolean
_TABLE = types.CPointer(_INDEX)

SIGNATURE = types.void(_TABLE, _INDEX, _INDEX)
NAMES: dict[str, Any] = {"INF": inf, "NAN": nan}


class _Buffer(types.Type):
    """The address of doubles. Its number tells LLVM that it overlaps no other buffer."""

    def __init__(self, number: int) -> None:
        self.number = number
        super().__init__(f"tapekit_buffer_{number}")


register_model(_Buffer)(models.OpaqueModel)


def _entry(builder: Any, address: Any, offset: Any) -> Any:
    return builder.gep(builder.bitcast(address, _DOUBLE.as_pointer()), [offset], inbounds=True)


def _tagged(builder: Any, instruction: Any, buffer: _Buffer) -> Any:
    node, zero = builder.module.add_metadata, _LONG(0)
    kind = node([buffer.name, node(["tapekit"]), zero])
    instruction.set_metadata("tbaa", node([kind, kind, zero]))
    return instruction


def _array(context: Any, table: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.load(builder.gep(values[0], [values[1]]))
        return builder.inttoptr(address, ir.IntType(8).as_pointer())

    return _Buffer(number.literal_value)(table, _INDEX), emit


def _load(context: Any, buffer: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _tagged(builder, builder.load(_entry(builder, *values)), buffer)

    return _REAL(buffer, _INDEX), emit


def _writer(combine: Callable[..., Any] | None) -> Any:
    def write(context: Any, buffer: Any, offset: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            entry, new = _entry(builder, *values[:2]), values[2]
            if combine is not None:
                new = combine(builder, _tagged(builder, builder.load(entry), buffer), new)
            _tagged(builder, builder.store(new, entry), buffer)

        return types.void(buffer, _INDEX, _REAL), emit

    return intrinsic(write)


def _sum(builder: Any, old: Any, new: Any) -> Any:
    """Sums alone may be reordered. All other arithmetic rounds as NumPy's, so ties stay ties."""
    return builder.fadd(old, new, flags=["reassoc", "nsz"])


def _define(name: str, signature: Any, build: Callable[..., Any]) -> None:
    """`build(builder, *operands)` emits the instructions."""
    typed = signature, lambda context, builder, signature, values: build(builder, *values)
    by_count = {
        1: lambda context, a: typed,
        2: lambda context, a, b: typed,
        3: lambda context, a, b, c: typed,
        4: lambda context, a, b, c, d: typed,
    }
    NAMES[name] = intrinsic(by_count[len(signature.args)])


def _calling(symbol: str) -> Callable[..., Any]:
    def build(builder: Any, *values: Any) -> Any:
        kind = ir.FunctionType(_DOUBLE, [_DOUBLE] * len(values))
        function = get_or_insert_function(builder.module, kind, symbol)
        if not symbol.startswith("llvm."):
            function.attributes.add("readnone")
            function.attributes.add("nounwind")
        return builder.call(function, values)

    return build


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
    return _smaller(builder, _larger(builder, index, _LONG(0)), builder.sub(length, _LONG(1)))


def _wrap(builder: Any, index: Any, length: Any) -> Any:
    rest = builder.srem(index, length)
    return builder.select(builder.icmp_signed("<", rest, _LONG(0)), builder.add(rest, length), rest)


def _inside(builder: Any, index: Any, start: Any, stop: Any) -> Any:
    return builder.icmp_unsigned("<", builder.sub(index, start), builder.sub(stop, start))


def _call(builder: Any, address: Any, *arguments: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_LONG] * len(arguments))
    builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _LONG.as_pointer())


def _claim(builder: Any, address: Any, turn: Any) -> Any:
    earlier = builder.atomic_rmw("max", _word(builder, address), turn, "acq_rel")
    return builder.icmp_signed("<", earlier, turn)


NAMES.update(array=intrinsic(prefer_literal=True)(_array), load=intrinsic(_load))
NAMES.update(store=_writer(None), store_add=_writer(_sum))
for _name in ("maximum", "minimum"):
    NAMES[f"store_{_name}"] = _writer(_calling(f"llvm.{_name}.f64"))
for _name, _function in FUNCTIONS.items():
    if _function.cost >= DEAR:
        _symbol = "pow" if _name == "power" else _name.replace("arc", "a")
        _build = EXPONENTIALS.get(_name) or _calling(_symbol)
        _define(_name, _REAL(*[_REAL] * len(_function.operands)), _build)
for _name in ("floor", "ceil", "trunc", "rint", "sqrt"):
    _define(_name, _REAL(_REAL), _calling(f"llvm.{_name}.f64"))
_define("from_index", _REAL(_INDEX), lambda builder, index: builder.sitofp(index, _DOUBLE))
_define("absolute", _REAL(_REAL), _calling("llvm.fabs.f64"))
_define("copysign", _REAL(_REAL, _REAL), _calling("llvm.copysign.f64"))
_define("maximum", _REAL(_REAL, _REAL), _extreme(">"))
_define("minimum", _REAL(_REAL, _REAL), _extreme("<"))
_define("where", _REAL(_MASK, _REAL, _REAL), lambda builder, *values: builder.select(*values))
_define("as_real", _REAL(_MASK), lambda builder, mask: builder.uitofp(mask, _DOUBLE))
_define("as_index", _INDEX(_REAL), lambda builder, value: builder.fptosi(value, _LONG))
_define("larger", _INDEX(_INDEX, _INDEX), _larger)
_define("smaller", _INDEX(_INDEX, _INDEX), _smaller)
_define("clamp", _INDEX(_INDEX, _INDEX), _clamp)
_define("wrap", _INDEX(_INDEX, _INDEX), _wrap)
_define("inside", _MASK(_INDEX, _INDEX, _INDEX), _inside)

# The driver's own, which work on addresses.
_define("call", types.void(_INDEX, _INDEX, _INDEX, _INDEX), _call)
_define("give_way", types.void(_INDEX), _call)
_define("peek", _INDEX(_INDEX), lambda b, address: b.load_atomic(_word(b, address), "acquire", 8))
_define("claim", _MASK(_INDEX, _INDEX), _claim)
_define(
    "count", _INDEX(_INDEX), lambda b, at: b.atomic_rmw("add", _word(b, at), _LONG(1), "acq_rel")
)
