"""A recorded system `F(u, parameters) = 0`, and its linearisation at a solution."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property

import numpy as np

from tapekit.errors import BranchError, InputError, SolveError
from tapekit.ir.types import Value, Values
from tapekit.nonlinear.regularity import is_simple
from tapekit.ops.base import Matrix
from tapekit.ops.discrete import STOP_GRADIENT
from tapekit.ops.sparse_pattern import Pattern, split
from tapekit.solvers.factor import Factor
from tapekit.solvers.protocol import Solver
from tapekit.sweeps.closure import Closure, Evaluation

_AGREEMENT = 1e-8
"""How closely a user's Jacobian must match a tangent, beside the terms of each row."""


class System:
    """One path through a function from a vector to a vector.

    `span` picks what it closed over from the parameters of its solve. With `pattern`, its second
    output is the data of the user's Jacobian.
    """

    def __init__(
        self,
        function: Closure,
        span: slice,
        pattern: Pattern | None = None,
        solver: Solver | None = None,
    ) -> None:
        self.function, self.span, self.pattern, self.solver = function, span, pattern, solver
        self._last_pattern: Pattern | None = None
        """A pattern, with the solver's ordering, is shared for as long as something holds it."""

    def factor(self, jacobian: Matrix) -> Factor:
        self._last_pattern, data = split(jacobian)
        return Factor(self._last_pattern, data, self.solver)


class Point:
    """The system at `u`. Each part is computed at its first use."""

    def __init__(self, system: System, u: Value, parameters: Values) -> None:
        self.system, self.u, self.shape = system, u, u.shape
        self.inputs = [u, *parameters[system.span]]

    @property
    def nbytes(self) -> int:
        parts = (vars(self).get(name) for name in ("u", "evaluation", "factor"))
        return sum(part.nbytes for part in parts if part is not None)

    @cached_property
    def evaluation(self) -> Evaluation:
        return self.system.function.at(self.inputs)

    @property
    def residual(self) -> Value:
        return self.evaluation.value

    def jacobian(self) -> Matrix:
        system = self.system
        if system.pattern is None:
            return self.evaluation.jacobian(0)
        return system.pattern.matrix(system.function.at(self.inputs, 1).value.astype(float))

    @cached_property
    def factor(self) -> Factor:
        try:
            return self.system.factor(self.jacobian())
        except SolveError as error:
            raise SolveError(
                f"The solution has no derivative: its Jacobian cannot be solved with. {error}"
            ) from None

    def check_simple(self) -> None:
        function = self.system.function
        if STOP_GRADIENT in function.graph.ops:
            return  # The Jacobian is not meant to follow the residual.
        if not is_simple(self, lambda u: function.at([u, *self.inputs[1:]]), self.factor.solve):
            raise SolveError(
                "The solution has no derivative: the residual is not linear around it, as at a "
                "double root, a fold or a jump. Move away from that point, or at a fold solve for "
                "the parameter too. If the root is simple, find it to a tighter tolerance."
            )

    def check_guards(self) -> None:
        self.system.function.check_guards(self.inputs)

    def keeps_branches(self) -> bool:
        with suppress(BranchError):
            self.check_guards()
            return True
        return False

    def check_jacobian(self) -> None:
        """Compare the user's Jacobian, if there is one, with one tangent of the residual."""
        if self.system.pattern is None:
            return
        direction = np.random.default_rng(0).uniform(0.5, 1.5, self.shape)
        with np.errstate(all="ignore"):
            jacobian, evaluation = self.jacobian(), self.system.function.at(self.inputs)
            tangent = evaluation.tangent([direction, *[None] * (len(self.inputs) - 1)])
            expected = np.zeros(self.shape) if tangent is None else tangent
            found, terms = jacobian @ direction, abs(jacobian) @ direction
            # Terms may cancel inside the entries too, and leave a row of rounding errors.
            allowed = _AGREEMENT * terms + 1e-14 * np.median(terms)
            wrong = np.flatnonzero(np.abs(found - expected) > allowed)
        if wrong.size:
            row = wrong[0]
            raise InputError(
                f"jacobian= is not the derivative of the residual, in {wrong.size} of "
                f"{self.u.size} rows. Along a random direction, its row {row} gives "
                f"{found[row]:.9g} and the residual {expected[row]:.9g}. Derivatives would be "
                f"wrong with an approximate Jacobian: correct it, or leave it out."
            )


class Solution:
    """What a root finder found. A tape stores it as a value, so that checkpointing drops its
    factorisation with it."""

    dtype = np.dtype(object)

    def __init__(self, point: Point) -> None:
        self.point, self.u, self.shape = point, point.u, point.shape

    @property
    def nbytes(self) -> int:
        return self.point.nbytes

    @cached_property
    def linearised(self) -> Point:
        """Where derivatives are taken. It raises if there are none."""
        self.point.evaluation.refuse_slivers()
        self.point.check_simple()
        return self.point
