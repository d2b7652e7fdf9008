"""Sweeps in bounded memory: time steps are computed again from snapshots, as a schedule says.

`checkpointing` is the way in. A `timeline` cuts the graph into steps, which a `stepper` runs one at
a time, in the order that the `executor` reads from `schedules`. `runner` has the derivatives.
"""
