"""What the workers of the tests import."""

import pickle

import numpy as np

import tapekit as tk

SLOPE = 1.0
SETTINGS = {"slope": 1.0}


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
    return SETTINGS["slope"] * (x**2 if x > 0 else -x)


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
