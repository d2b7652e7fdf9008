"""Dirichlet conditions on an assembled system, with scikit-fem's arguments and results."""

# scikit-fem calls the free degrees of freedom I.
# ruff: noqa: E741

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from tapekit.arrays.array import is_live, is_taped
from tapekit.arrays.lifting import lift
from tapekit.arrays.sparse import SparseMatrix, matrix_of
from tapekit.arrays.sparse.operands import is_sparse, part_of
from tapekit.errors import InputError, UnsupportedError
from tapekit.fem.fields import plain_unless_taped
from tapekit.fem.mesh_uses import check_system
from tapekit.ir.types import Value
from tapekit.ops.sparse_sharing import frozen
from tapekit.scipy import sparse
from tapekit.tape.tape_block import record_tape_block

_PLAIN = int, float, np.float64, type(None)


def condense(
    A: Any,
    b: Any = None,
    x: Any = None,
    I: Any = None,
    D: Any = None,
    expand: bool = True,
) -> Any:
    """The system for the degrees of freedom `I`, where those in `D` have their values from `x`.

    Args:
        A, b: The matrix and the right-hand side.
        x: The values at `D`, in a vector of full length. The default is zero.
        I, D: The free degrees of freedom, or else the fixed ones.
        expand: Whether `x` and `I` are returned too, as `solve` takes them.

    Returns:
        `A` and `b` for `I`, and with `expand` also `x` and `I`.

    >>> import numpy as np
    >>> import tapekit as tk
    >>> from scipy import sparse
    >>> from tapekit import fem
    >>> A, b = sparse.csr_array([[2.0, -1.0], [-1.0, 2.0]]), tk.array([1.0, 1.0])
    >>> fem.solve(*fem.condense(A, b, D=np.array([0])))
    Array([0. , 0.5])
    """
    system = _System(A, b, x, I, D)
    free = system.free
    with record_tape_block("condense"):
        parts = [system.restricted(system.A)]
        if is_sparse(system.b):
            parts.append(system.restricted(system.b))
        elif system.b is not None:
            load = system.b
            if x is not None:
                load = load - like_load(system.A @ np.where(system.is_fixed, system.x, 0.0), load)
            parts.append(load[free])
    if expand:
        parts += [system.x, free]
    return tuple(parts) if len(parts) > 1 else parts[0]


def enforce(
    A: Any,
    b: Any = None,
    x: Any = None,
    I: Any = None,
    D: Any = None,
    diag: Any = 1.0,
    overwrite: bool = False,
) -> Any:
    """`A` with its rows `D` cleared but for `diag` on the diagonal, and `b` with `x` there.

    Args:
        A, b: The matrix and the right-hand side.
        x: The values at `D`, in a vector of full length. The default is zero.
        I, D: The free degrees of freedom, or else the fixed ones.
        diag: The diagonal entry of those rows.
        overwrite: Whether `A` and `b` themselves are changed.

    Returns:
        `A` and `b`, or `A` alone without `b`.

    >>> import numpy as np
    >>> import tapekit as tk
    >>> from scipy import sparse
    >>> from tapekit import fem
    >>> A, b = sparse.csr_array([[2.0, -1.0], [-1.0, 2.0]]), tk.array([1.0, 1.0])
    >>> fem.solve(*fem.enforce(A, b, D=np.array([0])))
    Array([0. , 0.5])
    """
    system = _System(A, b, x, I, D)
    with record_tape_block("enforce"):
        matrix = system.once(
            system.A,
            "enforce",
            diag,
            lambda: system.without_fixed_rows(system.A) + system.on_fixed_diagonal(lift(diag)),
        )
        if is_sparse(system.b):
            load = system.without_fixed_rows(system.b)
        else:
            load = None if system.b is None else system.load_with(system.x)
        return _results(A, b, matrix, load, overwrite)


def penalize(
    A: Any,
    b: Any = None,
    x: Any = None,
    I: Any = None,
    D: Any = None,
    epsilon: Any = None,
    overwrite: bool = False,
) -> Any:
    """`A` with `1 / epsilon` on the diagonal at `D`, and `b` with `x / epsilon` there.

    Args:
        A, b: The matrix and the right-hand side.
        x: The values at `D`, in a vector of full length. The default is zero.
        I, D: The free degrees of freedom, or else the fixed ones.
        epsilon: The default is 1e-10 over the largest diagonal entry at `D`.
        overwrite: Whether `A` and `b` themselves are changed.

    Returns:
        `A` and `b`, or `A` alone without `b`.

    >>> import numpy as np
    >>> import tapekit as tk
    >>> from scipy import sparse
    >>> from tapekit import fem
    >>> A, b = sparse.csr_array([[2.0, -1.0], [-1.0, 2.0]]), tk.array([1.0, 1.0])
    >>> fem.solve(*fem.penalize(A, b, D=np.array([0]))).round(6)
    Array([0. , 0.5])
    """
    system = _System(A, b, x, I, D)
    with record_tape_block("penalize"):
        diagonal = system.A.diagonal()[system.fixed]
        chosen = epsilon
        if epsilon is None:
            chosen = 1e-10 / np.max(np.abs(diagonal)) if diagonal.size else 1.0
        penalty = 1 / lift(chosen)
        on_diagonal = system.on_fixed_diagonal
        matrix = system.once(
            system.A,
            "penalize",
            epsilon,
            lambda: system.A - on_diagonal(diagonal) + on_diagonal(penalty),
        )
        if system.b is None or is_sparse(system.b):
            load = None if system.b is None else system.b.copy()
        else:
            load = system.load_with(system.x * penalty)
        return _results(A, b, matrix, load, overwrite)


