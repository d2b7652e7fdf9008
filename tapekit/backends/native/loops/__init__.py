"""Turns terms into the loop IR, which is independent of the target.

Begin at `routines`. `fusion` chooses which terms are stored and which share a loop, `ordering`
chooses the order of the axes, and `nests` builds each loop's body from `scalars`.
"""
