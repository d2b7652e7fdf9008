"""Sends operators, ufuncs and NumPy's functions to their taped versions."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from inspect import signature
from itertools import zip_longest
from typing import Any

import numpy as np
from pyadjoint import AdjFloat, OverloadedType, adjfloat, annotate_tape

from tapekit.arrays import callers, escapes, matrices, recording, unread_controls, writing
from tapekit.arrays.array import Array, is_live, is_taped, root_of
from tapekit.arrays.lifting import lift
from tapekit.arrays.registry import ALIASING, FUNCTIONS, with_out_as_keyword
from tapekit.errors import InputError, UnsupportedError
from tapekit.ops.elementwise import Rule, elementwise
from tapekit.ops.ufuncs import RULES

_DENSE = Array, np.ndarray, float, int, np.float64
_LEAVES = OverloadedType, np.matrix
_SOUGHT: set[np.ufunc] = set()
_HARMLESS = {"casting", "order", "subok"}
_TOTAL = np.add, np.subtract, np.multiply, np.negative, np.positive
_READERS = {np.array2string, np.array_repr, np.array_str, np.result_type, np.can_cast}
_READERS |= {np.save, np.savetxt, np.savez, np.savez_compressed}
"""They give text, a file or a type: nothing that a model goes on with."""


def operate(ufunc: np.ufunc, symbol: Callable[..., Any], left: Any, right: Any, other: Any) -> Any:
    """A binary operator. `other` is the operand that need not be an `Array`."""
    if type(other) not in _DENSE:
        if other is None or isinstance(other, str) or getattr(other, "__array_ufunc__", 0) is None:
            return NotImplemented
        if "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(other):
            return import_module("tapekit.arrays.sparse").operate(symbol, left, right)
        if symbol is operator.mul and isinstance(other, list | tuple):
            count = right if other is left else left
            if not count.shape and count.dtype.kind in "iu":
                return other * int(count)
        if isinstance(other, matrices.MATRICES):
            return matrices.operate(symbol, left, right)
    return apply_ufunc(ufunc, left, right)


def operate_in_place(ufunc: np.ufunc, symbol: Callable[..., Any], target: Array, other: Any) -> Any:
    if target._shape and isinstance(other, matrices.MATRICES):
        other = lift(other)
    result = operate(ufunc, symbol, target, other, other)
    if not target._shape or result is NotImplemented:
        return result
    _store(target, result, ufunc)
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
    if (
        ufunc not in RULES
        and getattr(np, ufunc.__name__, None) is not ufunc
        and ufunc not in _SOUGHT
    ):
        # SciPy's ufuncs dispatch by themselves, and their table loads at the first of them.
        _SOUGHT.add(ufunc)
        import_module("tapekit.arrays.functions.special")
        return apply_ufunc(ufunc, *operands)
    if ufunc not in RULES:
        return _without_rule(ufunc, tuple(operands), {})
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
    for operand in inputs:
        if type(operand) is float:
            inputs = _with_adjfloats(ufunc, inputs)
        elif isinstance(operand, matrices.MATRICES):
            function = ufunc if method == "__call__" else getattr(ufunc, method)
            return matrices.mirrored(function, *inputs, **options)
    if method != "__call__":
        if "out" in options:
            (options["out"],) = options["out"]
        return array_function(getattr(ufunc, method), inputs, options)
    if not options:
        return apply_ufunc(ufunc, *inputs)
    if not (annotate_tape() and holds_taped((inputs, options))):
        return call_plain(ufunc, inputs, options)
    return _with_keywords(ufunc, list(map(lift, inputs)), **options)


def _with_keywords(
    ufunc: np.ufunc,
    operands: list[Any],
    out: Any = (),
    where: Any = True,
    dtype: Any = None,
    **options: Any,
) -> Any:
    if options.keys() - _HARMLESS or (where is not True and not out):
        raise UnsupportedError(
            f"np.{ufunc.__name__} cannot be recorded with these keywords. It takes out=, "
            f"where= together with out=, and dtype=."
        )
    if dtype is not None and np.dtype(dtype).kind != "b":
        operands = [np.astype(operand, dtype, copy=False) for operand in operands]
    if where is not True and ufunc.signature is None and ufunc not in _TOTAL:
        # The entries that are left out are those that would divide by zero, or leave the domain.
        operands = [np.where(where, operand, operand.dtype.type(1)) for operand in operands]
    result = apply_ufunc(ufunc, *operands)
    stored = [
        part
        if target is None
        else _store(target, part if where is True else np.where(where, part, target), ufunc)
        for part, target in zip_longest(result if ufunc.nout > 1 else [result], out)
    ]
    return tuple(stored) if ufunc.nout > 1 else stored[0]


def _with_adjfloats(ufunc: np.ufunc, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """An `AdjFloat` that comes first in a ufunc strips itself. Its caller still has it."""
    frame = sys._getframe(3)
    if frame.f_code.co_filename != adjfloat.__file__:
        return inputs
    given = frame.f_locals.get("inputs") or frame.f_locals.get("args") or ()
    if len(given) != len(inputs):
        raise UnsupportedError(f"np.{ufunc.__name__} lost an AdjFloat. Pass tapekit.array(it).")
    return tuple(old if isinstance(old, AdjFloat) else new for old, new in zip(given, inputs))


def _store(out: Any, result: Any, function: Any) -> Any:
    """Put a new result into `out`."""
    if not isinstance(out, Array):
        if is_live(result) and result.dtype.kind in "fc" and not _is_display():
            raise escapes.into_plain_array()
        np.copyto(out, np.asarray(result))
        return out
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise UnsupportedError(
            f"Cannot cast {function.__name__!r} output from {result.dtype} to {out.dtype}"
        )
    if result.shape != out.shape and np.broadcast_shapes(result.shape, out.shape) != out.shape:
        raise InputError(f"An output of shape {out.shape} cannot hold a result of {result.shape}.")
    if writing.is_plain_write(out, result):
        plain = recording.data_of(result)
        writing.plain_data(out, result)[...] = plain
    else:
        writing.overwrite(out, result, is_temporary=True)
    return out


def array_function(function: Any, args: Any, kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, recorded if an argument is live."""
    args, kwargs = with_out_as_keyword(function, args, kwargs)
    if kwargs.get("out", 0) is None:
        kwargs = {name: value for name, value in kwargs.items() if name != "out"}
    taped = FUNCTIONS.get(function)
    if function in ALIASING:
        return FUNCTIONS[function](*args, **kwargs)
    if taped is None and function in buffers.CONSTRUCTORS:  # It came here by `like=`.
        return buffers.CONSTRUCTORS[function](*args, **kwargs)
    leaves = list(_leaves((args, kwargs)))
    has_taped = any(map(_is_recorded, leaves))
    if has_taped and any(issubclass(type(leaf), matrices.MATRICES) for leaf in leaves):
        return matrices.mirrored(function, *args, **kwargs)
    if not (has_taped and annotate_tape()):
        return call_plain(function, args, kwargs)
    if taped is None:
        return _without_rule(function, args, kwargs)
    out = kwargs.pop("out", None)
    try:
        _signature(taped).bind(*args, **kwargs)
    except TypeError as error:
        raise UnsupportedError(
            f"{callers.public_name(function)} cannot be recorded with these arguments: {error}. "
            f"It takes {_signature(taped)}, and out= as a keyword."
        ) from None
    if out is not None and not holds_taped((args, kwargs)):
        return _store(out, call_plain(function, args, kwargs), function)
    result = taped(*args, **kwargs)
    if out is None:
        return result
    # A result may be an argument itself, which has to keep its own data.
    return _store(out, np.copy(result), function)


