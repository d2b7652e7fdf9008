import numpy as np
from checker import case

from tapekit.scipy import integrate

# Steps of one size, so that differences of plain runs are smooth.
FIXED = {"first_step": 0.125, "max_step": 0.125, "rtol": 1e-2, "atol": 1e-2}


def two_steps(y0, p):
    def slope(t, y):
        return np.sin(p * y[::-1] + t) / 4 - y / 3

    return integrate.solve_ivp(slope, (0, 0.25), y0, t_eval=[0, 0.1, 0.25], **FIXED).y


def sums(y, x):
    cumulative = integrate.cumulative_trapezoid
    return integrate.trapezoid(y, x), cumulative(y, x, initial=0), cumulative(y, dx=0.3, axis=0)


CASES = [
    case(two_steps, (2,), (), skip="0-d empty broadcast narrow"),
    case(sums, (2, 3), (3,)),
]
