"""Runge-Kutta methods as tables: SciPy's own, and small ones for steps of length zero."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.polynomial import polynomial
from scipy import integrate

from tapekit.errors import MissingRuleError
from tapekit.ir.types import Value

METHODS = {
    "RK23": ["RK23"],
    "RK45": ["RK45"],
    "DOP853": ["DOP853"],
    "Radau": ["Radau"],
    "BDF": ["Radau"],
    "LSODA": ["DOP853", "Radau"],
}
"""What runs for each of SciPy's names. A second method takes over if the equation proves stiff."""

Stage = tuple[int, float, Value]
"""Its number, its fraction of the step, and the weights of the earlier ones."""


def table(values: Any) -> Value:
    """Read-only, which makes it a constant in machine code."""
    array = np.array(values, float)
    array.flags.writeable = False
    return array


@dataclass(frozen=True, eq=False)
class Method:
    """A Butcher tableau, with its error estimates and its dense output.

    In an explicit method, the slope at the step's end is a stage, after those that have a weight.
    `dense` maps the stages to the coefficients of the step's polynomial, from the first power of
    the step's fraction on. `errors` estimate a local error of this `order`.
    """

    name: str
    stages: tuple[Stage, ...]
    weights: Value
    errors: Value
    dense: Value
    order: int

    @property
    def is_implicit(self) -> bool:
        return self.name == "Radau"

    @property
    def degree(self) -> int:
        return len(self.dense)

    @cached_property
    def powers(self) -> Value:
        return table(range(self.degree + 1))

    @cached_property
    def halves(self) -> Value:
        """The weights of the polynomial's coefficients in the middle of the step."""
        return table(0.5**self.powers)

    def __reduce__(self) -> tuple[Any, ...]:
        return method, (self.name,)


def _explicit(name: str) -> Method:
    solver = getattr(integrate, name)
    rows, fractions = [*solver.A, solver.B], [*solver.C, 1.0]
    if name == "DOP853":
        rows, fractions = [*rows, *solver.A_EXTRA], [*fractions, *solver.C_EXTRA]
        errors, dense = [solver.E5, solver.E3], _dense_of_dop853(solver)
    else:
        errors, dense = [solver.E], solver.P.T
    stages = tuple((k, float(fractions[k]), table(rows[k][:k])) for k in range(1, len(rows)))
    order = solver.error_estimator_order + 1
    return Method(name, stages, table(solver.B), table(errors), table(dense), order)


def _dense_of_dop853(solver: Any) -> Value:
    """It is published for the products θ, θ(1 - θ), θ(1 - θ)θ and so on."""
    whole, (first, last) = np.pad(solver.B, (0, 4)), np.eye(16)[[0, 12]]
    terms = np.vstack([whole, first - whole, 2 * whole - first - last, solver.D])
    basis = np.zeros((8, 7))
    product: Value = np.ones(1)
    for k in range(7):
        product = polynomial.polymul(product, [1, -1] if k % 2 else [0, 1])
        basis[: len(product), k] = product
    return basis[1:] @ terms


def _radau() -> Method:
    """Its stages are changes of the state, and its `weights` are its whole matrix."""
    root, powers = 6**0.5, np.arange(1, 4)
    c = np.array([(4 - root) / 10, (4 + root) / 10, 1])
    a = c[:, None] ** powers / powers @ np.linalg.inv(np.vander(c, increasing=True))
    errors = np.array([-13 - 7 * root, -13 + 7 * root, -1]) / 3
    stages = tuple((k, float(c[k]), None) for k in range(3))
    dense = np.linalg.inv(c[:, None] ** powers)
    return Method("Radau", stages, table(a), table(errors), table(dense), 4)


@cache
def method(name: str) -> Method:
    return _radau() if name == "Radau" else _explicit(name)


def stages_of_order(order: int) -> tuple[Stage, ...]:
    """The stages after the first, of a method of at least this order.

    The last is the step's end.
    """
    if order <= 2:
        return ((1, 1.0, [1.0]),) if order == 1 else ((1, 0.5, [0.5]), (2, 1.0, [0.0, 1.0]))
    for name, own in ("RK23", 3), ("RK45", 5), ("DOP853", 8):
        if order <= own:
            return method(name).stages[: len(method(name).weights)]
    raise MissingRuleError("A time that moves in an ODE has derivatives up to the eighth.")
