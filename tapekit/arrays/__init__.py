"""The taped array types, with NumPy's dispatch, views and writes."""

# `array` comes first: its methods call the other modules, which all need its class.
from tapekit.arrays import array, functions

__all__ = ["array", "functions"]
