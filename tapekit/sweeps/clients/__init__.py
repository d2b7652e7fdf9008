"""Keeps the blocks of Firedrake and DOLFINx from giving a wrong number without an error.

Begin with `guard`, which a path asks before it sweeps.

- It refuses what a block reads without declaring it. `reads` and `watching` find that while
  recording, and leave `notes`.
- It runs `trials` of the replay and the adjoint, on `twins` of the `samples` from each line of the
  user's code. `entries` gives them each value as a vector.
- `faults` mends or refuses known faults of particular blocks.
"""
