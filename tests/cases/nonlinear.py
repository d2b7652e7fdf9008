import numpy as np
from checker import case, positive

import tapekit as tk
from tapekit.scipy import optimize

SOLVE = {"skip": "complex broadcast"}


def successful_root(a):
    found = optimize.root(lambda u: u**3 - a, np.ones(2), tol=1e-10)
    assert found.success
    return found.x


def falling_back(a):
    try:
        return np.linalg.cholesky(-np.diag(a))
    except np.linalg.LinAlgError:
        with np.errstate(invalid="raise"):
            return np.log(a)


CASES = [
    case(falling_back, positive((2,)), skip="complex 0-d empty"),
    case(successful_root, positive((2,)), plain=np.cbrt, skip="complex 0-d empty"),
    case(
        lambda a, b: tk.solve_nonlinear(lambda u: a * u**3 - b, np.ones(np.shape(a))),
        positive((3,)),
        positive((3,)),
        plain=lambda a, b: (b / a) ** (1 / 3),
        **SOLVE,
    ),
    case(
        lambda a: tk.solve_nonlinear(lambda u: np.exp(u) - a, 0 * a, warm_start=True),
        positive(),
        plain=np.log,
        **SOLVE,
    ),
]
