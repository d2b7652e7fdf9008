"""Whole Jacobians, from the other sweeps.

`dense` and `sparse` serve a functional. `repeated` serves Newton's method and implicit
integrators, which need a sparse one at many points; it draws on `colouring` and `cellwise`.
"""