def _without_rule(function: Any, args: Any, kwargs: Any) -> Any:
    if function in _READERS or _is_display():
        return call_plain(function, args, kwargs)
    leaves = list(filter(_is_recorded, _leaves((args, kwargs))))
    if not all(isinstance(leaf, Array) and leaf.dtype.kind in "biu" for leaf in leaves):
        raise escapes.unsupported(function)

    # Masks and indices have no derivative to lose. They only have to stay as they are.
    def fixed(array: Array) -> Any:
        return np.asarray(array)[()] if is_taped(array) else array

    return call_plain(function, _unwrapped(args, fixed), _unwrapped(kwargs, fixed))


def _is_display() -> bool:
    return callers.is_display(sys._getframe(1))


@cache
def _signature(function: Callable[..., Any]) -> Any:
    found = signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return found.replace(parameters=bare, return_annotation=found.empty)


def _is_recorded(value: Any) -> bool:
    return is_taped(value) if isinstance(value, Array) else isinstance(value, OverloadedType)


def holds_taped(nest: Any) -> bool:
    """Whether a nest of lists, tuples and dictionaries has a taped value of any type in it."""
    return any(map(_is_recorded, _leaves(nest)))


def _leaves(nest: Any) -> Iterator[Any]:
    items = nest.values() if type(nest) is dict else nest
    if len(items) > 16 and set(map(type, items)) <= {int, float, np.float64, np.int64}:
        return
    for item in items:
        if isinstance(item, _LEAVES):
            yield item
        elif isinstance(item, list | tuple) or type(item) is dict:
            yield from _leaves(item)
        elif type(item) is np.ndarray and item.dtype.hasobject:
            yield from _leaves(item.ravel())


