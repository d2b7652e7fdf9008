"""`scipy.sparse.linalg`, for taped matrices and right-hand sides."""

from typing import Any as _Any

import scipy.sparse.linalg as _scipy

from tapekit.scipy.sparse._solves import factorized as factorized
from tapekit.scipy.sparse._solves import inv as inv
from tapekit.scipy.sparse._solves import matrix_power as matrix_power
from tapekit.scipy.sparse._solves import norm as norm
from tapekit.scipy.sparse._solves import splu as splu
from tapekit.scipy.sparse._solves import spsolve as spsolve
from tapekit.scipy.sparse._solves import spsolve_triangular as spsolve_triangular
from tapekit.scipy.sparse._solves import iterative as _iterative

bicgstab, cg, gmres = map(_iterative, (_scipy.bicgstab, _scipy.cg, _scipy.gmres))

__all__ = [name for name in _scipy.__all__ if name in vars(_scipy)]


def __getattr__(name: str) -> _Any:
    """A name without a taped version is SciPy's own."""
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_scipy, name)


def __dir__() -> list[str]:
    return __all__
