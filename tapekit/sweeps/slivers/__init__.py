"""Finds a path that holds only on a sliver around the point, and so has no useful derivative.

A test's *margin* is the difference of its two sides. It is judged beside its tangent along one
random direction, since a replay at a point nearby would also flip tests that hang on rounding.
`bands` finds tests that flip whichever way the point moves, `bisections` those that close in on a
threshold, and `search` runs the one sweep that both need, and only if either has a suspect.
"""
