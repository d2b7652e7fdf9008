"""Turns terms into loops, without knowing a target.

Begin at `routines`. `fusion` chooses what is stored and what shares a loop, `ordering` the order of
the axes, and `nests` builds each loop's body from `scalars`.
"""
