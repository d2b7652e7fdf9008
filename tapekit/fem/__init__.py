"""scikit-fem's assembly and boundary conditions, for taped values.

Begin with `assembly.py`, which calls a form on the `fields` that a `geometry` gives. A large
matrix is made from the `coefficients` of a form whose `bilinearity` is proved. The result goes
through `constraints.py` to `solving.py`. `mesh_checks` and `meshes` refuse what has stayed behind
when the mesh moves.
"""

try:
    import skfem as _skfem  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        "tapekit.fem needs scikit-fem. Install it with: pip install 'tapekit[fem]'", name="skfem"
    ) from _error

from tapekit.fem.assembly import assemble, interpolate
from tapekit.fem.constraints import condense, enforce, penalize
from tapekit.fem.projection import project
from tapekit.fem.solving import solve

__all__ = ["assemble", "condense", "enforce", "interpolate", "penalize", "project", "solve"]
