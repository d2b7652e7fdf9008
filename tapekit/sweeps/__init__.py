"""A recording at its current point: its values, and its derivatives there.

Begin with `store` (the values), `subgraph` (the function between some slots) and `point` (its
derivatives, whose stages a `runner` hands to a back end). The rest, by job:

- `replay` brings values up to date, with a `progress` bar. `turns` lets threads share a store, and
  `constants` stores each plain array once.
- `periods` finds the repeats of a long recording, so that each is differentiated once.
- Built on a point: `jacobians/`, `checkpoints/`, `closure` (a recording inside an operation) and
  `scans` (a recorded `tapekit.scan`).
- Kinks and zeros: `split_abs`, and what replays `nearby` find: `steady_zeros`, `tie_sides` and
  `slivers/`.
- Blocks and types that are not tapekit's: `foreign`, `foreign_calls` and `foreign_vectors`.
  `clients/` guards against faults in those of Firedrake and DOLFINx.
"""
