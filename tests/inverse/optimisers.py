"""The methods that `minimize` is tested with."""

METHODS = (
    "L-BFGS-B",
    "BFGS",
    "CG",
    "Newton-CG",
    "trust-ncg",
    "trust-krylov",
    "trust-constr",
    "SLSQP",
)
