"""What the workers of the tests import."""

import os
import pickle
import tempfile

import numpy as np

import tapekit as tk

SLOPE = 1.0
SETTINGS = {"slope": 1.0}
LOAD, WORK, CALLS, LAST = np.ones(2), np.zeros(2), [0], {}
FOLDER = os.path.join(tempfile.gettempdir(), str(os.getpid()))


def shot(f, m, data):
    return f([m, data]), f.derivative()[0]


def evaluated(pickled, point):
    """The value, the gradient and a Hessian action, or the text of an error."""
    try:
        f = pickle.loads(pickled)
        return f(point), f.derivative(), f.hessian(np.ones_like(point))
    except tk.TapeError as error:
        return str(error)


def quartic(x):
    return np.sum(x**4)


def kinked(x):
    return x**2 if x > 0 else -SLOPE * x**3


def configured(x):
    return float(os.environ.get("SHOTS_SLOPE", "1")) * (x**2 if x > 0 else -x)


def _slope():
    return SETTINGS["slope"]


sloped = tk.primitive(
    lambda x: SLOPE * LOAD[0] * x,
    vjp=lambda g, y, x: _slope() * g,
    jvp=lambda t, y, x: t,
    hvp=lambda g, t, y, x: 0,
)


def _in_a_work_array(x):
    assert FOLDER
    CALLS[0] += 1
    np.multiply(x, LOAD, out=WORK)
    LAST["x"] = x
    return WORK[0] ** 2


untidy = tk.primitive(
    _in_a_work_array,
    vjp=lambda g, y, x: 2 * LAST["x"] * g,
    jvp=lambda t, y, x: 2 * x * t,
    hvp=lambda g, t, y, x: 2 * g * t,
)


@tk.primitive(vjp=lambda g, y, x: 3 * x**2 * g, jvp=lambda t, y, x: 3 * x**2 * t)
def cube(x):
    return x**3


sine = tk.primitive(
    lambda x: np.sin(x),
    vjp=lambda g, y, x: np.cos(x) * g,
    jvp=lambda t, y, x: np.cos(x) * t,
    hvp=lambda g, t, y, x: -y * g * t,
)


class Dense:
    def setup(self, matrix):
        return Inverse(np.linalg.inv(matrix.toarray()))


class Inverse:
    def __init__(self, inverse):
        self.solve, self.solve_transposed = inverse.dot, inverse.T.dot


class Inversion:
    """It refers to its functional, whose function and callback refer to it."""

    def __init__(self):
        self.values, self.power = [], 3
        self.f = tk.trace(self.model, 2.0, eval_cb_post=self.note)

    def model(self, x):
        return x**self.power if x > 0 else -self.power * x

    def note(self, value, point):
        self.values.append(value)
