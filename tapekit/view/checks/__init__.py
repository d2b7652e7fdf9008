"""Finds the block that makes a derivative wrong, by testing each on its own.

Begin with `walk`, which runs each block in a `sandbox`. `replays` compares its outputs, and a
`trial` compares its derivatives with each other and with `differences`.

`nonfinite` follows a NaN to its origin, also in `scans` and in the `residuals` of solves that fail.
`ties` tries the other side of a tie. `zero_gradients` says where an adjoint dies, and `report`
words the findings.
"""
