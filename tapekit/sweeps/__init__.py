"""Runs plans over a graph: replay, and the derivative sweeps.

Begin with `store` (the values at the point), `plan` (the nodes between inputs and outputs) and
`runner` (whole derivatives of a plan). The rest, by job:

- One file for each sweep: `replay`, `adjoint`, `tangent` and `hessian`. The last three share the
  loop in `sweep`, and have faster steps in `elementwise_small` and `elementwise_large`.
- Built on those: `jacobians/`, `checkpoints/`, and `function`, a recording inside an operation.
- Further attempts at a sweep that gave NaN: `needless_nan` and `steady_zeros`.
- Blocks and types that are not tapekit's: `foreign`, `foreign_values` and `tlm_matrices`. What is
  particular to Firedrake and DOLFINx is in `clients` and `client_faults`.
"""
