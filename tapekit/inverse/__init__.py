"""What is done with a functional: finding the optimum, and its error bars.

`minimize` begins in `optimum.py`. A `statement` turns its arguments into a `problem`, and a `run`
repeats a `descent` by one of the `methods`, such as `mma` or `fitting`, until that has converged.
`recording` then puts the optimum on the tape, with derivatives from the `optimality` conditions.

`laplace` is in `posterior.py`, and makes a `gaussian` from a `spectrum`. Both work in the
coordinates of a `metric`, which comes from one of the user's `matrices`.
"""
