"""What is done with a functional: finding the optimum, and its error bars.

`minimize` begins in `optimum.py`: it states a `problem`, and a `descent` runs one of SciPy's
`methods` on it. `laplace` is in `posterior.py`. Both work in the coordinates of a `metric`.
"""
