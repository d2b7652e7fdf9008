"""`scipy.sparse.linalg`, for taped matrices and right-hand sides."""

from collections.abc import Callable as _Callable
from typing import Any as _Any

import scipy.sparse.linalg as _scipy

from tapekit.scipy._mirror import Mirror as _Mirror
from tapekit.scipy.sparse._eigen import eigs as eigs
from tapekit.scipy.sparse._eigen import eigsh as eigsh
from tapekit.scipy.sparse._exponentials import expm_multiply as expm_multiply
from tapekit.scipy.sparse._factors import factorized as factorized
from tapekit.scipy.sparse._factors import spilu as spilu
from tapekit.scipy.sparse._factors import splu as splu
from tapekit.scipy.sparse._iterative import iterative as _iterative
from tapekit.scipy.sparse._operators import LinearOperator as LinearOperator
from tapekit.scipy.sparse._operators import aslinearoperator as aslinearoperator
from tapekit.scipy.sparse._solves import inv as inv
from tapekit.scipy.sparse._solves import matrix_power as matrix_power
from tapekit.scipy.sparse._solves import norm as norm
from tapekit.scipy.sparse._solves import spsolve as spsolve
from tapekit.scipy.sparse._solves import spsolve_triangular as spsolve_triangular

bicgstab, cg, gmres = map(_iterative, (_scipy.bicgstab, _scipy.cg, _scipy.gmres))
cgs, lgmres, minres = map(_iterative, (_scipy.cgs, _scipy.lgmres, _scipy.minres))
bicg, gcrotmk, tfqmr = map(_iterative, (_scipy.bicg, _scipy.gcrotmk, _scipy.tfqmr))

__getattr__: _Callable[[str], _Any]
_Mirror(_scipy, globals())
