"""Finds a path that holds only on a sliver around the point, and so has no useful derivative.

A test's *margin* is the difference of its two sides. It is judged beside its tangent along one
random direction, since a replay at a point nearby would also flip tests that hang on rounding.
`bands` finds tests that flip whichever way the point moves, and `bisections` those that close in on
a threshold. A norm has no tangent at zero, so `tolerances` judges those by differences. `passes`
excuses a loop that has converged all the same. `search` runs what a suspect needs.
"""
