"""Random time-dependent models, schedules and orders of calls, against no checkpointing."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_checkpointing import SCHEDULES, sine

import tapekit as tk

SIZE = 4


def record(seed, checkpointing):
    """Multi-step schemes, delays, controls for each step, misfits along the way, sub-tapes,
    writes, foreign blocks, and work before and after the loop."""
    rng = np.random.default_rng(seed)
    n = int(rng.integers(2, 16))
    with tk.push_tape() as tape:
        checkpointing(tape, n)
        x, rate = tk.array(rng.random(SIZE)), tk.AdjFloat(0.3)
        forcing = [tk.array(rng.random(SIZE)) for _ in range(n)]
        k = np.exp(0.2 * x) * rate
        history, traces, misfit, inner = [x * k, np.cos(x)], [], 0.0, None
        for i in tape.timestepper(range(n)):
            u, delayed = history[-1], history[int(rng.integers(len(history)))]
            with tk.record_tape_block(f"step {i}"):
                match rng.integers(6):
                    case 0:
                        new = np.sin(u) * k + 0.5 * history[-2]
                    case 1:
                        new = np.tanh(u * delayed) + forcing[i]
                    case 2:
                        new = np.zeros_like(x)
                        new[1:] = u[:-1] * u[1:] / (1 + u[1:] ** 2)
                        new[0] += delayed[-1] * rate
                    case 3:
                        new = sine(u) * forcing[i]
                    case 4:
                        new = np.where(u > 0.4, np.exp(-u), delayed) + rng.random(SIZE)
                    case 5:
                        new = u
            history.append(new)
            traces.append(new[:2] * 2)
            if rng.random() < 0.5:
                misfit = misfit + np.sum((new - 0.5) ** 2)
            if i == n // 2:
                early, history[-1] = np.sum(new * x), new * 1.1
                inner = tk.Control(history[-1])
        J = misfit + np.sum(np.stack(traces) ** 2) + np.sum(history[-1] * k)
        field = np.sin(history[-1])
    controls = [tk.Control(value) for value in (x, rate, *forcing)]
    return [
        tk.ReducedFunctional(J, controls),
        tk.ReducedFunctional([field, early], controls[:2]),
        tk.ReducedFunctional(early, controls[:1]),
        tk.ReducedFunctional(J, [inner, controls[0]]),
    ]


def flat(result):
    if isinstance(result, list):
        return np.concatenate([flat(part) for part in result])
    return np.ravel(result.toarray() if hasattr(result, "toarray") else np.array(result))


@pytest.mark.parametrize("seed", range(44))
def test_equals_the_results_without_checkpointing(seed):
    def checkpointing(tape, n):
        schedules = list(SCHEDULES.values())
        if (choice := seed % (len(schedules) + 1)) < len(schedules):
            tape.enable_checkpointing(schedules[choice](n))
        else:
            tape.enable_checkpointing(memory="20 kB")

    bounded, whole = record(seed, checkpointing), record(seed, lambda tape, n: None)
    rng = np.random.default_rng(seed)
    for _ in range(14):
        i = rng.integers(len(whole))
        point = [rng.random(np.shape(control.control)) for control in whole[i].controls]
        name, arguments = [
            ("__call__", [point]),
            ("__call__", [point]),
            ("derivative", []),
            ("derivative", [2.0]),
            ("tlm", [point]),
            ("hessian", [point]),
            ("jacobian", []),
            ("jacobian", [True]),
        ][rng.integers(8)]
        found, expected = (flat(getattr(f[i], name)(*arguments)) for f in (bounded, whole))
        assert_allclose(found, expected, rtol=1e-12, atol=1e-14, equal_nan=False, err_msg=name)
