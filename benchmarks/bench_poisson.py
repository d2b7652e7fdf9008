"""One sparse solve, against the plain model and against hand-written derivatives."""

import numpy as np

from benchmarks.bench_direct import has_extra, without_extra
from benchmarks.harness import Row, best_of, milliseconds
from benchmarks.recording import on_tapekit
from benchmarks.workloads import poisson, poisson_by_hand
from tapekit.scipy import sparse


def rows():
    with without_extra():
        yield from measured("poisson", 1.0)
    if has_extra():
        yield from measured("poisson, with the extra", 0.3, with_references=False)


def measured(name, replay_target, with_references=True):
    model, start = poisson()
    point, direction = start + 0.05 * np.cos(np.arange(start.size)), np.sin(np.arange(start.size))

    def record():
        f = on_tapekit(lambda m: model(m, sparse), start)
        f.derivative()
        return f

    # No other tape is alive yet, so each recording works out its patterns and ordering itself.
    plain, first = best_of(lambda: model(start), record)
    detail = milliseconds(tapekit=first, plain=plain)
    yield Row(f"{name}: recording and first gradient", first / plain, "× plain", 1.5, detail=detail)

    f = record()
    plain, taped, by_hand = best_of(
        lambda: model(point), lambda: (f(point), f.derivative()), lambda: poisson_by_hand(point)
    )
    detail = milliseconds(tapekit=taped, plain=plain)
    yield Row(
        f"{name}: replay and gradient", taped / plain, "× plain", replay_target, detail=detail
    )
    if with_references:
        yield Row(f"{name}: value and gradient by hand", by_hand / plain, "× plain")

    action = poisson_by_hand(point)[2]
    np.testing.assert_allclose(f.hessian(direction), action(direction), atol=1e-12)
    plain, taped, by_hand = best_of(
        lambda: model(point), lambda: f.hessian(direction), lambda: action(direction)
    )
    detail = milliseconds(tapekit=taped, plain=plain)
    yield Row(f"{name}: each further Hessian action", taped / plain, "× plain", 0.1, detail=detail)
    if with_references:
        yield Row(f"{name}: a Hessian action by hand", by_hand / plain, "× plain")
