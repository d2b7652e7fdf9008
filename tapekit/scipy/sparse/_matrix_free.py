"""A Krylov method on an operator: the root of `A @ u - b`, with a recording of the product.

The derivatives are those of any root. Their solves use the recording and its transpose.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import linalg

from tapekit.arrays.array import Array
from tapekit.errors import InputError, SolveError, locate
from tapekit.ir.types import Value, Values
from tapekit.nonlinear.branches import Parameters
from tapekit.nonlinear.equations import Unknown
from tapekit.nonlinear.ops import Iterate, guard_failure, record_root
from tapekit.nonlinear.system import Point, Solution, System
from tapekit.ops.base import Matrix
from tapekit.ops.null_spaces import Singular
from tapekit.scipy.sparse._operators import product
from tapekit.solvers.krylov import Krylov
from tapekit.solvers.null_vectors import Known, Unpivoted
from tapekit.sweeps.closure import Closure
from tapekit.tape.tape_block import record_tape_block
from tapekit.tape.working import recorder_of, working_tape

_LINEAR = 1e-8
_PRODUCT = 1
"""The position among the outputs of the recording. The residual comes first."""


def iterate(A: Any, b: Any, guess: Any, krylov: Krylov) -> Any:
    """`b` is a lifted vector. `guess` is one without a derivative, or None."""
    name, guess = krylov.method.__name__, np.zeros(b.shape) if guess is None else guess
    if A.shape != (b.size, b.size):
        raise InputError(
            f"{name} needs a square operator with a row for each entry of b, and got shapes "
            f"{A.shape} and {b.shape}."
        )
    unknown = Unknown(b.shape, any(np.dtype(x.dtype).kind == "c" for x in (A, b, guess)))

    def outputs(vector: Array) -> list[Any]:
        y = product(A, unknown.unpacked(vector.copy()))
        if y.dtype.kind == "c" and not unknown.is_complex:
            raise InputError("The product of this operator is complex. Give it dtype=complex.")
        return [unknown.packed(y - b), unknown.packed(y)]

    with record_tape_block(name):
        parameters = Parameters()
        parameters.add([unknown.packed(guess), unknown.packed(b)])
        function, span = parameters.capture(outputs, _probe(parameters.values[0]), "matvec")
        search = _Search(System(function, span), krylov, unknown.is_complex)
        try:
            found = search(parameters.values)
        except SolveError as error:
            locate(error, recorder_of(working_tape()).describe(name))
            guard_failure(name, search, parameters.arrays, error)
            raise
        search.is_regular = not found.point.factor.null_vector(False, search.known)
        op = (Iterate if search.is_regular else _SingularIterate)(name, search, found)
        return unknown.unpacked(record_root(op, found, parameters.arrays)[1])


class _SingularIterate(Singular, Iterate):
    pass


def _probe(like: Value) -> Value:
    return np.random.default_rng(0).standard_normal(like.shape)


class _Search:
    def __init__(self, system: System, krylov: Krylov, is_complex: bool) -> None:
        self.system, self.krylov, self.dtype = system, krylov, complex if is_complex else float
        self.known: Known = {}
        """Empty unless the operator was singular when it was recorded."""
        self.is_regular = False
        """Whether it has been recorded, and was not."""

    def __call__(self, parameters: Values) -> Solution:
        guess, b = (np.array(x, float).view(self.dtype) for x in parameters[:2])
        start = _Point(self, guess.view(float), parameters)
        guess = start.factor.unshifted(guess, self.known) if self.known else guess
        u = np.array(self.krylov.run(_Product(start), b, guess), self.dtype)
        u = start.factor.varied(u, False, self.known) if self.known else u
        point = _Point(self, u.view(float), parameters)
        if u.any():  # A product may take a short cut for zero.
            point.check_guards()
        if self.is_regular and self.krylov.is_preconditioned:
            point.factor.check_regular()
        return Solution(point)

    def compiled(self, compile: Callable[[Closure], Closure]) -> _Search:
        other = copy(self)
        other.system = System(compile(self.system.function), self.system.span)
        return other


class _Point(Point):
    def __init__(self, search: _Search, u: Value, parameters: Values) -> None:
        super().__init__(search.system, u, parameters)
        self.search = search

    def times(self, vector: Value) -> Value:
        return self.system.function.at([vector, *self.inputs[1:]], _PRODUCT).value

    def times_transpose(self, vector: Value) -> Value:
        found = self.evaluation.cotangent(vector, (True, *[False] * len(self.inputs[1:])))[0]
        return np.zeros(self.shape) if found is None else found

    @cached_property
    def factor(self) -> Any:
        return _Solves(self)

    def check_simple(self) -> None:
        probe = _probe(self.u)
        tangent = self.evaluation.tangent([probe, *[None] * len(self.inputs[1:])])
        gap = self.times(probe) - (0 if tangent is None else tangent)
        if np.linalg.norm(gap) > _LINEAR * np.linalg.norm(0 if tangent is None else tangent):
            raise SolveError(
                "The matvec of this operator is not linear in its argument, or takes that off the "
                "tape. Move constant terms to b, or use tapekit.solve_nonlinear."
            )


class _Product(linalg.LinearOperator):
    """Complex values are pairs of reals in the recording, whose transpose is then the adjoint."""

    def __init__(self, point: _Point) -> None:
        self.point, size = point, point.u.view(point.search.dtype).size
        super().__init__(point.search.dtype, (size, size))

    def _apply(self, function: Callable[[Value], Value], x: Value) -> Value:
        # SciPy's methods write into what they get, and a recording may give back its input.
        y = function(np.ascontiguousarray(x, self.dtype).reshape(-1).view(float))
        return np.array(y, float).view(self.dtype)

    def _matvec(self, x: Value) -> Value:
        return self._apply(self.point.times, x)

    def _rmatvec(self, x: Value) -> Value:
        return self._apply(self.point.times_transpose, x)

    def assembled(self) -> Any:
        """As a sparse matrix, for when no iteration converges."""
        pairs = self.point.evaluation.jacobian(0)
        return pairs[::2, ::2] + 1j * pairs[1::2, ::2] if self.dtype.kind == "c" else pairs


class _Solves(Unpivoted):
    """Stands for a `Factor` of the real system."""

    nbytes = 0

    def __init__(self, point: _Point) -> None:
        self._dtype, self._known = point.search.dtype, point.search.known
        # A copy, since a cycle would keep the point's values until the collector runs.
        self._product = _Product(copy(point))
        self._prepared = point.search.krylov.setup(self._product)

    def solve(self, b: Value) -> Value:
        if not self._known:
            self.check_regular()
        return self._each(lambda load: self._either(load, False), b)

    def solve_transposed(self, b: Value) -> Value:
        return self._each(lambda load: self._either(load.conj(), True).conj(), b)

    def _operator(self, transposed: bool) -> Matrix:
        return self._product.T if transposed else self._product

    def _assembled(self) -> Matrix:
        return self._product.assembled()

    def _solve(self, b: Value, transposed: bool) -> Value:
        solve = self._prepared.solve_transposed if transposed else self._prepared.solve
        return solve(b) if b.any() else b

    def _either(self, b: Value, transposed: bool) -> Value:
        if self._known:
            return self.any_solution(b, transposed, self._known)
        return self._solve(b, transposed)

    def _each(self, solve: Callable[[Value], Value], b: Value) -> Value:
        x = np.zeros(b.shape)
        for load, column in zip(np.atleast_2d(b.T), np.atleast_2d(x.T)):
            if not np.isfinite(load).all():
                column[:] = np.nan
            else:
                column[:] = np.array(solve(np.array(load).view(self._dtype))).view(float)
        return x
