"""`np.linalg`, and what `scipy.linalg` shares with it."""

from tapekit.arrays.functions.linalg import factors, general_spectra, solves, spectra

__all__ = ["factors", "general_spectra", "solves", "spectra"]
