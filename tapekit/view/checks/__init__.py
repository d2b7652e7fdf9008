"""Finds the block that makes a derivative wrong, by testing each on its own.

Begin at `walk`, which runs each block in a `sandbox`. `replays` compares its outputs, and a `trial`
holds its derivatives against each other and against `differences`. `nonfinite` follows a NaN to
its origin, also in the `residuals` of solves that fail, and `ties` tries the other side of a
comparison. `zero_gradients` says where an adjoint dies, and `report` words the findings.
"""