class _System:
    """Checked arguments. `x` is never None, and `b` is None only if `x` was too."""

    def __init__(self, A: Any, b: Any, x: Any, free: Any, fixed: Any) -> None:
        if not is_sparse(A) or A.ndim != 2 or A.shape[0] != A.shape[1]:
            found = f"one of shape {A.shape}" if is_sparse(A) else f"a {type(A).__name__}"
            raise InputError(f"Expected a square sparse matrix, and got {found}.")
        if (free is None) == (fixed is None):
            raise InputError("Give either I, the free degrees of freedom, or D, the fixed ones.")
        check_system(A, b)
        self.A, self.size = A.tocsr(), A.shape[0]
        given = dofs_of(fixed if free is None else free, self.size)
        self.is_fixed = np.full(self.size, fixed is None)
        self.is_fixed[given] = free is None
        self.fixed = np.flatnonzero(self.is_fixed)
        self.free = np.flatnonzero(~self.is_fixed) if free is None else given
        self.x = np.zeros(self.size, A.dtype) if x is None else vector_of(x, self.size, "x")
        self.b: Any
        if b is None:
            self.b = None if x is None else np.zeros(self.size, self.x.dtype)
        elif is_sparse(b) and b.shape != A.shape:
            raise InputError(f"The two matrices have shapes {A.shape} and {b.shape}.")
        else:
            self.b = b if is_sparse(b) else vector_of(b, self.size, "b", columns=True)

    def once(self, matrix: Any, name: str, option: Any, build: Callable[[], Any]) -> Any:
        """`build()`, with the same entries each time, so that a loop factorises them only once."""
        entries = part_of(matrix).entries if isinstance(matrix, SparseMatrix) else None
        if entries is None or not is_live(entries.data) or type(option) not in _PLAIN:
            return build()
        key = name, option, frozen(self.free)
        return matrix_of(*entries.derived(key, lambda: part_of(build())))

    def restricted(self, matrix: Any) -> Any:
        def block() -> Any:
            rows, free = matrix.tocsr(), self.free
            # On the tape, each selection would keep a map of the size of the matrix.
            return (
                rows[free[:, None], free] if isinstance(rows, SparseMatrix) else rows[free][:, free]
            )

        return self.once(matrix, "condense", None, block)

    def load_with(self, values: Any) -> Any:
        """`b`, with `values` in its fixed rows."""
        return np.where(like_load(self.is_fixed, self.b), like_load(values, self.b), self.b)

    def on_fixed_diagonal(self, values: Any) -> Any:
        values = np.broadcast_to(values, self.fixed.shape)
        return sparse.csr_matrix((values, (self.fixed, self.fixed)), shape=self.A.shape)

    def without_fixed_rows(self, matrix: Any) -> Any:
        free = np.flatnonzero(~self.is_fixed)
        return csr_matrix((np.ones(free.size), (free, free)), shape=self.A.shape) @ matrix


def dofs_of(collection: Any, size: int) -> Value:
    """The indices in an array, a list, a mask, a `DofsView`, or a dict of those."""
    if isinstance(collection, dict):
        parts = [dofs_of(part, size) for part in collection.values()]
        return np.unique(np.concatenate([np.empty(0, np.intp), *parts]))
    if is_taped(collection):
        raise UnsupportedError("Which degrees of freedom are fixed cannot depend on taped values.")
    dofs = np.ravel(collection.flatten() if hasattr(collection, "flatten") else collection)
    if dofs.dtype == bool and dofs.size == size:
        return np.flatnonzero(dofs)
    if dofs.size and (dofs.dtype.kind not in "iu" or dofs.min() < -size or dofs.max() >= size):
        raise InputError(
            f"Degrees of freedom must be integers below {size}, as basis.get_dofs() gives them."
        )
    return dofs.astype(np.intp) % max(size, 1)


def like_load(vector: Any, load: Any) -> Any:
    """`vector`, to broadcast against one load or a column for each."""
    return vector if load.ndim == 1 else vector[:, None]


def vector_of(value: Any, size: int, name: str, columns: bool = False) -> Any:
    """An ndarray unless it is taped."""
    vector = lift(value)
    if vector.shape[:1] != (size,) or vector.ndim > 1 + columns:
        raise InputError(
            f"{name} has shape {vector.shape}. Give it an entry for each of the {size} degrees of "
            f"freedom, free or fixed."
        )
    return plain_unless_taped(vector)


def _results(A: Any, b: Any, matrix: Any, load: Any, overwrite: bool) -> Any:
    if overwrite:
        matrix = _overwritten(A, matrix)
        load = load if b is None else _overwritten(b, load)
    return matrix if load is None else (matrix, load)


def _overwritten(old: Any, new: Any) -> Any:
    if not is_sparse(old):
        old[:] = new
        return old
    if isinstance(new, SparseMatrix) and not isinstance(old, SparseMatrix):
        raise UnsupportedError("A plain matrix cannot take taped values. Leave out overwrite=.")
    vars(old).update(vars(new.asformat(old.format)))
    return old
