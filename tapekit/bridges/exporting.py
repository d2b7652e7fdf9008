"""A functional and its derivatives on plain arrays, for a framework to call back.

All controls lie side by side in one vector `x`, and all outputs in another. Axes in front of these
are a minibatch. A *derivative* takes `x`, and up to two more vectors in which it is linear:

| `is_adjoint` | Vectors | Result |
|---|---|---|
| False | none | f(x) |
| False | t | f'(x) t |
| False | t, s | f''(x)[t, s] |
| True | g | g f'(x) |
| True | g, t | g f''(x)[t, ·] |

The tangent and the transpose of each is again one of them, or else of third order. Each gets its
point as an operand, since the tape may have moved on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import reduce
from math import prod
from operator import add
from threading import RLock
from typing import Any
from warnings import warn

import numpy as np
from pyadjoint import stop_annotating

from tapekit.errors import InputError, MissingRuleError, SolveError, TapeError
from tapekit.ir.types import Shape, Value
from tapekit.named import unnamed
from tapekit.ops.base import replaced
from tapekit.sweeps.turns import Use, in_turn
from tapekit.tape.flat import FlatFunctional

Bind = Callable[..., Any]
"""A framework's operation for a derivative: `bind(is_adjoint, x, *vectors)`."""

HIGHEST_ORDER = 2

_LOCK = RLock()
"""A framework calls back from any thread, and tapes share inputs."""


class Exported:
    """How the arguments of `as_function` become `x`, and how its results are made."""

    def __init__(self, functional: Any) -> None:
        functional, self._structure = unnamed(functional)
        self.flat = FlatFunctional(functional)
        self._others, self._last = _OtherInputs(functional), Derivatives(self.flat, None, {})

    def leaves(self, values: Sequence[Any]) -> list[Any]:
        """One value for each control."""
        structure, count = self._structure, len(self.flat.controls.shapes)
        values = [list(value) if isinstance(value, Iterator) else value for value in values]
        is_listed = self.flat.controls.listed
        if structure is not None:
            is_listed = structure.kind is list
            count = len(structure.children) if is_listed else 1
        is_list = is_listed and len(values) == 1 and isinstance(values[0], list | tuple)
        if is_list and len(values[0]) == count:
            values = values[0]
        elif len(values) != count:
            given = len(values[0] if is_list else values)
            raise InputError(f"The functional has {count} controls, and got {given} values.")
        if structure is None:
            return list(values)
        return structure.leaves_of(values if is_listed else values[0])

    def minibatch(self, shapes: Sequence[Sequence[Any]]) -> Shape:
        """Its shape, for values of these shapes. An unknown length, None, counts as 1."""
        batch: Shape = ()
        for position, (found, own) in enumerate(zip(map(tuple, shapes), self.flat.controls.shapes)):
            axes = len(found) - len(own)
            label = self._structure.paths[position] if self._structure else position
            if axes < 0 or any(n not in (None, m) for n, m in zip(found[axes:], own)):
                raise InputError(
                    f"Control {label} has shape {own}, and got {found}. Only axes in front of its "
                    f"own may be added, for a minibatch."
                )
            try:
                batch = np.broadcast_shapes(batch, [1 if n is None else n for n in found[:axes]])
            except ValueError:
                raise InputError(
                    f"Control {label} has a minibatch of {found[:axes]}, and those before it one "
                    f"of {batch}."
                ) from None
        return batch

    def joined(self, xp: Any, tensors: Sequence[Any]) -> Any:
        """`x`, made with the functions of the module `xp`."""
        batch = self.minibatch([tensor.shape for tensor in tensors])
        parts = [
            xp.broadcast_to(tensor, batch + shape).reshape((*batch, prod(shape)))
            for tensor, shape in zip(tensors, self.flat.controls.shapes)
        ]
        return xp.concatenate(parts, axis=-1)

    def split(self, y: Any, finish: Callable[[Any], Any]) -> Any:
        """The functional's results, from the vector of them all."""
        outputs = self.flat.outputs
        pairs = zip(outputs.ranges, outputs.shapes)
        parts = [y[..., span].reshape((*y.shape[:-1], *shape)) for span, shape in pairs]
        return outputs.delist(list(map(finish, parts)))

    def derivatives(self) -> Derivatives:
        """Those of the functional as it is now. They raise once another of its inputs has moved."""
        with _LOCK:
            moved = self._others.moved()
            if self._last.others is None or not _is_same(moved, self._last.moved):
                self._last = Derivatives(self.flat, self._others, moved)
            return self._last


class Function:
    """The result of `as_function`. It is pickled as its functional, and copied as a function is."""

    def __init__(self, run: Callable[..., Any], as_function: Any, functional: Any) -> None:
        self.__name__, self._run, self._made_by = "as_function", run, (as_function, (functional,))

    def __call__(self, *values: Any) -> Any:
        return self._run(*values)

    def __reduce__(self) -> Any:
        return self._made_by

    def __deepcopy__(self, memo: Any) -> Function:
        return self


