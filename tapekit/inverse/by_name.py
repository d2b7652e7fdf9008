"""Bounds, matrices and constraints over named parameters, in the order of the flat controls."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit import trees
from tapekit.errors import InputError
from tapekit.ir.types import Value
from tapekit.named import unnamed
from tapekit.tape.flat import FlatFunctional, Layout
from tapekit.trees import Structure


def _each(given: Any, structure: Structure, what: str) -> list[Any]:
    return structure.leaves_of(given, what, is_point=False, is_partial=True)


def bounds(given: Any, structure: Structure) -> Any:
    """`[lower, upper]`, from two trees or from one tree of pairs. SciPy's flat forms stay."""
    if type(given) in (list, tuple) and len(given) == 2:
        return [_each(side, structure, "bound") for side in given]
    if not trees.has_names(given):
        return given
    pairs = [(None, None) if pair is None else pair for pair in _each(given, structure, "bound")]
    for path, pair in zip(structure.paths, pairs):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError(f"The bound of {path} must be a pair (lower, upper), and is {pair!r}.")
    return list(map(list, zip(*pairs)))


def matrix(given: Any, structure: Structure, what: str) -> Any:
    """One block for each control, if `given` is a tree. A number or a whole matrix stays."""
    is_listed = structure.kind in (list, tuple) and isinstance(given, list | tuple)
    if not (is_listed or trees.has_names(given)):
        return given
    blocks = _each(given, structure, what)
    for path, block in zip(structure.paths, blocks):
        if block is None:
            raise InputError(f"{what} lacks {path}. Give it a number, a diagonal or a matrix.")
    return blocks


def in_order_of(structure: Structure | None, constraint: Any) -> FlatFunctional:
    """A constraint on flat vectors. If it has names, as the objective has, those are matched."""
    functional, own = unnamed(constraint)
    if structure is None or own is None:
        return FlatFunctional(functional)
    places, wanted = _places(own), _places(structure)
    if set(places) != set(wanted):
        raise InputError(
            f"A constraint has the parameters {', '.join(own.paths)}. Give it those of the "
            f"objective, in the same structure: {', '.join(structure.paths)}."
        )
    return _Reordered(functional, list(map(places.index, wanted)))


def _places(structure: Structure) -> list[tuple[Any, ...]]:
    """The keys that lead to each leaf. Unlike its path, they hold no name of an argument."""
    if structure.kind is trees.Leaf:
        return [()]
    return [(key, *rest) for key, part in structure.children.items() for rest in _places(part)]


class _Reordered(FlatFunctional):
    """Its vectors hold the functional's controls in the given order."""

    def __init__(self, functional: Any, order: list[int]) -> None:
        super().__init__(functional)
        self._own = own = FlatFunctional(functional)
        self.controls = Layout([functional.controls[i] for i in order])
        positions = np.arange(own.controls.size)
        self._outward = np.concatenate([positions[own.controls.ranges[i]] for i in order])
        self._inward = np.argsort(self._outward)

    def point(self) -> Value:
        return self._own.point()[self._outward]

    def __call__(self, x: Value) -> Value:
        return self._own(x[self._inward])

    def tangent(self, direction: Value) -> Value:
        return self._own.tangent(direction[self._inward])

    def gradient(self, weights: Value) -> Value:
        return self._own.gradient(weights)[self._outward]

    def hessian(self, direction: Value, weights: Value) -> Value:
        return self._own.hessian(direction[self._inward], weights)[self._outward]

    def move(self, x: Value) -> None:
        self._own.move(x[self._inward])
