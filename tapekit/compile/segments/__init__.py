"""Finds the code that a replay repeats.

`layout` divides the nodes, at the turns of loops that `rolling` finds. `families` groups equal
segments, `templates` makes the routines that a family shares, and `saving` chooses what its replay
leaves for the derivatives.
"""
