"""A recording at its current point: its values, and its derivatives there.

Begin with `store` (the values), `subgraph` (the function between some slots) and `point` (its
derivatives, whose stages a `runner` hands to a back end). The rest, by job:

- `replay` brings values up to date, and `turns` lets threads share a store.
- Built on a point: `jacobians/`, `checkpoints/`, and `closure`, a recording inside an operation.
- What private replays `nearby` find: `steady_zeros`, `tie_sides` and `slivers/`.
- Blocks and types that are not tapekit's: `foreign`, `foreign_calls` and `foreign_vectors`. What
  Firedrake and DOLFINx would get wrong is in `clients/`.
"""
