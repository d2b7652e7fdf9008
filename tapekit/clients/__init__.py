"""Solves and integrals of Firedrake and DOLFINx, with forms built once and factors kept.

Begin with `shortcuts`, which run in place of the blocks that are `known`. `lagrangians` derives
their forms, and `operators` keeps their solvers. `firedrake` and `dolfinx` implement the
`adapters`, and load only when one of their blocks runs. `vectors` converts adjoints and matrices.
"""

from tapekit.clients.operators import set_memory

__all__ = ["set_memory"]
