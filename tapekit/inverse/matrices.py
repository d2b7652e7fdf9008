"""The forms in which users give an inner product, or the precision of a prior."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from pyadjoint import annotate_tape, stop_annotating
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import record
from tapekit.arrays.sparse import SparseMatrix
from tapekit.arrays.sparse.operands import is_sparse
from tapekit.clients.vectors import as_scipy
from tapekit.errors import InputError, TooLargeError, require_memory
from tapekit.graph.origins import Origin
from tapekit.inverse.metric import BilaplacianMetric, BlockMetric, Metric, metric_of
from tapekit.ir.types import Shape, Value
from tapekit.ops.linear import Linear
from tapekit.ops.sparse_pattern import split
from tapekit.scipy._plain import has_taped, is_recorded
from tapekit.scipy.sparse import _operators
from tapekit.scipy.sparse.linalg import spsolve
from tapekit.solvers.factor import Factor
from tapekit.sweeps.jacobians.dense import spans
from tapekit.tape.flat import Layout
from tapekit.tape.results import Origins

_LARGEST_OPERATOR = 20_000
"""Products alone give no inverse and no square root, so an operator is written out."""


def bilaplacian(A: Any, M: Any) -> LinearOperator:
    """The precision Aᵀ M⁻¹ A of a smooth random field, which has no sparse matrix.

    `minimize` and `laplace` work with the factors of `A` and `M`, so it may be of any size.

    Args:
        A: A regular sparse matrix, usually `gamma * stiffness + delta * M`. The field is correlated
            over a length of about `sqrt(8 * gamma / delta)` in two dimensions.
        M: The mass matrix.

    Returns:
        A `LinearOperator`, for `prior_precision` or `inner_product`.

    >>> import numpy as np
    >>> import tapekit as tk
    >>> tk.bilaplacian(2 * np.eye(2), np.diag([1.0, 4.0])) @ np.ones(2)
    array([4., 1.])
    """
    A, M = (part if is_sparse(part) else lift(part) for part in map(as_scipy, (A, M)))
    if len(A.shape) != 2 or {A.shape, M.shape} != {A.shape[::-1]}:
        raise InputError(f"A and M must be square and of one size, and are {A.shape}, {M.shape}.")
    return _Bilaplacian(A, M)


class _Bilaplacian(_operators.LinearOperator):
    def __init__(self, operator: Any, mass: Any) -> None:
        super().__init__(float, operator.shape)
        self.given = operator.copy(), mass.copy()
        with stop_annotating():
            self.plain = _csc(operator), _csc(mass)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Bilaplacian, self.plain

    @cached_property
    def _mass(self) -> Factor:
        return Factor(*split(self.plain[1]), None)

    def _adjoint(self) -> Any:
        return self

    def _matmat(self, x: Any) -> Any:
        if not has_taped((x, self.given)):
            return self.plain[0].T @ self._mass.solve(self.plain[0] @ x)
        operator, mass = self.given
        solve = spsolve if is_sparse(mass) else np.linalg.solve
        return operator.T @ np.reshape(solve(mass, operator @ x), x.shape)

    _matvec = _matmat


def _csc(matrix: Any) -> Value:
    matrix = matrix.value if isinstance(matrix, SparseMatrix) else matrix
    return sparse.csc_array(matrix if is_sparse(matrix) else np.asarray(matrix), dtype=float).copy()


class Matrix:
    """A symmetric matrix over all controls, positive definite apart from its `flat` entries.

    `given` is a number, a diagonal, a matrix or an operator, or a list with one for each control.
    """

    def __init__(self, given: Any, layout: Layout, what: str) -> None:
        shapes, self.what = layout.shapes, what
        is_list = isinstance(given, list | tuple)
        given = list(map(as_scipy, given)) if is_list else as_scipy(given)
        with stop_annotating():
            has_one_each = layout.listed and is_list and len(given) == len(shapes)
            # The rows of a matrix over scalar controls are as many as the controls, too.
            if has_one_each and len(shapes) > 1:
                has_one_each = not all(np.shape(part) == (layout.size,) for part in given)
            if not has_one_each:
                given, shapes = [given], shapes if len(shapes) == 1 else [(layout.size,)]
            self._blocks = [self._checked(*pair) for pair in zip(given, shapes)]
        self._given, self._spans = given, spans(shapes)

    def _checked(self, given: Any, shape: Shape) -> Any:
        """A CSC array, or an operator."""
        size, is_operator = prod(shape), isinstance(given, LinearOperator)
        matrix = given if is_operator or is_sparse(given) else np.asarray(given)
        if np.dtype(matrix.dtype).kind not in "biuf":
            raise InputError(
                f"{self.what} must be a real number, a diagonal, a dense or sparse matrix, or a "
                f"LinearOperator."
            )
        if matrix.shape == (size, size):
            return matrix if is_operator else _csc(matrix)
        if not isinstance(matrix, np.ndarray) or matrix.shape not in ((), (size,), shape):
            raise InputError(
                f"{self.what} has shape {matrix.shape}, and needs {(size, size)} or {(size,)}."
            )
        return sparse.diags_array(np.broadcast_to(matrix.ravel(), size).astype(float), format="csc")

    def __matmul__(self, x: Value) -> Value:
        parts = [np.ravel(block @ x[span]) for block, span in zip(self._blocks, self._spans)]
        return np.concatenate(parts)

    @cached_property
    def flat(self) -> Value:
        """The entries whose row is zero: a prior says nothing of them."""
        return np.concatenate(
            [
                abs(block).sum(axis=1) == 0 if sparse.issparse(block) else [False] * block.shape[0]
                for block in self._blocks
            ]
        )

    def _filled(self, fill: Value) -> list[Any]:
        """The blocks, with `fill` on the diagonal of the flat entries."""
        added = self.flat * fill
        return [
            block + sparse.diags_array(added[span]) if added[span].any() else block
            for block, span in zip(self._blocks, self._spans)
        ]

    def metric(self, fill: Value) -> Metric:
        if all(map(sparse.issparse, blocks := self._filled(fill))):
            return metric_of(sparse.block_diag(blocks, "csc"), self.what)
        parts = list(map(self._metric, blocks))
        return parts[0] if len(parts) == 1 else BlockMetric(parts)

    def _metric(self, block: Any) -> Metric:
        if isinstance(block, _Bilaplacian):
            return BilaplacianMetric(*block.plain)
        if isinstance(block, LinearOperator):
            columns = self._columns(block)
            require_memory(8 * prod(block.shape), f"The matrix of {self.what}", _SPARSE)
            block = np.empty(block.shape)
            for row, column in zip(block, columns):
                row[:] = column
        return metric_of(block, self.what)

    def diagonal_metric(self, fill: Value) -> Metric:
        diagonal = np.concatenate(list(map(self._diagonal, self._filled(fill))))
        return metric_of(sparse.diags_array(diagonal, format="csc"), self.what)

    def _diagonal(self, block: Any) -> Value:
        if isinstance(block, _Bilaplacian):  # Near enough for a change of coordinates.
            operator, mass = block.plain
            return operator.power(2).T @ (1 / mass.diagonal())
        if isinstance(block, LinearOperator):
            return np.array([column[k] for k, column in enumerate(self._columns(block))])
        return block.diagonal()

    def _columns(self, operator: LinearOperator) -> Iterator[Value]:
        if (size := operator.shape[0]) > _LARGEST_OPERATOR:
            raise TooLargeError(
                f"{self.what} is a LinearOperator of size {size:,}, and the limit is "
                f"{_LARGEST_OPERATOR:,}, since it has to be written out and factorised. {_SPARSE}"
            )
        # One vector at a time: a user's `matvec` often broadcasts wrongly on a column.
        return (np.ravel(operator.matvec(np.eye(1, size, k)[0])) for k in range(size))

    def taped_product(self, x: Any) -> Any:
        """`self @ x` as taped code, which follows what is taped in the matrix."""
        each = zip(self._given, self._blocks, self._spans)
        return np.concatenate([_product(given, block, x[span]) for given, block, span in each])

    def origins(self) -> list[Origin]:
        """Of the taped values in it, while recording. Only a product shows those of an operator."""
        zeros = np.zeros(self._spans[-1].stop)
        return Origins.of(self.taped_product(zeros)) if annotate_tape() else []


_SPARSE = "Pass a sparse matrix, or for A M⁻¹ A pass tapekit.bilaplacian(A, M)."


def _product(given: Any, block: Any, x: Any) -> Any:
    if isinstance(given, LinearOperator):
        is_taped_code = isinstance(given, _Bilaplacian)
        if is_taped_code or is_recorded(_operators.product(given, np.zeros(len(x)))):
            return _operators.product(given, x)
        return record(_SymmetricMap(given), x)
    if not is_sparse(given):
        given = lift(given)
    return given @ x if given.shape == block.shape else np.ravel(given) * x


class _SymmetricMap(Linear):
    """An operator of plain code."""

    name = "operator"

    def __init__(self, operator: LinearOperator) -> None:
        self.operator = operator

    def forward(self, x: Value) -> Value:
        return np.apply_along_axis(self.operator.matvec, -1, x)

    def transpose(self, g: Value) -> Value:
        return self.forward(g)
