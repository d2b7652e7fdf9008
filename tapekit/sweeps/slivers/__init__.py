"""Finds a path that holds only on a sliver around the point, and so has no useful derivative.

A test's *margin* is the difference of its two sides. It is compared with its tangent along one
random direction, since a replay at a point nearby would also flip tests that hang on rounding.

Begin with `search`, which collects suspects and runs the sweeps that judge them.

- `bands` finds tests that flip whichever way the point moves.
- `bisections` finds tests that close in on a threshold.
- `tolerances` judges tests of norms by differences, since a norm has no tangent at zero.
- `passes` excuses a loop that has converged all the same.
- `margins` has what they share.
"""
