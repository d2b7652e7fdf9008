"""The stages of the Radau IIA method, as an implicit operation.

Their states `Y` solve `A⁻¹ (Y - y) / h = f(Y)`. That, and the linear equations of the derivatives,
are all solved by one iteration, with factors from a single Jacobian that serve for as long as it
converges fast.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from tapekit.errors import SolveError
from tapekit.ir.builder import Tangents, Var, emit, present
from tapekit.ir.op import Op
from tapekit.ir.types import OBJECT, Mask, Value
from tapekit.ode.methods import Method
from tapekit.ode.right_side import Stage
from tapekit.ode.step_ops import combination, mix, slope_at
from tapekit.ops.arithmetic import SUBTRACT, Derived, add
from tapekit.ops.base import Discrete, Matrix
from tapekit.ops.dense_systems import GENERAL
from tapekit.ops.sparse_pattern import Pattern, split
from tapekit.solvers.factor import Factor

T = TypeVar("T")
Loads = Callable[[Value], Value]
"""The right side of the stages' equations, for their unknowns. None stands for zeros."""

_ITERATIONS = 25
_FAST, _STALLED = 0.1, 0.7
"""Rates of convergence: past the first the factors are renewed, past the second given up on."""
_ROUNDING = 1e-9
"""An iteration that stalls below this has reached the level of rounding errors."""


class NotConverged(Exception):
    """The step has to be shorter."""


def is_dense(jacobian: Matrix) -> bool:
    return bool(jacobian.shape[0] <= 100 or jacobian.nnz > 0.2 * jacobian.shape[0] ** 2)


class Iteration:
    """What the steps of one sweep share. `A⁻¹` has a real eigenvalue and a complex pair."""

    def __init__(self, method: Method, rtol: float) -> None:
        self.inverse = np.linalg.inv(method.a)
        values, vectors = np.linalg.eig(self.inverse)
        order = np.argsort(values.imag)[[1, 2, 0]]
        self.shifts = values[order[0]].real, values[order[1]]
        out, into = vectors[:, order], np.linalg.inv(vectors[:, order])
        self._modes = _in_real_parts(into, out), _in_real_parts(out.T, into.T)
        self.tolerance = float(np.clip(1e-2 * rtol, 1e-14, 1e-7))
        self._factors: list[Any] = []
        self._pattern: Pattern | None = None
        self._h = 0.0

    def _renew(self, h: float, stage: Stage) -> None:
        jacobian, self._factors, self._h = stage.jacobian(), [], 0.0
        try:
            for shift in self.shifts:
                if is_dense(jacobian):
                    matrix = shift / h * np.eye(jacobian.shape[0]) - jacobian.toarray()
                    self._factors.append(GENERAL.factorise(matrix))
                else:
                    identity = sparse.eye_array(jacobian.shape[0], format="csr")
                    self._pattern, data = split(shift / h * identity - jacobian)
                    self._factors.append(Factor(self._pattern, data))
        except SolveError:
            raise NotConverged from None
        self._h = h

    def divide(self, mode: int, rows: Value, transposed: bool) -> Value:
        """By `shift / h - J`."""
        factor = self._factors[mode]
        if not isinstance(factor, Factor):
            return GENERAL.solve(factor, rows, transposed)
        columns = rows if rows.ndim == 1 else rows.reshape(-1, rows.shape[-1]).T
        x = factor.solve_transposed(columns) if transposed else factor.solve(columns)
        return x.T.reshape(rows.shape)

    def _correction(self, residual: Value, transposed: bool) -> Value:
        into, out = self._modes[transposed]
        loads = mix(into, residual)
        real = self.divide(0, loads[0], transposed)
        pair = self.divide(1, loads[1] + 1j * loads[2], transposed)
        return mix(out, np.array([real, pair.real, pair.imag]))

    def smoothed(self, x: Value, h: float, transposed: bool) -> Value:
        """`x` without what a step damps, as the equation does, but does not resolve."""
        for _ in range(2):
            x = self.divide(0, self.shifts[0] / h * x, transposed)
        return x

    def solve(self, loads: Loads, h: float, stage: Stage, transposed: bool, size: Value) -> Value:
        """The `x` with `A⁻¹ x / h == loads(x)`, or with the transpose, to be added to `size`."""
        if abs(self._h / h - 1) <= _FAST / 2:
            with suppress(NotConverged):
                return self._iterate(loads, h, transposed, size, _FAST)
        self._renew(h, stage)
        return self._iterate(loads, h, transposed, size, _STALLED)

    def _iterate(self, loads: Loads, h: float, back: bool, size: Value, slowest: float) -> Value:
        matrix = (self.inverse.T if back else self.inverse) / h
        x = self._correction(loads(None), back)
        scale = np.maximum(_sizes(x) + size, np.finfo(float).tiny)
        last = (_sizes(x) / scale).max()
        for _ in range(_ITERATIONS):
            if last <= self.tolerance:
                return x
            change = self._correction(loads(x) - mix(matrix, x), back)
            x += change
            now = (_sizes(change) / scale).max()
            rate, last = now / last, now
            if now * rate <= self.tolerance * (1 - rate) or (rate > _FAST and now < _ROUNDING):
                return x
            if not rate <= slowest:
                break
        raise NotConverged