def _unwritable(array: Array) -> Any:
    return array.value if is_taped(array) and array.shape else array._current()


def _unwrapped(nest: Any, read: Callable[[Array], Any] = _unwritable) -> Any:
    if isinstance(nest, Array):
        return read(nest)
    if isinstance(nest, AdjFloat):
        return float(nest)
    if type(nest) in (list, tuple):
        return type(nest)([_unwrapped(item, read) for item in nest])
    return {k: _unwrapped(v, read) for k, v in nest.items()} if type(nest) is dict else nest


def call_for_display(function: Any, args: Any, kwargs: Any) -> Any:
    """A plotting library gets plain results, and leaves nothing on the tape."""
    read = operator.attrgetter("value")
    return function(*_unwrapped(args, read), **_unwrapped(kwargs, read))


def call_plain(function: Any, args: Any, kwargs: Any) -> Any:
    """The library's own function, where nothing has to be recorded. Float results are wrapped."""
    out = kwargs.pop("out", None)
    arrays = [leaf for leaf in _leaves((args, kwargs)) if isinstance(leaf, Array)]
    recording.note_constants(arrays)
    plain_args, plain_kwargs = _unwrapped(args), _unwrapped(kwargs)
    if out is not None:
        outs = out if type(out) is tuple else (out,)
        where = plain_kwargs.get("where") if isinstance(function, np.ufunc) else None
        targets = tuple(_plain_output(o, arrays, where) for o in outs)
        function(*plain_args, **plain_kwargs, out=targets if type(out) is tuple else targets[0])
        return outs[0] if len(outs) == 1 else out
    result = function(*plain_args, **plain_kwargs)
    return _wrapped(result, arrays, any(map(is_taped, arrays)))


def _plain_output(out: Any, sources: list[Array], where: Any) -> Any:
    if not isinstance(out, Array):
        return out
    index = ... if where is None else np.broadcast_to(np.asarray(where, bool), out.shape)
    return writing.plain_data(out, *sources, index=index)


def _wrapped(result: Any, sources: list[Array], taped: bool) -> Any:
    if isinstance(result, list | tuple):
        parts = [_wrapped(part, sources, taped) for part in result]
        return type(result)(*parts) if hasattr(result, "_fields") else type(result)(parts)
    wrapped = recording.wrap_result(result, taped)
    if taped:
        unread_controls.inherit(wrapped, sources)
    if isinstance(wrapped, Array) and wrapped.shape:
        for source in map(root_of, sources):
            if not source._taped and (result is source._held or result.base is not None):
                if not np.may_share_memory(result, source._held):
                    continue
                if taped:
                    return recording.wrap_result(result.copy(), taped)
                source._lent = wrapped._lent = True
    return wrapped


from tapekit.arrays import buffers  # noqa: E402
