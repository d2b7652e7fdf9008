"""Whole Hessians, and one functional inside another."""

from functools import partial

import numpy as np

import tapekit as tk
from benchmarks.cases import library
from benchmarks.explicit_models import burgers
from benchmarks.harness import Row, best_of, milliseconds


def rows():
    final_state, m = burgers()
    model = partial(final_state, library("plain"))
    state, misfit = tk.trace(model, m), tk.trace(lambda m: np.sum((model(m) - 1) ** 2), m)
    hessian, jacobian = best_of(partial(tk.hessian(misfit), m), partial(tk.jacobian(state), m))
    detail = milliseconds(Hessian=hessian, Jacobian=jacobian)
    work = "Burgers with 50 controls: `tk.hessian` of a misfit"
    yield Row(work, hessian / jacobian, "× the Jacobian of the state", 5, detail=detail)

    shifts = np.linspace(0, 0.1, 8)
    total = tk.trace(lambda m: sum(misfit(m + shift) for shift in shifts), m)
    nested, apart = best_of(
        lambda: (total(m), total.derivative()),
        lambda: [(misfit(m + shift), misfit.derivative()) for shift in shifts],
    )
    work = "That misfit called eight times by another functional: replay and gradient"
    detail = milliseconds(nested=nested, apart=apart)
    yield Row(work, nested / apart, "× eight calls and gradients", 1.5, detail=detail)
