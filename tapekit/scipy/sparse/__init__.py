"""`scipy.sparse`, for matrices with taped entries. Plain input gives SciPy's own objects."""

from collections.abc import Callable as _Callable
from typing import Any as _Any

import scipy.sparse as _scipy

from tapekit.scipy._mirror import Mirror as _Mirror
from tapekit.scipy.sparse import linalg as linalg
from tapekit.scipy.sparse._classes import stand_in as _stand_in
from tapekit.scipy.sparse._construct import block_array as block_array
from tapekit.scipy.sparse._construct import block_diag as block_diag
from tapekit.scipy.sparse._construct import bmat as bmat
from tapekit.scipy.sparse._construct import diags as diags
from tapekit.scipy.sparse._construct import diags_array as diags_array
from tapekit.scipy.sparse._construct import eye as eye
from tapekit.scipy.sparse._construct import eye_array as eye_array
from tapekit.scipy.sparse._construct import find as find
from tapekit.scipy.sparse._construct import hstack as hstack
from tapekit.scipy.sparse._construct import identity as identity
from tapekit.scipy.sparse._construct import issparse as issparse
from tapekit.scipy.sparse._construct import kron as kron
from tapekit.scipy.sparse._construct import kronsum as kronsum
from tapekit.scipy.sparse._construct import matrix_test as _matrix_test
from tapekit.scipy.sparse._construct import spdiags as spdiags
from tapekit.scipy.sparse._construct import tril as tril
from tapekit.scipy.sparse._construct import triu as triu
from tapekit.scipy.sparse._construct import vstack as vstack

bsr_array, bsr_matrix = _stand_in("bsr", True), _stand_in("bsr", False)
coo_array, coo_matrix = _stand_in("coo", True), _stand_in("coo", False)
csc_array, csc_matrix = _stand_in("csc", True), _stand_in("csc", False)
csr_array, csr_matrix = _stand_in("csr", True), _stand_in("csr", False)
dia_array, dia_matrix = _stand_in("dia", True), _stand_in("dia", False)
dok_array, dok_matrix = _stand_in("dok", True), _stand_in("dok", False)
lil_array, lil_matrix = _stand_in("lil", True), _stand_in("lil", False)

isspmatrix, isspmatrix_bsr, isspmatrix_coo, isspmatrix_csc = map(
    _matrix_test, (None, "bsr", "coo", "csc")
)
isspmatrix_csr, isspmatrix_dia, isspmatrix_dok, isspmatrix_lil = map(
    _matrix_test, ("csr", "dia", "dok", "lil")
)

__getattr__: _Callable[[str], _Any]
_Mirror(_scipy, globals())
