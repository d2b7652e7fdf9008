"""What the tests of nonlinear solves and of finite elements ask of a recorded model."""

import numpy as np

import tapekit as tk


def recorded(model, *points):
    with tk.push_tape():
        inputs = [tk.array(point) for point in points]
        controls = [tk.Control(x) for x in inputs]
        output = model(*inputs)
    return tk.ReducedFunctional(output, controls if len(points) > 1 else controls[0])


def check_model(model, plain, point, step=0.05, rtol=1e-9):
    """Away from the recorded point, the value is that of `plain`, and the Taylor remainders of
    `plain` fall at rates 2 and 3."""
    rng, point = np.random.default_rng(1), np.asarray(point, float)
    f = recorded(model, point)
    np.testing.assert_allclose(f.functional.value, plain(point), rtol=rtol)
    point = point + step * rng.uniform(-1, 1, point.shape)
    direction = step * rng.uniform(0, 1, point.shape)
    value = plain(point)
    np.testing.assert_allclose(f(point), value, rtol=rtol)
    slope, bend = np.vdot(f.derivative(), direction), np.vdot(f.hessian(direction), direction)
    np.testing.assert_allclose(f.tlm(direction), slope, rtol=1e-8)
    sizes = np.array([1 / 4, 1 / 16])
    first = np.array([plain(point + h * direction) - value - h * slope for h in sizes])
    second = first - sizes**2 * bend / 2
    rates = [np.log(abs(left[0] / left[1])) / np.log(4) for left in (first, second)]
    assert abs(rates[0] - 2) < 0.1 and abs(rates[1] - 3) < 0.15, (rates, first, second)
    return f


def newton(residual, jacobian, u):
    from scipy.sparse.linalg import spsolve

    for _ in range(30):
        step = spsolve(jacobian(u).tocsc(), residual(u))
        u = u - step
        if np.abs(step).max() < 1e-11:
            return u
    raise AssertionError("The reference did not converge.")
