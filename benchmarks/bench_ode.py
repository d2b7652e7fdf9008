"""The method of lines with 10,000 unknowns, against SciPy's integrators on the plain model."""

from functools import partial

import numpy as np
import scipy.integrate
import scipy.sparse

from benchmarks.harness import Row, best_of, milliseconds, peak_bytes
from benchmarks.recording import on_tapekit
from tapekit.scipy import integrate

SIDE = 100
X, Y = np.meshgrid(*[np.linspace(0, 1, SIDE)] * 2)
BUMP = np.exp(-60 * ((X - 0.4) ** 2 + (Y - 0.5) ** 2)).ravel()
LINE = scipy.sparse.diags_array([1.0, -2, 1], offsets=[-1, 0, 1], shape=(SIDE, SIDE)) * SIDE**2
LAPLACIAN = scipy.sparse.kronsum(LINE, LINE, format="csr")
TOLERANCES = {"rtol": 1e-6, "atol": 1e-9}


def fisher(solve_ivp, rate, method, diffusivity):
    """A front that spreads on a square. The control is its rate of growth at each point."""

    def slope(t, u):
        return diffusivity * (LAPLACIAN @ u) + rate * u * (1 - u)

    options = {} if method == "RK45" else {"jac_sparsity": LAPLACIAN}
    times = np.linspace(0, 1, 6)
    u = solve_ivp(slope, (0, 1), BUMP, method, times, **TOLERANCES, **options).y
    return np.sum((u - BUMP[:, None]) ** 2)


def kdv(solve_ivp, u0):
    """Solitons on a periodic line, by central differences. The control is the first state."""

    def slope(t, u):
        flux = 3 * u**2 + 16 * (np.roll(u, 1) - 2 * u + np.roll(u, -1))
        return 2 * (np.roll(flux, 1) - np.roll(flux, -1))

    u = solve_ivp(slope, (0, 1), u0, "RK45", [0.5, 1], **TOLERANCES).y
    return np.sum((u - SOLITONS[:, None]) ** 2)


SOLITONS = 0.5 / np.cosh((np.arange(SIDE**2) % 200 - 100) / 8) ** 2
RATE = 5 + np.sin(5 * X * Y).ravel()
MODELS = {
    "reaction-diffusion, RK45": (lambda solve, x: fisher(solve, x, "RK45", 0.005), RATE),
    "KdV, RK45": (kdv, SOLITONS),
    "stiff reaction-diffusion, Radau": (lambda solve, x: fisher(solve, x, "Radau", 0.1), RATE),
    "stiff reaction-diffusion, BDF": (lambda solve, x: fisher(solve, x, "BDF", 0.1), RATE),
}


def rows():
    for name, (model, at) in MODELS.items():
        f = on_tapekit(partial(model, integrate.solve_ivp), at)
        np.testing.assert_allclose(f(at), model(scipy.integrate.solve_ivp, at), rtol=1e-4)
        plain, both = best_of(
            lambda model=model, at=at: model(scipy.integrate.solve_ivp, at),
            lambda f=f, at=at: (f(at), f.derivative()),
            repeats=15 if "RK45" in name else 3,
        )
        detail = milliseconds(solve_ivp=plain, replay_and_gradient=both)
        yield Row(f"{name}: replay and gradient", both / plain, "× solve_ivp", 5, detail=detail)
    model, at = MODELS["reaction-diffusion, RK45"]
    for which, budget, bound in (("no budget", {}, None), ("a budget", {"memory": "12 MB"}, 12)):
        f = on_tapekit(partial(model, integrate.solve_ivp), at, **budget)
        peak = peak_bytes(lambda f=f: (f(at), f.derivative())) / 1e6
        yield Row(f"reaction-diffusion, RK45: peak memory with {which}", peak, "MB", bound)
