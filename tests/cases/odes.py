import numpy as np
from checker import case

from tapekit.scipy import integrate

# Steps of one size, so that differences of plain runs are smooth.
FIXED = {"first_step": 0.125, "max_step": 0.125, "rtol": 1e-2, "atol": 1e-2}


def two_steps(y0, p):
    def slope(t, y):
        return np.sin(p * y[::-1] + t) / 4 - y / 3

    return integrate.solve_ivp(slope, (0, 0.25), y0, t_eval=[0, 0.1, 0.25], **FIXED).y


def until_an_event(y0, p):
    def level(t, y):
        return t + np.sin(y[0]) / 40 - 0.19

    level.terminal, options = True, FIXED | {"events": level}
    found = integrate.solve_ivp(lambda t, y: np.sin(p * y) / 9, (0, 1), y0, **options)
    return found.y[:, -1], found.t_events[0], found.y_events[0]


def area(y0):
    found = integrate.solve_ivp(lambda t, y: np.sin(y) / 4, (0, 0.25), y0, **FIXED)
    return np.trapezoid(found.y, found.t)


def with_a_shortcut(y0):
    def slope(t, y):  # The last entry rests at zero, whatever y0 is.
        return np.sin(y) / 4 if y[-1] == 0 else -y

    return integrate.solve_ivp(slope, (0, 0.25), np.append(y0, 0), **FIXED).y[:, -1]


def sums(y, x):
    cumulative = integrate.cumulative_trapezoid
    return integrate.trapezoid(y, x), cumulative(y, x, initial=0), cumulative(y, dx=0.3, axis=0)


CASES = [
    case(two_steps, (2,), (), skip="0-d empty broadcast narrow"),
    case(until_an_event, (2,), (), skip="0-d empty broadcast narrow complex"),
    case(area, (2,), skip="0-d empty broadcast narrow complex"),
    case(with_a_shortcut, (2,), skip="0-d empty broadcast narrow complex"),
    case(sums, (2, 3), (3,)),
]
