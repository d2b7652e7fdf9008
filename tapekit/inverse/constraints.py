"""The forms in which SciPy and pyadjoint state constraints, as functions on flat vectors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from pyadjoint import EqualityConstraint, InequalityConstraint, stop_annotating
from pyadjoint.optimization.constraints import MergedConstraints
from pyadjoint.reduced_functional import AbstractReducedFunctional
from scipy import optimize, sparse

from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of
from tapekit.errors import InputError
from tapekit.graph.origins import Origin
from tapekit.inverse.by_name import in_order_of
from tapekit.inverse.problem import Constraint
from tapekit.ir.types import Value
from tapekit.tape.flat import FlatFunctional, Layout
from tapekit.tape.results import Origins
from tapekit.tape.working import push_tape
from tapekit.trees import Structure


class Untaped:
    """A function that comes with its Jacobian. It has the methods of a `FlatFunctional`."""

    def __init__(self, function: Callable[..., Any], jacobian: Callable[..., Any], x: Value):
        self._function, self._jacobian = function, jacobian
        self._x, self._known = x, None
        self.size = self(x).size

    def point(self) -> Value:
        return self._x

    def __call__(self, x: Value) -> Value:
        self._x, self._known = x, None
        return np.array(self._function(x.copy()), float).ravel()

    def origins(self) -> list[Origin]:
        """Of the taped values that it closes over, which only a recorded call shows."""
        with push_tape():
            return Origins.of(self._function(self._x.copy()))

    def _matrix_at(self, x: Value) -> Value:
        matrix = self._jacobian(x.copy())
        matrix = matrix if sparse.issparse(matrix) else np.atleast_2d(np.asarray(matrix, float))
        if matrix.shape != (self.size, x.size):
            raise InputError(
                f"A constraint's Jacobian has shape {matrix.shape}, and needs {self.size, x.size}."
            )
        return matrix

    def _matrix(self) -> Value:
        if self._known is None:
            self._known = self._matrix_at(self._x)
        return self._known

    def tangent(self, direction: Value) -> Value:
        return self._matrix() @ direction

    def gradient(self, weights: Value) -> Value:
        return self._matrix().T @ weights

    def jacobian(self) -> Value:
        return matrix.toarray() if sparse.issparse(matrix := self._matrix()) else matrix

    def hessian(self, direction: Value, weights: Value) -> Value:
        """From a difference. It only steers: the optimum depends on the Jacobian alone."""
        step = 1e-7 * (np.linalg.norm(self._x) or 1.0) / (np.linalg.norm(direction) or 1.0)
        ahead = self._matrix_at(self._x + step * direction).T @ weights
        return (ahead - self.gradient(weights)) / step


class Linear(Untaped):
    def __init__(self, matrix: Value, x: Value) -> None:
        self.matrix = matrix
        super().__init__(lambda x: matrix @ x, lambda x: matrix, x)


def constraints_of(
    given: Any, layout: Layout, start: Value, structure: Structure | None
) -> list[Constraint]:
    """Their limits are taped if the user's are."""
    if given is None:
        return []
    if isinstance(given, list | tuple | MergedConstraints):
        return [c for part in given for c in constraints_of(part, layout, start, structure)]
    function, jacobian, limits = _parts(given)
    with stop_annotating():
        flat = _function(given, function, jacobian, layout, start, structure)
    size = flat.size if isinstance(flat, Untaped) else flat.outputs.size
    limits = tuple(map(lift, limits))
    if any(limit.size not in (1, size) for limit in limits):
        raise InputError(f"A constraint has {size} entries. Give it as many limits, or one.")
    lower, upper = (np.broadcast_to(np.ravel(limit), size).astype(float) for limit in limits)
    if not (data_of(lower) <= data_of(upper)).all():
        raise InputError("A constraint's lower limit is above its upper one, or one is NaN.")
    return [Constraint(flat, lower, upper)]


def _function(
    given: Any,
    function: Any,
    jacobian: Any,
    layout: Layout,
    start: Value,
    structure: Structure | None,
) -> FlatFunctional | Untaped:
    if isinstance(given, optimize.LinearConstraint):
        if given.A.shape[1] != layout.size:
            raise InputError(f"A LinearConstraint needs {layout.size} columns, one for each entry.")
        return Linear(given.A.copy(), start)
    if isinstance(function, AbstractReducedFunctional):
        return in_order_of(structure, function, layout.shapes, "A constraint")
    if callable(function) and callable(jacobian):
        return Untaped(function, jacobian, start)
    raise InputError(
        "A constraint is a functional g in one of SciPy's forms: NonlinearConstraint(g, lower, "
        'upper), {"type": "eq", "fun": g} for g = 0, or {"type": "ineq", "fun": g} for g >= 0. '
        "A plain function needs its jac, or tapekit.trace makes a functional of it."
    )


def _parts(given: Any) -> tuple[Any, Any, tuple[Any, ...]]:
    """The function, its Jacobian and its limits."""
    if isinstance(given, optimize.NonlinearConstraint):
        return given.fun, given.jac, (given.lb, given.ub)
    if isinstance(given, optimize.LinearConstraint):
        return None, None, (given.lb, given.ub)
    if isinstance(given, dict) and given.get("type") in ("eq", "ineq"):
        function, jacobian, extra = given.get("fun"), given.get("jac"), given.get("args", ())
        limits = 0.0, 0.0 if given["type"] == "eq" else np.inf
        if extra and jacobian:
            return (lambda x: given["fun"](x, *extra)), (lambda x: jacobian(x, *extra)), limits
        return function, jacobian, limits
    if isinstance(given, EqualityConstraint | InequalityConstraint):
        limits = 0.0, 0.0 if isinstance(given, EqualityConstraint) else np.inf
        return given.function, lambda x: [_entries(row) for row in given.jacobian(x)], limits
    return None, None, ()


def _entries(row: Any) -> Value:
    """A row of one of pyadjoint's Jacobians: a value like a control, or a list of them."""
    if isinstance(row, list | tuple):
        return np.concatenate([_entries(part) for part in row])
    return np.ravel(row._ad_to_list(row) if hasattr(row, "_ad_to_list") else row)
