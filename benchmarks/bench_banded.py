"""A time loop whose solves share one banded matrix."""

import numpy as np
import scipy.linalg

from benchmarks.harness import Row, best_of, milliseconds
from benchmarks.recording import on_tapekit
from tapekit.scipy import linalg


def tridiagonal_steps(solve_banded, diffusivity):
    bands = np.stack([-diffusivity, 1 + 2 * diffusivity, -diffusivity])
    u = np.sin(np.linspace(0, 3, len(diffusivity)))
    for _ in range(500):
        u = solve_banded((1, 1), bands, u)
    return np.sum(u**2)


def rows():
    for n in (100, 10_000):
        at = np.linspace(1, 2, n)
        f = on_tapekit(lambda x: tridiagonal_steps(linalg.solve_banded, x), at)
        plain, both = best_of(
            lambda at=at: tridiagonal_steps(scipy.linalg.solve_banded, at),
            lambda f=f, at=at: (f(at), f.derivative()),
        )
        name = f"500 tridiagonal solves of {n:,}: replay and gradient"
        yield Row(name, both / plain, "× solve_banded", detail=milliseconds(plain=plain, both=both))
