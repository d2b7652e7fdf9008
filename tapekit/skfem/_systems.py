"""`skfem.utils`: boundary conditions, solves and block matrices."""

# scikit-fem calls the free degrees of freedom I.
# ruff: noqa: E741

from __future__ import annotations

from collections.abc import Callable
from inspect import signature
from typing import Any

import numpy as np
import scipy.sparse
from pyadjoint import annotate_tape, stop_annotating
from skfem import utils

from tapekit import fem
from tapekit.arrays.buffers import as_buffer
from tapekit.arrays.sparse.operands import is_sparse
from tapekit.scipy import sparse
from tapekit.scipy._plain import has_taped, untaped
from tapekit.skfem._standins import buffered, plainly, rebound, replacing


def _constraining(own: Callable[..., Any], taped: Callable[..., Any]) -> None:
    parameters = signature(own)

    @replacing(own)
    def constrain(*args: Any, **kwargs: Any) -> Any:
        given = parameters.bind(*args, **kwargs).arguments
        if has_taped(list(given.values())):
            result = buffered(taped(**given))
        else:
            result = plainly(own, **given)
        if own is utils.condense and given.get("x") is not None and given.get("expand", True):
            return *result[:-2], given["x"], result[-1]  # A program may go on to write into it.
        return result


_constraining(utils.condense, fem.condense)
_constraining(utils.enforce, fem.enforce)
_constraining(utils.penalize, fem.penalize)


def _solving(own: Callable[..., Any]) -> None:
    @replacing(own)
    def solve(
        A: Any, b: Any, x: Any = None, I: Any = None, solver: Any = None, **options: Any
    ) -> Any:
        if solver is None and not has_taped((A, b, x)):
            return plainly(own, A, b, x, I, **options)
        if solver is None:
            solver = (utils.solver_eigen_scipy if is_sparse(b) else utils.solver_direct_scipy)()
        x, I = (None, None) if x is None or I is None else (x, I)
        found = fem.solve(A, b, x, I, solver, **options)
        if is_sparse(b) and x is not None and not np.iscomplexobj(x):
            found = found[0], np.real(found[1])  # scikit-fem writes the modes into copies of x.
        return as_buffer(found)


for _own in (utils.solve, utils.solve_linear, utils.solve_eigen):
    _solving(_own)


@replacing(utils.bmat)
def bmat(blocks: Any, *args: Any, **kwargs: Any) -> Any:
    blocks = [[b.todefault() if hasattr(b, "todefault") else b for b in row] for row in blocks]
    return (
        _bmat(blocks, *args, **kwargs)
        if has_taped(blocks)
        else utils.bmat(untaped(blocks), *args, **kwargs)
    )


@replacing(utils.build_pc_ilu)
def build_pc_ilu(A: Any, *args: Any, **kwargs: Any) -> Any:
    return _ilu(A, *args, **kwargs) if has_taped(A) else utils.build_pc_ilu(A, *args, **kwargs)


@replacing(utils.adaptive_theta)
def adaptive_theta(*args: Any, **kwargs: Any) -> Any:
    return np.asarray(utils.adaptive_theta(*args, **kwargs))  # A replay checks these indices.


@replacing(utils.rcm)
def rcm(A: Any, b: Any) -> Any:
    with stop_annotating():  # Any order gives the same solution.
        order = utils.rcm(scipy.sparse.csr_matrix(untaped(A)), np.zeros(A.shape[0]))[2]
    return A[order].T[order].T, b[order], order


def _projecting(own: Callable[..., Any]) -> None:
    parameters = signature(own)

    @replacing(own)
    def project(*args: Any, **kwargs: Any) -> Any:
        given = parameters.bind(*args, **kwargs).arguments
        if annotate_tape() or has_taped(given["fun"]):
            return as_buffer(fem.project(**given))
        return plainly(own, **given)


_projecting(utils.project)
_projecting(utils.projection)
_bmat, _ilu = rebound(utils.bmat), rebound(utils.build_pc_ilu, spl=sparse.linalg)
replacing(utils.mpc)(rebound(utils.mpc))
replacing(utils.build_pc_diag)(rebound(utils.build_pc_diag))
