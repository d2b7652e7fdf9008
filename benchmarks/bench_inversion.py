"""What optimisers ask of a model, and the cost of an optimum's derivative and of its error bars."""

import numpy as np

import tapekit as tk
from benchmarks.harness import Row, milliseconds, seconds
from benchmarks.inverse_models import QUIET, Aquifer, solves_for_a_design


def fit(residuals, prior):
    return tk.minimize(residuals, "Gauss-Newton", prior_precision=prior, options=QUIET)


def hessian_actions(n):
    model = Aquifer(n)
    residuals, counts = model.residuals()
    fit(residuals, tk.bilaplacian(model.A, model.M))
    return counts["actions"]


def costs(n):
    """Seconds for an inversion, for its gradient by the prior's weight, and for its posterior."""
    model = Aquifer(n)
    prior, (residuals, _) = tk.bilaplacian(model.A, model.M), model.residuals()
    inversion = seconds(lambda: fit(residuals, prior))
    posterior = seconds(lambda: tk.laplace(residuals, prior))

    def error(weight):
        best = fit(
            model.residuals()[0],
            tk.bilaplacian(model.A, tk.scipy.sparse.csr_array(model.M) / weight),
        )
        return np.mean((best - model.truth) ** 2)

    return inversion, seconds(tk.trace(error, 1.0).derivative), posterior


def rows():
    coarse, fine = hessian_actions(33), hessian_actions(129)
    yield Row(
        "Gauss-Newton under a bi-Laplacian prior: Hessian actions on 129²",
        fine / coarse,
        "× those on 33²",
        1.3,
        detail=f"{fine} and {coarse}",
    )
    inversion, gradient, posterior = costs(65)
    for work, time in ("gradient of the optimum by a weight", gradient), ("laplace", posterior):
        detail = milliseconds(this=time, inversion=inversion)
        yield Row(f"the same on 65²: {work}", time / inversion, "× the inversion", detail=detail)
    default, moving = solves_for_a_design((20, 6, 8))
    yield Row(
        "topology optimisation on 960 hexahedra: solves of MMA to an equal design",
        moving / default,
        "× those of L-BFGS-B",
        detail=f"{moving} and {default}",
    )
