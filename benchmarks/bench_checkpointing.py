"""`wave` with 5,000 steps and 30 snapshots."""

from checkpoint_schedules import MultistageCheckpointSchedule

from benchmarks import workloads
from benchmarks.harness import Row, best_of, milliseconds, peak_bytes
from benchmarks.recording import on_tapekit

STEPS = 5000


def rows():
    model, c = workloads.wave(n_steps=STEPS)
    list(MultistageCheckpointSchedule(4, 2, 0))  # With Numba installed, that package compiles.
    recorded = []

    def record_and_differentiate():
        schedule = MultistageCheckpointSchedule(STEPS, 30, 0)
        recorded.append(on_tapekit(model, c, with_steps=True, schedule=schedule))
        recorded[0].derivative()

    peak, allowed = peak_bytes(record_and_differentiate), 150 * c.nbytes + 40e3 * STEPS
    work = "`wave`, 5,000 steps, 30 snapshots"
    yield Row(
        f"{work}: peak memory of recording and gradient", peak / 1e6, "MB", round(allowed / 1e6)
    )
    (f,) = recorded
    plain, gradient, action = best_of(
        lambda: model(c), lambda: (f(c), f.derivative()), lambda: f.hessian(c), repeats=3
    )
    detail = milliseconds(tapekit=gradient, plain=plain)
    yield Row(f"{work}: replay and gradient", gradient / plain, "× plain", 9, detail=detail)
    detail = milliseconds(tapekit=action)
    yield Row(f"{work}: Hessian action", action / gradient, "× that", 3, detail=detail)
