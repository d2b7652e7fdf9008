"""Finds the code that a replay repeats.

`layout` divides the nodes, at the turns of loops that `rolling` finds. `families` groups equal
segments, and `specialising` tells a family's code from its data. `templates` makes the routines of
that code, for which `saving` chooses what the replay leaves to the derivatives.
"""
