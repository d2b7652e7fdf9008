"""Sends operators and ufuncs to their rules in `ops/ufuncs.py`, or to their taped versions."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from importlib import import_module
from itertools import starmap, zip_longest
from typing import Any

import numpy as np
from pyadjoint import AdjFloat, adjfloat

from tapekit.arrays import dispatch, foreign, matrices, nests, recording, untaped, writing
from tapekit.arrays.array import Array, is_live
from tapekit.arrays.lifting import lift
from tapekit.arrays.registry import FUNCTIONS
from tapekit.errors import UnsupportedError
from tapekit.ops.rules import RULES

_DENSE = Array, np.ndarray, float, int, np.float64
_ORDINARY = {Array, float, int, np.float64}
_ARITHMETIC = np.add, np.subtract, np.multiply, np.divide
_IGNORED_KEYWORDS = {"casting", "order", "subok"}
_DEFINED_EVERYWHERE = np.add, np.subtract, np.multiply, np.negative, np.positive


def operate(ufunc: np.ufunc, symbol: Callable[..., Any], left: Any, right: Any, other: Any) -> Any:
    """A binary operator. `other` is the operand that need not be an `Array`."""
    if type(other) not in _DENSE:
        is_text = other is None or isinstance(other, str)
        array = right if other is left else left
        if (is_text and untaped.data(array) is None) or matrices.takes_operators(other):
            return NotImplemented
        if nests.is_scipy_sparse(other):
            return import_module("tapekit.arrays.sparse").operate(symbol, left, right)
        is_repeated = symbol is operator.mul and isinstance(other, list | tuple)
        if is_repeated and not array.shape and array.dtype.kind in "iu":
            return other * int(array)
        if isinstance(other, matrices.MATRICES):
            return matrices.operate(symbol, left, right)
        if foreign.is_foreign(other):
            result = foreign.operate(ufunc, symbol, left, right, other)
            if result is not None:
                return result
    return apply_ufunc(ufunc, left, right)


def arithmetic(ufunc: np.ufunc, symbol: Callable[..., Any], is_reflected: bool) -> Any:
    """An operator of `Array`, with a fast path, since most of a recording comes through here."""
    rule = RULES[ufunc] if ufunc in _ARITHMETIC else None

    def method(self: Array, other: Any) -> Any:
        if rule is not None and (kind := type(other)) in _ORDINARY and is_live(self):
            lifted, shape = (other, other._shape) if kind is Array else (lift(other), ())
            if is_reflected:
                op = recording.operation(rule, (shape, self._shape))
                return recording.Node((lifted, self)).applied(op)
            op = recording.operation(rule, (self._shape, shape))
            return recording.Node((self, lifted)).applied(op)
        left, right = (other, self) if is_reflected else (self, other)
        if rule is not None and (result := untaped.computed(ufunc, left, right)) is not None:
            return result
        return operate(ufunc, symbol, left, right, other)

    return method


def operate_in_place(ufunc: np.ufunc, method: Callable[..., Any], target: Array, other: Any) -> Any:
    if ufunc in _ARITHMETIC and untaped.updated(ufunc, target, other) is not None:
        return target
    if target._shape and isinstance(other, matrices.MATRICES):
        other = lift(other)
    result = method(target, other)
    if not (target._shape or target._is_zero_dimensional) or result is NotImplemented:
        return result
    if type(result) is not Array and foreign.is_foreign(result):
        result = np.asarray(result)
    if target._chosen_by and target._index and result.dtype == target.dtype:
        parent: Any = target._parent
        parent[target._index] = result
        return parent[target._index]
    writing.store_result(target, result, ufunc)
    return target


def apply_ufunc(ufunc: np.ufunc, *inputs: Any) -> Any:
    operands = list(map(lift, inputs))
    if not any(map(is_live, operands)):
        if ufunc.nout == 1 and (result := untaped.applied(ufunc, inputs)) is not None:
            return result
        # Python's numbers stay as they are: they leave the type of a float32 array alone.
        weak = (x if type(x) in (int, float, complex) else y for x, y in zip(inputs, operands))
        return dispatch.call_plain(ufunc, tuple(weak), {})
    if not (ufunc in RULES or ufunc in FUNCTIONS or getattr(np, ufunc.__name__, None) is ufunc):
        # SciPy's ufuncs dispatch by themselves, and their table loads at the first of them.
        import_module("tapekit.arrays.functions.special")
    if ufunc in FUNCTIONS:
        return FUNCTIONS[ufunc](*operands)
    if ufunc in RULES:
        return recording.apply_rule(RULES[ufunc], *operands)
    return dispatch.call_without_rule(ufunc, tuple(operands), {})


def array_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: Any) -> Any:
    for operand in inputs:
        if type(operand) is float:
            inputs = _with_adjfloats(ufunc, inputs)
        elif type(operand) in _DENSE:
            continue
        elif isinstance(operand, matrices.MATRICES):
            function = ufunc if method == "__call__" else getattr(ufunc, method)
            return matrices.call_with_matrices(function, *inputs, **options)
        elif foreign.is_foreign(operand) and method != "at":
            result = foreign.call(ufunc, method, inputs, options)
            if result is not None:
                return result
    if method != "__call__":
        if "out" in options:
            (options["out"],) = options["out"]
        return dispatch.array_function(getattr(ufunc, method), inputs, options)
    if not options:
        return apply_ufunc(ufunc, *inputs)
    if not any(map(nests.is_recording, nests.leaves((inputs, options)))):
        return dispatch.call_plain(ufunc, inputs, options)
    return _with_keywords(ufunc, list(map(lift, inputs)), **options)


def _with_keywords(
    ufunc: np.ufunc,
    operands: list[Any],
    out: Any = (),
    where: Any = True,
    dtype: Any = None,
    **options: Any,
) -> Any:
    if options.keys() - _IGNORED_KEYWORDS or (where is not True and not out):
        raise UnsupportedError(
            f"np.{ufunc.__name__} cannot be recorded with these keywords. It takes out=, "
            f"where= together with out=, and dtype=."
        )
    if dtype is not None and np.dtype(dtype).kind != "b":
        operands = [np.astype(operand, dtype, copy=False) for operand in operands]
    if where is not True and ufunc.signature is None and ufunc not in _DEFINED_EVERYWHERE:
        # The entries that are left out are those that would divide by zero, or leave the domain.
        operands = [np.where(where, operand, operand.dtype.type(1)) for operand in operands]
    result = apply_ufunc(ufunc, *operands)

    def stored(part: Any, target: Any) -> Any:
        if target is None:
            return part
        part = part if where is True else np.where(where, part, target)
        return writing.store_result(target, part, ufunc)

    parts = tuple(starmap(stored, zip_longest(result if ufunc.nout > 1 else [result], out)))
    return parts if ufunc.nout > 1 else parts[0]


def _with_adjfloats(ufunc: np.ufunc, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The inputs with their `AdjFloat`s. pyadjoint's `__array_ufunc__` has turned those into
    floats, and its frame still has them."""
    frame = sys._getframe(3)
    if frame.f_code.co_filename != adjfloat.__file__:
        return inputs
    given = frame.f_locals.get("inputs") or frame.f_locals.get("args") or ()
    if len(given) != len(inputs):
        raise UnsupportedError(f"np.{ufunc.__name__} lost an AdjFloat. Pass tapekit.array(it).")
    return tuple(old if isinstance(old, AdjFloat) else new for old, new in zip(given, inputs))
