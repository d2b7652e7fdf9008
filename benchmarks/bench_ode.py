"""Small ODEs against diffrax and CVODES, and 10,000 unknowns against SciPy's integrators.

The time to compile includes the first gradient, on either side.
"""

import os
from functools import partial
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import scipy.integrate
import scipy.sparse

from benchmarks import racing
from benchmarks.cases import library
from benchmarks.harness import Row, best_of, milliseconds, peak_bytes, seconds
from benchmarks.ode_models import FITS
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


def differences(fit, point):
    plain = partial(fit.model, library("plain"))
    return np.array([plain(point + h) - plain(point - h) for h in 1e-4 * np.eye(len(point))]) / 2e-4


def gradient_of(fit):
    """A function from the point to the gradient, and its functional."""
    f = on_tapekit(partial(fit.model, library("taped")), fit.point)
    return lambda point: (f(point), f.derivative())[1], f


def loosest(fit, error, most):
    """Of the tolerances that are a power of ten beside its own, the loosest that is so accurate."""
    return next(own for k in range(2, -5, -1) if error(own := fit.scaled(10.0**k)) <= most)


def small_rows(name, fit):
    """The peers run at the case's tolerances, and tapekit at the loosest ones at which its gradient
    is as accurate as the faster peer's. Against differences, it has the case's tolerances too."""
    exact = fit.scaled(1e-5).cvodes()(fit.point)

    def error(gradient):
        return np.linalg.norm(gradient - exact) / np.linalg.norm(exact)

    peers = {peer: racing.run_peer(getattr(fit, peer), fit.point) for peer in ("diffrax", "cvodes")}
    peer = min(peers, key=lambda peer: peers[peer].warm)
    most = error(peers[peer].result)
    matched = loosest(fit, lambda own: error(gradient_of(own)[0](fit.point)), most)
    ours, f = gradient_of(matched)
    with TemporaryDirectory() as empty, patch.dict(os.environ, TAPEKIT_CACHE_DIR=empty):
        compiling = seconds(lambda: (f.compile(), ours(fit.point)))
    warm, theirs = racing.warm(racing.moving(ours, fit.point)), peers[peer].warm
    detail = milliseconds(tapekit=warm, **{peer: run.warm for peer, run in peers.items()})
    detail += f"; errors {error(ours(fit.point)):.0e} at rtol {matched.rtol:.0e}, and {most:.0e}"
    work = f"`{name}`, compiled: value and gradient"
    yield Row(work, theirs / warm, f"× as fast as {peer}", at_least=2, detail=detail)
    theirs = peers["diffrax"].setup
    detail = milliseconds(tapekit=compiling, diffrax=theirs)
    yield Row(f"`{name}`: compiling", compiling / theirs, "× diffrax", 0.5, detail=detail)
    ours = gradient_of(fit)[0]
    assert error(ours(fit.point)) <= error(differences(fit, fit.point))
    both, plain = best_of(racing.moving(ours, fit.point), partial(differences, fit, fit.point))
    detail = milliseconds(tapekit=both, differences=plain)
    work = f"`{name}`, interpreted: value and gradient"
    yield Row(work, both / plain, "× central differences", 1, detail=detail)


def against_scipy(name, model, at, f, bound):
    plain, both = best_of(
        partial(model, scipy.integrate.solve_ivp, at),
        lambda: (f(at), f.derivative()),
        repeats=9 if "RK45" in name else 2,
    )
    detail = milliseconds(solve_ivp=plain, replay_and_gradient=both)
    return Row(f"{name}: replay and gradient", both / plain, "× solve_ivp", bound, detail=detail)


def rows():
    racing.start_compilers()
    for name, fit in FITS.items():
        yield from small_rows(name, fit)
    for name, (model, at) in MODELS.items():
        f = on_tapekit(partial(model, integrate.solve_ivp), at)
        np.testing.assert_allclose(f(at), model(scipy.integrate.solve_ivp, at), rtol=1e-4)
        yield against_scipy(name, model, at, f, 3)
        if "RK45" in name:
            yield against_scipy(f"{name}, compiled", model, at, f.compile(), 1)
    model, at = MODELS["reaction-diffusion, RK45"]
    for which, budget, bound in (("no budget", {}, None), ("a budget", {"memory": "12 MB"}, 12)):
        f = on_tapekit(partial(model, integrate.solve_ivp), at, **budget)
        peak = peak_bytes(lambda f=f: (f(at), f.derivative())) / 1e6
        yield Row(f"reaction-diffusion, RK45: peak memory with {which}", peak, "MB", bound)
