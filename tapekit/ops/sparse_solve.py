"""Sparse linear solves. One factorisation serves every sweep, and every solve with its matrix."""

from __future__ import annotations

from functools import cached_property, partial

import numpy as np

from tapekit.errors import SolveError
from tapekit.ir.types import Value
from tapekit.ops.base import Discrete
from tapekit.ops.linear_solve import FACTOR, LOAD, MATRIX, LinearSolve
from tapekit.ops.null_spaces import INCONSISTENT, Singular
from tapekit.ops.sparse_pattern import Pattern
from tapekit.ops.sparse_products import Action, SparseAction, on_columns
from tapekit.solvers.factor import Factor, SingularFactor, any_factor
from tapekit.solvers.krylov import Krylov
from tapekit.solvers.null_vectors import Known
from tapekit.solvers.protocol import Solver
from tapekit.solvers.singular import Pins


class Factorise(Discrete):
    """The `Factor` of a matrix's data. Its derivative is part of each `Solve` that reads it."""

    name = "factorise"

    def __init__(self, pattern: Pattern, solver: Solver | None) -> None:
        self.pattern, self.solver = pattern, solver

    def apply(self, *xs: Value) -> Value:
        return Factor(self.pattern, xs[0], self.solver)


class FactoriseAny(Factorise):
    """By the direct solver, of a matrix that may be singular."""

    def __init__(self, pattern: Pattern, pins: Pins | None) -> None:
        self.pattern, self.solver, self.pins = pattern, None, pins

    def apply(self, *xs: Value) -> Value:
        return any_factor(self.pattern, xs[0], self.pins)


class Solve(LinearSolve, SparseAction):
    """Its matrix is the data of `action`'s pattern."""

    name = "spsolve"

    def apply(self, *xs: Value) -> Value:
        return self._substitute(xs[FACTOR], xs[LOAD], False)

    def solve(self, factor: Value, b: Value, back: bool) -> Value:
        if not back:
            factor.check_regular()
        return self._substitute(factor, b, back)

    def _substitute(self, factor: Value, b: Value, back: bool) -> Value:
        substitute = factor.solve if self.action.transposed == back else factor.solve_transposed
        return on_columns(substitute, b, self.action.ndim)


class SingularSolve(Singular, Solve):
    @cached_property
    def known(self) -> Known:
        return {}

    def apply(self, *xs: Value) -> Value:
        return xs[FACTOR].varied(super().apply(*xs), self.action.transposed, self.known)

    def solve(self, factor: Value, b: Value, back: bool) -> Value:
        transposed = self.action.transposed != back
        substitute = partial(factor.any_solution, transposed=transposed, known=self.known)
        return on_columns(substitute, b, self.action.ndim)


class CheckLoad(Discrete):
    """Raises if no solution meets a load. It is recorded only where the program has caught that."""

    name = Solve.name

    def __init__(self, transposed: bool) -> None:
        self.by_transpose = transposed

    def apply(self, *xs: Value) -> Value:
        factor, b = xs
        if isinstance(factor, SingularFactor) and (
            share := factor.pinned.inconsistency(b, self.by_transpose)
        ):
            raise SolveError(f"{INCONSISTENT} A share of {share:.2g} of it is left over.")
        return np.True_


class IterativeSolve(Solve):
    """A `Solve` whose value is SciPy's own iteration, from a guess that may follow `b`."""

    guesses = (LOAD + 1,)

    def __init__(self, pattern: Pattern, krylov: Krylov) -> None:
        super().__init__(Action(pattern, (), False))
        self.name, self.krylov = krylov.method.__name__, krylov

    def apply(self, *xs: Value) -> Value:
        if self.krylov.is_preconditioned:
            xs[FACTOR].check_regular()
        return self._iterate(xs[MATRIX], *xs[LOAD:])

    def _iterate(self, data: Value, *vectors: Value) -> Value:
        # SciPy may hand back the array that it was given.
        return self.krylov.run(self.action.pattern.matrix(data), *(x.copy() for x in vectors))


class SingularIterativeSolve(IterativeSolve, SingularSolve):
    def apply(self, *xs: Value) -> Value:
        factor, data, b, *guesses = xs
        x = self._iterate(data, b, *[factor.unshifted(g, self.known) for g in guesses])
        return factor.varied(x, False, self.known)
