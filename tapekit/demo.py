"""Recovers a conductivity field from noisy measurements, with gradients and Hessian actions."""

from __future__ import annotations

import io
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import tapekit as tk
from tapekit.console import printable
from tapekit.scipy import sparse

NOISE = 0.01
SMOOTHING_LENGTH = 0.07
PRIOR_SPREAD = 0.15


class Survey:
    """-div(k grad u) = source on the unit square, with u = 0 around it, for nine sources.

    Sensors on a lattice read each u. The unknown is log k at the n by n inner points of a grid.
    """

    def __init__(self, n: int) -> None:
        self.n = n
        axis = np.arange(1, n + 1) / (n + 1)
        self.x, self.y = (coordinate.ravel() for coordinate in np.meshgrid(axis, axis))
        step = sparse.diags_array([1.0, -1.0], offsets=[0, -1], shape=(n + 1, n))
        same = sparse.eye_array(n)
        differences = sparse.vstack([sparse.kron(step, same), sparse.kron(same, step)]).tocsr()
        self.gradient = (n + 1) * differences
        self.to_edges = sparse.diags_array(1 / abs(differences).sum(axis=1)) @ abs(differences)
        inner = self.gradient[np.diff(differences.indptr) == 2]
        smoother = sparse.eye_array(n * n) + SMOOTHING_LENGTH**2 * inner.T @ inner
        self.smooth = sparse.linalg.factorized(smoother)
        spots = 0.2, 0.5, 0.8
        self.sources = np.stack([self.bump(x, y, 0.04) for x in spots for y in spots], axis=1)
        lattice = np.linspace(2, n - 3, 12).round().astype(int)
        self.sensors = np.add.outer(n * lattice, lattice).ravel()

    def bump(self, x: float, y: float, width: float) -> Any:
        return np.exp(-((self.x - x) ** 2 + (self.y - y) ** 2) / (2 * width**2))

    def true_field(self) -> Any:
        return (
            1.2 * self.bump(0.32, 0.66, 0.11)
            - 1.1 * self.bump(0.68, 0.36, 0.12)
            + 0.6 * self.bump(0.72, 0.76, 0.08)
        )

    def field(self, weights: Any) -> Any:
        """A smooth log k. Weights of unit variance give fields that are plausible."""
        return self.smooth(self.smooth(PRIOR_SPREAD * self.n * weights))

    def matrix(self, log_k: Any) -> Any:
        return self.gradient.T @ sparse.diags_array(np.exp(self.to_edges @ log_k)) @ self.gradient

    def readings(self, matrix: Any) -> Any:
        return sparse.linalg.spsolve(matrix.tocsc(), self.sources)[self.sensors]


def record(survey: Survey, data: Any) -> tk.ReducedFunctional:
    """The negative log-posterior, for each measurement."""
    with tk.push_tape() as tape:
        weights = tk.array(np.zeros(survey.n**2), name="weights")
        with tape.name_scope("field"):
            log_k = survey.field(weights)
        with tk.record_tape_block(name="poisson"):
            with tape.name_scope("assemble"):
                matrix = survey.matrix(log_k)
            with tape.name_scope("solve"):
                readings = survey.readings(matrix)
        with tape.name_scope("misfit"):
            misfit = np.sum(((readings - data) / (NOISE * data)) ** 2)
        with tape.name_scope("prior"):
            cost = 0.5 * (misfit + np.sum(weights**2)) / data.size
    return tk.ReducedFunctional(cost, tk.Control(weights))


def taylor_rates(f: tk.ReducedFunctional, point: Any, direction: Any) -> tuple[float, float]:
    with redirect_stdout(io.StringIO()):
        first = tk.taylor_test(f, point, direction)
        curvature = direction @ f.hessian(direction)
        return first, tk.taylor_test(f, point, direction, Hm=curvature)


def recover(f: tk.ReducedFunctional) -> Any:
    """Newton's method in a trust region, which needs only the Hessian's action."""
    steps = count(1)

    def report(intermediate_result: Any) -> None:
        print(f"{next(steps):6d} {intermediate_result.fun:10.4f}", flush=True)

    print(f"{'step':>6} {'cost':>10}")
    return tk.minimize(f, "trust-ncg", tol=1e-5, options={"disp": False}, callback=report)


def draw(survey: Survey, true: Any, recovered: Any, path: Path) -> None:
    figure = Figure(figsize=(9.5, 4.3), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    largest = np.abs(true).max()
    for panel, field, title in zip(panels, (true, recovered), ("True", "Recovered")):
        image = panel.imshow(
            field.reshape(survey.n, survey.n),
            origin="lower",
            extent=(0, 1, 0, 1),
            cmap="RdBu_r",
            vmin=-largest,
            vmax=largest,
            interpolation="bilinear",
        )
        panel.set(title=title, xlabel="x")
    panels[0].set(ylabel="y")
    panels[1].plot(survey.x[survey.sensors], survey.y[survey.sensors], "k.", ms=2, label="sensors")
    panels[1].legend(loc="lower left", fontsize="small")
    figure.colorbar(image, ax=panels, label="log conductivity")
    figure.savefig(path, dpi=130)


def run(output: Path, n: int = 48) -> None:
    """Writes a picture of the fields, and a TensorBoard log, under `output`."""
    output.mkdir(parents=True, exist_ok=True)
    survey, rng = Survey(n), np.random.default_rng(0)
    true = survey.true_field()
    exact = survey.readings(survey.matrix(true))
    data = exact * (1 + NOISE * rng.standard_normal(exact.shape))
    print(
        f"Recovering {n * n} conductivities from {data.size} measurements with {NOISE:.0%} noise."
    )

    f, start = record(survey, data), np.zeros(n * n)
    first, second = taylor_rates(f, start, rng.standard_normal(n * n))
    print(f"Taylor rates: {first:.2f} with the gradient, {second:.2f} with the Hessian.\n")

    recovered = survey.field(recover(f))
    error = np.linalg.norm(recovered - true) / np.linalg.norm(true)
    print(f"\nThe recovered field is within {error:.1%} of the true one.")
    draw(survey, true, recovered, output / "fields.png")
    print(printable(f"Picture: {output / 'fields.png'}"))
    f.visualise(output / "log")
