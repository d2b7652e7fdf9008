"""`np.linalg`, and what `scipy.linalg` shares with it."""

from tapekit.arrays.functions.linalg import factors, solves, spectra

__all__ = ["factors", "solves", "spectra"]
