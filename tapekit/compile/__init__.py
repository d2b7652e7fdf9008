"""Turns the repeated parts of a recording into machine code.

`rolling` cuts the nodes into segments, and segments of one structure share a `template`. Its
operations are translated into `terms`, which `calculus` differentiates and `fusion` groups into
`loops`. `printing` writes those as Numba source. `linking` then lays out each whole sweep as a
list of kernel calls on fixed addresses, which the `driver` runs.
"""
