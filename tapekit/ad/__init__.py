"""Derivatives, as transforms from one `Function` to another.

Begin with `jvp`, which linearises, and `transpose`. A gradient is the one after the other, and each
further order is one more JVP. `stages` composes them into what a back end runs.

- `checkpointing` repeats parts of a gradient, as one of the `schedules` says, and `disk` holds its
  snapshots.
- `scans` has both rules for a loop, and `snapshots` checkpoints one whose steps are no nodes.
- `variants` gives some nodes of a function a further operand: a seed, the side of a tie, or zeros.
- `masking` and `sparsity` run a derivative on other values than arrays, and `batches` chooses how
  many directions one run takes.
- `showing` hands each result to a reader as soon as it is complete, for pictures.
"""