class Derivatives:
    def __init__(
        self, flat: FlatFunctional, others: _OtherInputs | None = None, moved: Any = None
    ) -> None:
        self.flat, self.others, self.moved = flat, others, moved

    def width(self, is_adjoint: bool) -> int:
        """The length of a result."""
        return (self.flat.controls if is_adjoint else self.flat.outputs).size

    def __call__(self, is_adjoint: bool, x: Value, *vectors: Value, lenient: bool = False) -> Value:
        """All operands have the same minibatch. It runs point by point.

        A sampler's path may diverge. It expects NaN there, and then turns back. So a failure gives
        NaN at a point that is not finite, and if `lenient`, so does a failed solve at any point.
        """
        check_order(len(vectors))
        x, *rest = (np.asarray(operand, float) for operand in (x, *vectors))
        result = np.empty((*x.shape[:-1], self.width(is_adjoint)))
        with _LOCK, _alone(self.flat.functional), stop_annotating():
            self._check_others()
            for index in np.ndindex(x.shape[:-1]):
                try:
                    result[index] = self._at(is_adjoint, x[index], *(v[index] for v in rest))
                except TapeError as error:
                    if np.isfinite(x[index]).all():
                        if not (lenient and isinstance(error, SolveError)):
                            raise
                        warn(f"as_function gives NaN. {error}", RuntimeWarning, stacklevel=1)
                    result[index] = np.nan
        return result

    def _at(self, is_adjoint: bool, x: Value, first: Value = None, second: Value = None) -> Value:
        flat = self.flat
        if first is None:
            return flat(x)
        if not np.array_equal(flat.point(), x):
            flat(x)
        if second is None:
            return flat.gradient(first) if is_adjoint else flat.tangent(first)
        if is_adjoint:
            return flat.hessian(second, first)
        size = flat.outputs.size
        return [flat.hessian(first, np.eye(1, size, k)[0]) @ second for k in range(size)]

    def _check_others(self) -> None:
        if self.others is not None and not _is_same(self.others.moved(), self.moved):
            raise TapeError(
                "An input of the functional that is none of its controls has moved since "
                "as_function's result was called or traced, so this would be another function. "
                "Make that input a control too, and pass its value with the others."
            )


def tangent_rule(bind: Bind, is_adjoint: bool, operands: Sequence[Any], tangents: Any) -> Any:
    """The tangent of a derivative, from those of its operands. None is zero."""
    terms = [
        bind(is_adjoint, *(replaced(operands, k, t) if k else [*operands, t]))
        for k, t in enumerate(tangents)
        if t is not None
    ]
    return reduce(add, terms) if terms else None


def cotangent_rule(bind: Bind, is_adjoint: bool, operands: Sequence[Any], k: int, g: Any) -> Any:
    """The cotangent of the operand `k` of a derivative, from `g`, that of its result."""
    x, *vectors = operands
    others = [vector for i, vector in enumerate(vectors, 1) if i != k]
    if not is_adjoint:
        return bind(True, x, g, *others)
    return bind(k != 1, x, *others, g)


def check_order(order: int) -> None:
    if order > HIGHEST_ORDER:
        raise MissingRuleError(
            "as_function has first and second derivatives, and this one is of third order. For "
            "higher ones, use tapekit.grad and tapekit.hessian on the functional itself."
        )


def not_real(dtype: Any) -> InputError:
    return InputError(f"Controls are real numbers, and a value is of type {dtype}.")


def _alone(functional: Any) -> Any:
    """No other thread moves the tape between a replay and its derivative."""
    return functional._path.store.turns.lock if hasattr(functional, "_path") else nullcontext()


class _OtherInputs:
    """The inputs that a functional reads beside its controls. Other functionals may move them."""

    def __init__(self, functional: Any) -> None:
        self._functional, self._path = functional, None
        self._slots: set[int] = set()
        self._first: dict[Any, Value] = {}

    def moved(self) -> dict[Any, Value]:
        """By variable: the values of those that are no longer where they were first seen."""
        path = getattr(self._functional, "_path", None)
        if path is None:
            return {}
        store, variables = path.store, path.store.graph.variables
        in_turn(store, Use.OTHER, lambda: None)  # Moves wait while another thread uses the tape.
        if path is not self._path:  # A traced functional records again.
            wiring = store.graph.wiring
            nodes = wiring.upstream(path.outputs, path.inputs)
            leaves = wiring.read_by(nodes).difference(wiring.written_by(nodes), path.inputs)
            self._path, self._slots = path, {s for s in leaves if variables[s] is not None}
            self._first = {variables[s]: store.values[s] for s in self._slots} | self._first
        now = {variables[slot]: store.values[slot] for slot in self._slots & store.set_from.keys()}
        return {v: value for v, value in now.items() if not _is_equal(value, self._first[v])}


def _is_same(these: dict[Any, Value], those: dict[Any, Value]) -> bool:
    return these.keys() == those.keys() and all(_is_equal(these[v], those[v]) for v in these)


def _is_equal(a: Value, b: Value) -> bool:
    return a is b or np.array_equal(a, b, equal_nan=True)
