"""Derivatives as functions, and as parts of other recordings. Begin with `api`.

Whatever is differentiated becomes one of the `cuts`: a function that is cut from a recording.
`functions` makes one from a Python function, and `functionals` from a functional. `subjects` maps
the arguments and results of a call to its operands and outputs.

An `evaluation` at plain operands gives the results at once. At taped ones it puts `ops` on the
working tape, as `methods` does for a functional's own methods. `visiting` serves a functional that
cannot be cut.
"""

from tapekit.transforms import methods  # noqa: F401  (It hooks into the methods of functionals.)
from tapekit.transforms.api import grad, hessian, jacobian, value_and_grad

__all__ = ["grad", "hessian", "jacobian", "value_and_grad"]
