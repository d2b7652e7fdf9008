"""Runs the `solver=` of a scikit-fem program: a function of the matrix and the right-hand side.

Those of scikit-fem are closures around SciPy's solvers. For taped values, their settings are read
and given to the taped versions. Any other function gets the taped values themselves.
"""

from __future__ import annotations

from collections.abc import Callable
from inspect import getclosurevars
from typing import Any

import numpy as np
from pyadjoint import stop_annotating
from scipy.sparse import diags_array
from scipy.sparse.linalg import LinearOperator

from tapekit.scipy._plain import call_scipy, is_recorded
from tapekit.scipy.sparse import linalg

_KRYLOV = "bicgstab", "cg", "cgs", "gmres", "lgmres", "minres"


def is_function(solver: Any) -> bool:
    return callable(solver) and not hasattr(solver, "setup")


def run(solver: Callable[..., Any], A: Any, b: Any, options: dict[str, Any]) -> Any:
    maker = getattr(solver, "__qualname__", "").partition(".")[0]
    if getattr(solver, "__module__", None) != "skfem.utils" or maker not in _TAPED:
        return solver(A, b, **options)
    # An operator may close over taped values, which only a taped solver can find out.
    if not is_recorded(A, b) and not (isinstance(A, LinearOperator) and maker.endswith("krylov")):
        return call_scipy(solver, (A, b), options)
    settings = getclosurevars(solver).nonlocals
    return _TAPED[maker](A, b, settings.get("kwargs", settings.get("params")) | options, settings)


def _direct(A: Any, b: Any, options: dict[str, Any], settings: Any) -> Any:
    return linalg.spsolve(A, b, **options)


def _krylov(A: Any, b: Any, options: dict[str, Any], settings: Any) -> Any:
    method = settings["krylov"]
    if method.__module__.startswith("scipy.") and method.__name__ in _KRYLOV:
        method = getattr(linalg, method.__name__)
    if "M" not in options:
        with stop_annotating():  # The solution does not depend on it.
            options["M"] = diags_array(1 / np.asarray(A.diagonal()))
    return method(A, b, **options)[0]


def _conjugate_gradients(A: Any, b: Any, options: dict[str, Any], settings: Any) -> Any:
    limits = {"atol": options.get("tol", 1e-10), "maxiter": options.get("maxiters", 500)}
    return linalg.cg(A, b, b, rtol=0, **limits)[0]


def _symmetric(K: Any, M: Any, options: dict[str, Any], settings: Any) -> Any:
    return linalg.eigsh(K, M=M, **options)


def _general(K: Any, M: Any, options: dict[str, Any], settings: Any) -> Any:
    return linalg.eigs(K, M=M, **options)


_TAPED = {
    "solver_direct_scipy": _direct,
    "solver_iter_krylov": _krylov,
    "solver_iter_cg": _conjugate_gradients,
    "solver_eigen_scipy_sym": _symmetric,
    "solver_eigen_scipy": _general,
}
