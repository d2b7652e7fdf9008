"""SciPy's `ode`, against the closed form of a decay."""

import numpy as np
import pytest
import scipy.integrate

import tapekit as tk
from tapekit.scipy.integrate import ode


def decayed(solver, start, name="dopri5", times=(0.0, 0.5, 1.0)):
    solver.set_initial_value(start, 0.0).set_integrator(name, rtol=1e-11, atol=1e-13)
    states = [solver.integrate(t) for t in times]
    assert solver.successful() and solver.t == times[-1]
    return states[-1][0]


@pytest.mark.parametrize("name", ["dopri5", "dop853", "vode", "lsoda"])
@pytest.mark.parametrize(
    "model",
    [
        lambda k, name: decayed(ode(lambda t, y: -k * y), [1.0], name),
        lambda k, name: decayed(ode(lambda t, y, k: [-k * y[0]]).set_f_params(k), 1, name),
        lambda k, name: decayed(ode(lambda t, y: 0 * y), np.exp(-k), name),
        lambda k, name: decayed(ode(lambda t, y: -y), 1, name, [k / 2, k]),
    ],
)
def test_to_second_order(model, name):
    with tk.push_tape():
        k = tk.array(0.5)
        f = tk.ReducedFunctional(model(k, name), tk.Control(k))
    found = [float(x) for x in (f(0.8), f.derivative(), f.hessian(1.0))]
    assert found == pytest.approx(np.exp(-0.8) * np.array([1, -1, 1]), rel=1e-7)


def test_with_nothing_taped_it_is_scipys():
    with tk.push_tape():
        ours, own = (
            decayed(kind(lambda t, y: -y), 1, times=[1.0]) for kind in (ode, scipy.integrate.ode)
        )
    assert ours == own


def test_single_steps_are_refused():
    with tk.push_tape(), pytest.raises(tk.TapeError, match="step, relax or set_solout"):
        ode(lambda t, y: -y).set_initial_value(tk.array(1.0)).integrate(1.0, step=True)
