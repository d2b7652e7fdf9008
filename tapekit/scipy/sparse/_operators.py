"""SciPy's `LinearOperator`, whose products may be taped code."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from pyadjoint import annotate_tape, stop_annotating
from scipy.sparse import linalg

from tapekit.arrays.array import Array
from tapekit.arrays.lifting import lift
from tapekit.arrays.sparse.operands import is_sparse
from tapekit.errors import InputError
from tapekit.scipy._plain import depends_on_taped, has_taped

_SCIPYS = linalg.LinearOperator


class _AnyOperator(ABCMeta):
    """SciPy's operators count as instances. With `ABCMeta`, a subclass may be abstract."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return (_SCIPYS if cls is LinearOperator else cls) in type(instance).__mro__


class LinearOperator(_SCIPYS, metaclass=_AnyOperator):  # type: ignore[misc,valid-type]
    """SciPy's class. Its functions, or the methods of a subclass, may be taped code.

    Args:
        shape: That of the matrix that it stands for.
        matvec, rmatvec, matmat, rmatmat: Its products, as in SciPy. A solve needs only `matvec`.
        dtype: The default is that of a product.

    >>> import tapekit as tk
    >>> from tapekit.scipy.sparse.linalg import LinearOperator, cg
    >>> def solution(k):
    ...     return cg(LinearOperator((1, 1), lambda u: k * u), [1.0])[0][0]
    >>> tk.grad(solution)(2.0)
    -0.25
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(_OfFunctions if cls is LinearOperator else cls)

    def _init_dtype(self) -> None:
        with stop_annotating():
            super()._init_dtype()

    def matvec(self, x: Any) -> Any:
        return product(self, x) if _may_be_taped(x) else super().matvec(x)

    def rmatvec(self, x: Any) -> Any:
        return product(self, x, True) if _may_be_taped(x) else super().rmatvec(x)

    def matmat(self, X: Any) -> Any:
        return (
            self._matmat(_checked(X, self.shape[1], 2)) if _may_be_taped(X) else super().matmat(X)
        )

    def rmatmat(self, X: Any) -> Any:
        if not _may_be_taped(X):
            return super().rmatmat(X)
        return self._rmatmat(_checked(X, self.shape[0], 2))

    def dot(self, x: Any) -> Any:
        if isinstance(x, _SCIPYS):
            return _Combined(super().dot(x), _chained, self, x)
        if np.isscalar(x) or (has_taped(x) and not np.ndim(x)):
            return _Combined(super().dot(1j if np.iscomplexobj(x) else 1.0), _scaled, self, x)
        if not _may_be_taped(x):
            return super().dot(x)
        return self.matvec(x) if np.shape(x)[1:] in ((), (1,)) else self.matmat(x)

    def __rmul__(self, x: Any) -> Any:
        if np.isscalar(x) or (has_taped(x) and not np.ndim(x)):
            return self.dot(x)
        return aslinearoperator(x).dot(self) if isinstance(x, _SCIPYS) else self.T.dot(lift(x).T).T

    def __truediv__(self, x: Any) -> Any:
        return self.dot(1 / x) if not np.ndim(x) else super().__truediv__(x)

    def __neg__(self) -> Any:
        return self.dot(-1)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, _SCIPYS):
            return NotImplemented
        return _Combined(super().__add__(other), _summed, self, other)

    def __pow__(self, power: Any) -> Any:
        if not np.isscalar(power):
            return NotImplemented
        return _Combined(super().__pow__(power), _chained, *[self] * int(power))  # type: ignore[arg-type]

    def _adjoint(self) -> Any:
        return _Combined(super()._adjoint(), _turned, self, False)

    def _transpose(self) -> Any:
        return _Combined(super()._transpose(), _turned, self, True)

    def _rmatvec(self, x: Any) -> Any:
        if type(self)._adjoint is not LinearOperator._adjoint:
            return self.H.matvec(x)
        if type(self)._rmatmat is LinearOperator._rmatmat:
            raise NotImplementedError("rmatvec is not defined")
        return self._rmatmat(x.reshape(-1, 1))

    def _rmatmat(self, X: Any) -> Any:
        if type(self)._adjoint is not LinearOperator._adjoint:
            return self.H.matmat(X)
        return np.hstack([self.rmatvec(column.reshape(-1, 1)) for column in X.T])


class _OfFunctions(LinearOperator):
    def __init__(
        self,
        shape: Any,
        matvec: Any,
        rmatvec: Any = None,
        matmat: Any = None,
        dtype: Any = None,
        rmatmat: Any = None,
    ) -> None:
        super().__init__(dtype, shape)
        self.args = ()
        given = {"_matvec": matvec, "_rmatvec": rmatvec, "_matmat": matmat, "_rmatmat": rmatmat}
        for name, function in given.items():
            if function is not None:
                setattr(self, name, function)
        self._init_dtype()


class _Combined(LinearOperator):
    """`rule(args, x, adjoint)` is its product. SciPy's own result gives its shape and dtype."""

    def __init__(self, like: Any, rule: Callable[..., Any], *args: Any) -> None:
        super().__init__(like.dtype, like.shape)
        self._rule, self.args = rule, args

    def _matvec(self, x: Any) -> Any:
        return self._rule(self.args, x, False)

    def _rmatvec(self, x: Any) -> Any:
        return self._rule(self.args, x, True)


