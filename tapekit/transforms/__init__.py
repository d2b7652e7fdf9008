"""Derivatives as functions, and as parts of other recordings. Begin at `api.py`.

Whatever is differentiated becomes a `Cut`, with operands. At plain operands its `Frame` gives the
result at once. At taped ones, the operations of `ops.py` go on the working tape.
"""

from tapekit.transforms import methods  # noqa: F401  (It hooks into the methods of functionals.)
from tapekit.transforms.api import grad, hessian, jacobian, value_and_grad

__all__ = ["grad", "hessian", "jacobian", "value_and_grad"]
