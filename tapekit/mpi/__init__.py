"""A sum of functionals over MPI ranks, for inversions with many sources or load cases."""

try:
    import mpi4py as _mpi4py  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        "tapekit.mpi needs mpi4py: pip install 'tapekit[mpi]'", name="mpi4py"
    ) from _error

from tapekit.mpi.ensemble import EnsembleFunctional

__all__ = ["EnsembleFunctional"]
