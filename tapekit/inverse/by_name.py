"""Bounds, matrices and constraints over named parameters, in the order of the flat controls."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit import trees
from tapekit.errors import InputError
from tapekit.ir.types import Shape, Value
from tapekit.named import unnamed
from tapekit.tape.flat import FlatFunctional, Layout
from tapekit.trees import Structure


def _each(given: Any, structure: Structure, what: str) -> list[Any]:
    return structure.leaves_of(given, what, is_point=False, is_partial=True)


def values(given: Any, structure: Structure | None, what: str) -> Any:
    """One for each control, if `given` is a tree. A number stays."""
    return given if structure is None else _each(given, structure, what)


def bounds(given: Any, structure: Structure | None) -> Any:
    """`[lower, upper]`, from two trees or from one tree of pairs. SciPy's flat forms stay."""
    if structure is None:
        return given
    if type(given) in (list, tuple) and len(given) == 2:
        return [_each(side, structure, "bound") for side in given]
    if not trees.has_names(given):
        return given
    pairs = [(None, None) if pair is None else pair for pair in _each(given, structure, "bound")]
    for path, pair in zip(structure.paths, pairs):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError(f"The bound of {path} must be a pair (lower, upper), and is {pair!r}.")
    return list(map(list, zip(*pairs)))


def matrix(given: Any, structure: Structure | None, what: str) -> Any:
    """One block for each control, if `given` is a tree. A number or a whole matrix stays."""
    if structure is None:
        return given
    is_listed = structure.kind in (list, tuple) and isinstance(given, list | tuple)
    if not (is_listed or trees.has_names(given)):
        return given
    blocks = _each(given, structure, what)
    for path, block in zip(structure.paths, blocks):
        if block is None:
            raise InputError(
                f"{what} lacks {path}. Give it a number, a diagonal or a matrix. A precision of 0 "
                f"is no prior."
            )
    return blocks


def in_order_of(
    structure: Structure | None, given: Any, shapes: list[Shape], what: str
) -> Reordered:
    """A further functional, on flat vectors of controls with this structure and these shapes."""
    functional, own = unnamed(given)
    order = None
    if structure is not None and own is not None:
        places, wanted = _places(own), _places(structure)
        if set(places) != set(wanted):
            raise InputError(
                f"{what} has the parameters {', '.join(own.paths)}. Give it those of the "
                f"objective, in the same structure: {', '.join(structure.paths)}."
            )
        order = list(map(places.index, wanted))
    flat = Reordered(functional, order)
    if flat.controls.shapes != shapes:
        raise InputError(
            f"{what} has controls of shapes {flat.controls.shapes}. Give it those of the "
            f"objective, in the same order: {shapes}."
        )
    return flat


def _places(structure: Structure) -> list[tuple[Any, ...]]:
    """The keys that lead to each leaf. Unlike its path, they hold no name of an argument."""
    if structure.kind is trees.Leaf:
        return [()]
    return [(key, *rest) for key, part in structure.children.items() for rest in _places(part)]


class Reordered(FlatFunctional):
    """Its vectors hold the functional's controls in the given order, or else in their own."""

    def __init__(self, functional: Any, order: list[int] | None = None) -> None:
        super().__init__(functional)
        self._own = own = FlatFunctional(functional)
        self.outward = np.arange(own.controls.size)
        """Indexing with it turns one of the functional's own vectors into one of these."""
        if order is not None:
            self.controls = Layout([functional.controls[i] for i in order])
            self.outward = np.concatenate([self.outward[own.controls.ranges[i]] for i in order])
        self.inward = np.argsort(self.outward)

    def point(self) -> Value:
        return self._own.point()[self.outward]

    def __call__(self, x: Value) -> Value:
        return self._own(x[self.inward])

    def tangent(self, direction: Value) -> Value:
        return self._own.tangent(direction[self.inward])

    def gradient(self, weights: Value) -> Value:
        return self._own.gradient(weights)[self.outward]

    def jacobian(self) -> Value:
        return self._own.jacobian()[:, self.outward]

    def hessian(self, direction: Value, weights: Value) -> Value:
        return self._own.hessian(direction[self.inward], weights)[self.outward]

    def move(self, x: Value) -> None:
        self._own.move(x[self.inward])
