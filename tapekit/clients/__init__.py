"""Solves and integrals of Firedrake and DOLFINx, with forms built once and factors kept.

Begin with `shortcuts.py`, which runs in place of the blocks that it knows. `lagrangians.py` derives
their forms, and `operators.py` keeps their solvers. `firedrake.py` and `dolfinx.py` adapt a client
to `adapters.py`, and load only when one of its blocks runs.
"""

from tapekit.clients.operators import set_memory

__all__ = ["set_memory"]