def _chained(factors: Any, x: Any, adjoint: bool) -> Any:
    for factor in factors if adjoint else reversed(factors):
        x = product(factor, x, adjoint)
    return x


def _summed(terms: Any, x: Any, adjoint: bool) -> Any:
    return product(terms[0], x, adjoint) + product(terms[1], x, adjoint)


def _scaled(args: Any, x: Any, adjoint: bool) -> Any:
    return (np.conj(args[1]) if adjoint else args[1]) * product(args[0], x, adjoint)


def _turned(args: Any, x: Any, adjoint: bool) -> Any:
    operator, is_transpose = args
    if is_transpose:
        return np.conj(product(operator, np.conj(x), not adjoint))
    return product(operator, x, not adjoint)


def _times(matrix: Any, adjoint: bool, x: Any) -> Any:
    return matrix.T.conj() @ x if adjoint else matrix @ x


def aslinearoperator(A: Any) -> Any:
    """SciPy's function, which also takes a taped matrix.

    Args:
        A: A dense or sparse matrix, an operator, or an object with `shape` and `matvec`.

    Returns:
        A `LinearOperator`.

    >>> import numpy as np
    >>> from tapekit.scipy.sparse.linalg import aslinearoperator
    >>> aslinearoperator(np.eye(2)) @ np.ones(2)
    array([1., 1.])
    """
    if isinstance(A, _SCIPYS):
        return A
    if not (is_sparse(A) or isinstance(A, Array | np.ndarray)):
        if not (hasattr(A, "shape") and hasattr(A, "matvec")):
            raise TypeError("type not understood")
        optional = {name: getattr(A, name, None) for name in ("rmatvec", "rmatmat", "dtype")}
        return LinearOperator(A.shape, A.matvec, **optional)
    if not is_sparse(A):
        A = np.atleast_2d(A if isinstance(A, Array) else np.asarray(A))
    ahead, back = partial(_times, A, False), partial(_times, A, True)
    operator = LinearOperator(A.shape, ahead, back, ahead, A.dtype, back)
    operator.A, operator.args = A, (A,)
    return operator


def product(operator: Any, x: Any, adjoint: bool = False) -> Any:
    """With a vector, for an operator of either class. SciPy's `matvec` would leave the tape."""
    height, width = operator.shape[::-1] if adjoint else operator.shape
    x = _checked(x, width, 1)
    if type(operator).__name__ == "MatrixLinearOperator":
        y = _times(operator.A, adjoint, x)
    else:
        y = operator._rmatvec(x) if adjoint else operator._matvec(x)
    if y is None:
        raise InputError("The matvec of a LinearOperator returned None. Return the product.")
    y = lift(y)
    return np.reshape(y if depends_on_taped(y) else np.asarray(y), (height, *x.shape[1:]))


def _may_be_taped(x: Any) -> bool:
    return (annotate_tape() or has_taped(x)) and not is_sparse(x) and not isinstance(x, np.matrix)


def _checked(x: Any, size: int, ndim: int) -> Any:
    x = lift(x) if depends_on_taped(x) else np.asarray(x)
    if x.shape[:1] != (size,) or not (x.ndim == ndim or x.shape[1:] == (1,)):
        raise InputError(f"dimension mismatch: an operator for {size} rows got shape {x.shape}.")
    return x
