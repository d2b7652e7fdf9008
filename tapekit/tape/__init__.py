"""The tape, its blocks and sub-tapes, and functionals on it.

Begin with `tape` and `functional`, which users see. A tape's `recorder` turns its blocks into a
graph, `variables` tie pyadjoint's block variables to the store, and a `path` is the part of the
graph that a call replays or differentiates.
"""