def _sizes(x: Value) -> Value:
    """One for each member of a batch."""
    return np.abs(x).max(axis=(0, -1))


def _in_real_parts(into: Value, out: Value) -> tuple[Value, Value]:
    """The maps to the modes and back, for the real one and the two parts of a complex one."""
    back = np.stack([out[:, 0].real, 2 * out[:, 1].real, -2 * out[:, 1].imag], 1)
    return np.stack([into[0].real, into[1].real, into[1].imag]), back


def collocated(
    method: Method, table: Var, given: list[Var], starts: list[Var], parameters: list[list[Var]]
) -> tuple[list[Var], list[Var]]:
    """The stages and their slopes. `given` are the first operands of `_Newton`."""
    builder, spec = table.builder, starts[0].spec
    stages = builder.add_multiple(_Newton(method), [OBJECT] * 3, [*given, starts[0]])
    op = _Collocation(method, list(map(len, parameters)))
    operands = [*given[:2], *stages, *starts, *chain.from_iterable(parameters), table]
    states = builder.add_multiple(op, [spec] * 3, operands)
    # The equation gives the slopes without the cancellation that a stiff `f` would bring.
    return stages, op.divided(table, [emit(SUBTRACT, spec, *pair) for pair in zip(states, starts)])


class _Newton(Discrete):
    """Finds the three `Stage`s, unless it is given `z = Y - y`."""

    name, is_multiple = "stages", True

    def __init__(self, method: Method) -> None:
        self.method = method

    def apply(self, *xs: Value) -> Value:
        iteration, h, t, f, z, y = xs

        def stages(z: Value) -> list[Stage]:
            return list(map(f.at, t + self.method.c * h, [y] * 3 if z is None else y + z))

        def slopes(z: Value) -> Value:
            return np.array([stage.value for stage in stages(z)])

        return stages(
            iteration.solve(slopes, h, f.at(t, y), False, abs(y).max()) if z is None else z
        )


class _Collocation(Op):
    """`Y`, from the `Iteration`, `h`, the stages, `y` and the parameters of each, and the table.

    `counts` are the numbers of those parameters.
    """

    name, is_multiple, arity = "collocation", True, 5

    def __init__(self, method: Method, counts: list[int]) -> None:
        self.method, self.counts = method, counts

    def apply(self, *xs: Value) -> Value:
        return [stage.inputs[1] for stage in xs[2:]]

    def divided(self, table: Var, xs: Tangents) -> list[Var]:
        """`A⁻¹ xs / h`."""
        rows = map(self.method.entries, range(3))
        return [combination(table, [(k, xs[j]) for j, k in row]) for row in rows]

    def by_stage(self, operands: Sequence[T]) -> list[list[T]]:
        """The operands of each slope, from the stages, their states and all parameters."""
        parameters = iter(operands[6:])
        return [[*operands[i:6:3], *islice(parameters, n)] for i, n in enumerate(self.counts)]

    def jvp(self, ts: Tangents, y: list[Var], xs: Sequence[Var]) -> Tangents:
        operands = [*xs[:5], *y, *xs[8:-1]]
        pairs = zip(self.by_stage(operands[2:]), self.by_stage([*[None] * 6, *ts[8:-1]]))
        forcing = [slope_at(*own).tangent(moves) for own, moves in pairs]
        return _Correct(self, False).of(
            list(map(add, self.divided(xs[-1], ts[5:8]), forcing)), operands
        )


class _Correct(Derived):
    """Solves `(A⁻¹ / h - f_Y) x = loads`, or `back` with the transpose.

    After the three loads come the `Iteration`, `h`, the stages, `Y` and the parameters.
    """

    is_multiple, arity = True, 8

    def __init__(self, equation: _Collocation, back: bool) -> None:
        self.equation, self.back = equation, back

    def of(self, loads: Tangents, operands: Sequence[Var]) -> list[Var]:
        given = present(loads)  # All depend on the state, which has a tangent.
        return given[0].builder.add_multiple(self, [x.spec for x in given], [*given, *operands])

    def apply(self, *xs: Value) -> Value:
        fixed, (iteration, h, *stages), back = np.array(xs[:3]), xs[3:], self.back

        def loads(x: Value) -> Value:
            if x is None:
                return fixed
            return fixed + [stage.times_jacobian(row, back) for stage, row in zip(stages, x)]

        return list(iteration.solve(loads, h, stages[1], back, 0.0))

    def jvp(self, ts: Tangents, y: list[Var], xs: Sequence[Var]) -> Tangents:
        bends = []
        for x, own, moves in zip(y, *map(self.equation.by_stage, (xs[5:], ts[5:]))):
            site, along = slope_at(*own), [None, x, *[None] * (len(own) - 2)]
            if self.back:
                bends.append(site.derivative(x, [moves], tuple(map(bool, along)))[1])
            else:
                bends.append(site.tangent(along, moves))
        return self.of(list(map(add, ts, bends)), xs[3:])

    def transposed(self, g: Tangents, xs: Sequence[Var], linear: Mask) -> Tangents:
        return [*_Correct(self.equation, not self.back).of(g, xs[3:]), *[None] * (len(xs) - 3)]
