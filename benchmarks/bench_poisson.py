"""One sparse solve, against the plain model and against hand-written derivatives."""

import numpy as np

from benchmarks.harness import Row, best_of, milliseconds
from benchmarks.recording import on_tapekit
from benchmarks.workloads import poisson, poisson_by_hand
from tapekit.scipy import sparse


def rows():
    model, start = poisson()
    point, direction = start + 0.05 * np.cos(np.arange(start.size)), np.sin(np.arange(start.size))

    def record():
        f = on_tapekit(lambda m: model(m, sparse), start)
        f.derivative()
        return f

    # No other tape is alive yet, so each recording works out its patterns and ordering itself.
    plain, first = best_of(lambda: model(start), record)
    detail = milliseconds(tapekit=first, plain=plain)
    yield Row("poisson: recording and first gradient", first / plain, "× plain", 1.5, detail=detail)

    f = record()
    plain, taped, by_hand = best_of(
        lambda: model(point), lambda: (f(point), f.derivative()), lambda: poisson_by_hand(point)
    )
    detail = milliseconds(tapekit=taped, plain=plain)
    yield Row("poisson: replay and gradient", taped / plain, "× plain", 1.0, detail=detail)
    yield Row("poisson: value and gradient by hand", by_hand / plain, "× plain")

    action = poisson_by_hand(point)[2]
    np.testing.assert_allclose(f.hessian(direction), action(direction), atol=1e-12)
    plain, taped, by_hand = best_of(
        lambda: model(point), lambda: f.hessian(direction), lambda: action(direction)
    )
    detail = milliseconds(tapekit=taped, plain=plain)
    yield Row("poisson: each further Hessian action", taped / plain, "× plain", 0.1, detail=detail)
    yield Row("poisson: a Hessian action by hand", by_hand / plain, "× plain")
