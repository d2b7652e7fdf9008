"""scikit-fem's assembly and boundary conditions, for taped values.

Begin with `assembly`, which calls a form on the `fields` that a `geometry` places. A large
matrix is assembled from its form's `coefficients`, once `bilinearity` has proved that it may be.
The result goes through `constraints` to `solving`. When `points=` moves the mesh, `form_checks`
refuses a form that reads the old one, and `mesh_uses` refuses an assembly that has stayed on it.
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
