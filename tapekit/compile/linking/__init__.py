"""Lays out whole sweeps ahead of time, so that running one takes next to no Python.

Begin at `machines`. The `linker` walks through a `program`, takes addresses from `memory`, and
notes in `scripts` the calls of kernels and of interpreted `stretches`. `scheduling` lets the
checkpoint executor lead that walk.
"""
