"""Sends operators, ufuncs and NumPy's functions to their taped versions."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from inspect import signature
from typing import Any

import numpy as np
from pyadjoint import AdjFloat, OverloadedType, adjfloat, annotate_tape

from tapekit.arrays import callers, escapes, recording, writing
from tapekit.arrays.array import Array, is_live, is_taped, root_of
from tapekit.arrays.lifting import lift
from tapekit.arrays.registry import ALIASING, FUNCTIONS
from tapekit.errors import InputError, UnsupportedError
from tapekit.ops.elementwise import Rule, elementwise
from tapekit.ops.ufuncs import RULES

_DENSE = Array, np.ndarray, float, int, np.float64
_SOUGHT: set[np.ufunc] = set()
_DEFAULTS = {"where": True, "casting": "same_kind", "order": "K", "subok": True, "dtype": None}


def operate(ufunc: np.ufunc, symbol: Callable[..., Any], left: Any, right: Any, other: Any) -> Any:
    """A binary operator. `other` is the operand that need not be an `Array`."""
    if type(other) not in _DENSE:
        if other is None or isinstance(other, str) or getattr(other, "__array_ufunc__", 0) is None:
            return NotImplemented
        if "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(other):
            return import_module("tapekit.arrays.sparse").operate(symbol, left, right)
        if symbol is operator.mul and isinstance(other, np.matrix):
            return np.dot(left, right)
    return apply_ufunc(ufunc, left, right)


def operate_in_place(ufunc: np.ufunc, symbol: Callable[..., Any], target: Array, other: Any) -> Any:
    result = operate(ufunc, symbol, target, other, other)
    if not target._shape or result is NotImplemented:
        return result
    _store(target, result, ufunc.__name__)
    return target


def apply_ufunc(ufunc: np.ufunc, *inputs: Any) -> Any:
    special = FUNCTIONS.get(ufunc)
    operands = list(map(lift, inputs))
    if not (annotate_tape() and any(map(is_taped, operands))):
        # Python's numbers stay as they are: they leave the type of a float32 array alone.
        weak = (x if type(x) in (int, float, complex) else y for x, y in zip(inputs, operands))
        return call_plain(ufunc, tuple(weak), {})
    if special is not None:
        return special(*operands)
    if ufunc not in RULES and ufunc.__name__ not in np.__all__ and ufunc not in _SOUGHT:
        # SciPy's ufuncs dispatch by themselves, and their table loads at the first of them.
        _SOUGHT.add(ufunc)
        import_module("tapekit.scipy.special")
        return apply_ufunc(ufunc, *operands)
    if ufunc not in RULES:
        raise escapes.unsupported(ufunc)
    return apply_rule(RULES[ufunc], *operands)


def apply_rule(rule: Rule, *operands: Any) -> Any:
    """An elementwise rule, on lifted operands."""
    if rule.real and any(operand.dtype.kind == "c" for operand in operands):
        raise UnsupportedError(
            f"np.{rule.name} has no derivative for complex values. Apply it to .real or abs()."
        )
    try:
        op = elementwise(rule, tuple([operand.shape for operand in operands]))
    except ValueError:
        shapes = " ".join(str(operand.shape) for operand in operands)
        raise InputError(f"operands could not be broadcast together with shapes {shapes}") from None
    return recording.record(op, *operands)


def array_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: Any) -> Any:
    if method != "__call__":
        if "out" in options:
            (options["out"],) = options["out"]
        return array_function(getattr(ufunc, method), inputs, options)
    if type(inputs[0]) is float:
        inputs = _with_adjfloats(ufunc, inputs)
    if not options:
        return apply_ufunc(ufunc, *inputs)
    outs, where = options.pop("out", None), options.pop("where", True)
    if not any(map(is_live, (*inputs, *(outs or ()), where))):
        options.update({"out": outs} if outs else {}, **({} if where is True else {"where": where}))
        return call_plain(ufunc, inputs, options)
    result = apply_ufunc(ufunc, *inputs)
    if (dtype := options.pop("dtype", None)) is not None:
        result = np.astype(result, dtype)
    unknown = [name for name in options if name not in _DEFAULTS]
    if unknown or (where is not True and outs is None) or len(outs or ()) > 1:
        raise UnsupportedError(
            f"np.{ufunc.__name__} cannot be recorded with these keywords. It takes one out=, "
            f"where= together with out=, and dtype=."
        )
    if outs is None:
        return result
    if where is not True:
        result = np.where(where, result, outs[0])
    return _store(outs[0], result, ufunc.__name__)


def _with_adjfloats(ufunc: np.ufunc, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """An `AdjFloat` that comes first in a ufunc strips itself. Its caller still has it."""
    frame = sys._getframe(3)
    if frame.f_code.co_filename != adjfloat.__file__:
        return inputs
    given = frame.f_locals.get("inputs") or frame.f_locals.get("args") or ()
    if len(given) != len(inputs):
        raise UnsupportedError(f"np.{ufunc.__name__} lost an AdjFloat. Pass tapekit.array(it).")
    return tuple(old if isinstance(old, AdjFloat) else new for old, new in zip(given, inputs))


def _store(out: Any, result: Any, name: str) -> Any:
    """Put a new result into `out`."""
    if not isinstance(out, Array):
        if is_live(result):
            raise escapes.into_plain_array()
        out[...] = result
        return out
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise UnsupportedError(f"Cannot cast {name!r} output from {result.dtype} to {out.dtype}")
    if result.shape != out.shape and np.broadcast_shapes(result.shape, out.shape) != out.shape:
        raise InputError(f"An output of shape {out.shape} cannot hold a result of {result.shape}.")
    if writing.is_plain_write(out, result):
        plain = recording.data_of(result)
        writing.plain_data(out)[...] = plain
    else:
        writing.overwrite(out, result, is_temporary=True)
    return out


def array_function(function: Any, args: Any, kwargs: Any, types: Any = ()) -> Any:
    """`function(*args, **kwargs)`, recorded if an argument is live."""
    taped = FUNCTIONS.get(function)
    if function in ALIASING:
        return FUNCTIONS[function](*args, **kwargs)
    if taped is None and function in buffers.CONSTRUCTORS:  # It came here by `like=`.
        return buffers.CONSTRUCTORS[function](*args, **kwargs)
    if not (annotate_tape() and any(map(_is_recorded, _leaves((args, kwargs))))):
        return call_plain(function, args, kwargs)
    if taped is None:
        raise escapes.unsupported(function)
    out = kwargs.pop("out", None)
    try:
        _signature(taped).bind(*args, **kwargs)
    except TypeError as error:
        raise UnsupportedError(
            f"{callers.public_name(function)} cannot be recorded with these arguments: {error}. "
            f"It takes {_signature(taped)}, and out= as a keyword."
        ) from None
    if out is not None and not any(map(_is_recorded, _leaves((args, kwargs)))):
        return _store(out, call_plain(function, args, kwargs), function.__name__)
    result = taped(*args, **kwargs)
    if out is None:
        return result
    # A result may be an argument itself, which has to keep its own data.
    return _store(out, np.copy(result), function.__name__)


@cache
def _signature(function: Callable[..., Any]) -> Any:
    found = signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return found.replace(parameters=bare, return_annotation=found.empty)


def _is_recorded(value: Any) -> bool:
    return is_taped(value) if isinstance(value, Array) else isinstance(value, OverloadedType)


def _leaves(nest: Any) -> Iterator[Any]:
    for item in nest.values() if type(nest) is dict else nest:
        if isinstance(item, list | tuple) or type(item) is dict:
            yield from _leaves(item)
        elif isinstance(item, OverloadedType):
            yield item


def _unwrapped(nest: Any) -> Any:
    if isinstance(nest, Array):
        return nest.value if is_taped(nest) and nest.shape else nest._current()
    if type(nest) in (list, tuple):
        return type(nest)(map(_unwrapped, nest))
    return {k: _unwrapped(v) for k, v in nest.items()} if type(nest) is dict else nest


def call_plain(function: Any, args: Any, kwargs: Any) -> Any:
    """The library's own function, where nothing has to be recorded. Float results are wrapped."""
    out = kwargs.pop("out", None)
    arrays = [leaf for leaf in _leaves((args, kwargs)) if isinstance(leaf, Array)]
    recording.note_constants(arrays)
    plain_args, plain_kwargs = _unwrapped(args), _unwrapped(kwargs)
    if out is not None:
        outs = out if type(out) is tuple else (out,)
        targets = tuple(writing.plain_data(o) if isinstance(o, Array) else o for o in outs)
        function(*plain_args, **plain_kwargs, out=targets if type(out) is tuple else targets[0])
        return outs[0] if len(outs) == 1 else out
    result = function(*plain_args, **plain_kwargs)
    return _wrapped(result, arrays, any(map(is_taped, arrays)))


def _wrapped(result: Any, sources: list[Array], taped: bool) -> Any:
    if isinstance(result, list | tuple):
        parts = [_wrapped(part, sources, taped) for part in result]
        return type(result)(*parts) if hasattr(result, "_fields") else type(result)(parts)
    wrapped = recording.wrap_result(result, taped)
    if isinstance(wrapped, Array) and wrapped.shape:
        for source in map(root_of, sources):
            if not source._taped and (result is source._data or result.base is not None):
                if not np.may_share_memory(result, source._data):
                    continue
                if taped:
                    return recording.wrap_result(result.copy(), taped)
                source._lent = wrapped._lent = True
    return wrapped


from tapekit.arrays import buffers  # noqa: E402
