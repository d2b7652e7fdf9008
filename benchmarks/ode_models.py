"""Small systems whose rates are fitted, for tapekit, diffrax and CVODES."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from benchmarks.cases import jax_peer


@dataclass(frozen=True)
class Fit:
    """The sum of squares of the weighted outputs, by the logarithms of the rates."""

    slope: object
    first: list
    times: np.ndarray
    rates: list
    method: str
    solver: str
    """diffrax's."""
    rtol: float
    atol: float
    weights: object = 1.0

    @property
    def point(self):
        return np.log(self.rates)

    def scaled(self, factor):
        return replace(self, rtol=factor * self.rtol, atol=factor * self.atol)

    def model(self, lib, x):
        options = {"args": (lib.np.exp(x),), "rtol": self.rtol, "atol": self.atol}
        span = 0, self.times[-1]
        found = lib.integrate.solve_ivp(
            self.slope, span, self.first, self.method, self.times, **options
        )
        return lib.np.sum((found.y.T * self.weights) ** 2)

    def _in_diffrax(self, lib, x):
        import diffrax

        found = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, k: lib.np.stack(self.slope(t, y, k))),
            getattr(diffrax, self.solver)(),
            *(0.0, self.times[-1], None, lib.np.array(self.first), lib.np.exp(x)),
            saveat=diffrax.SaveAt(ts=self.times),
            stepsize_controller=diffrax.PIDController(self.rtol, self.atol),
        )
        return lib.np.sum((found.ys * self.weights) ** 2)

    def diffrax(self):
        return jax_peer(self._in_diffrax)

    def cvodes(self):
        """By forward sensitivities, which are its quicker way to three derivatives."""
        import casadi

        n, count = len(self.first), len(self.rates)
        y, k, x = casadi.SX.sym("y", n), casadi.SX.sym("k", count), casadi.MX.sym("x", count)
        system = {"x": y, "p": k, "ode": casadi.vertcat(*self.slope(0, y, k))}
        options = {"reltol": self.rtol, "abstol": self.atol}
        run = casadi.integrator("run", "cvodes", system, 0, self.times, options)
        states = run(x0=self.first, p=casadi.exp(x))["xf"]
        J = casadi.sumsqr(casadi.diag(self.weights * np.ones(n)) @ states)
        both = casadi.Function("both", [x], [J, casadi.jtimes(J, x, casadi.MX.eye(count))])
        return partial(_last_result, both)


def _last_result(function, point):
    return function(point)[-1].full().ravel()


def epidemic(t, y, k):
    infection = k[0] * y[0] * y[2]
    return [-infection, infection - k[1] * y[1], k[1] * y[1] - k[2] * y[2], k[2] * y[2]]


def kinetics(t, y, k):
    a, b, c = k[0] * y[0], k[1] * y[1] * y[2], k[2] * y[1] ** 2
    return [b - a, a - b - c, c]


DAYS, DECADES = np.arange(1.0, 160), np.logspace(-3, 4, 30)
FITS = {
    "seir": Fit(
        epidemic, [0.999, 0.001, 0, 0], DAYS, [0.5, 0.2, 0.1], "RK45", "Tsit5", 1e-8, 1e-10
    ),
    "robertson": Fit(
        *(kinetics, [1.0, 0, 0], DECADES, [0.04, 1e4, 3e7], "Radau", "Kvaerno5", 1e-6, 1e-10),
        weights=np.array([1, 1e4, 1]),
    ),
}
