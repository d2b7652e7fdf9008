"""scikit-fem's assembly and boundary conditions, for taped values."""

try:
    import skfem as _skfem  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        "tapekit.fem needs scikit-fem. Install it with: pip install 'tapekit[fem]'", name="skfem"
    ) from _error

from tapekit.fem.assembly import assemble, interpolate
from tapekit.fem.constraints import condense, enforce, penalize
from tapekit.fem.solving import project, solve

__all__ = ["assemble", "condense", "enforce", "interpolate", "penalize", "project", "solve"]
