"""What cannot matter spoils no derivative, whichever way that derivative is taken."""

import numpy as np
import pytest
from checkpoint_schedules import Revolve
from numpy.testing import assert_allclose

import tapekit as tk

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BED = np.linspace(0, 1, 6)
WET, DRY = np.full(6, 1.5), np.array([0.9, 0.7, 0.5, 0.3, 0.2, 0.1])


def positive_part(x):
    """Unlike `np.maximum`, it does not show that its zeros stay zero."""
    return (x + np.abs(x)) / 2


def flood(level, steps=iter, wet=positive_part):
    for _ in steps(range(4)):
        flow = np.sqrt(wet(level - BED))
        level = level + 0.02 * (np.roll(flow, 1) - flow) + 0.01 * np.cos(3 * BED) * level
    return level


def flood_by_maximum(level, steps=iter):
    return flood(level, steps, lambda depth: np.maximum(depth, 0))


def switched_off(level, steps=iter):
    for _ in steps(range(4)):
        level = level + 0.1 * (BED < 0.5) * np.sqrt(level * (BED < 0.5))
    return level


def differences(function, point, step=1e-6):
    columns = [function(point + step * v) - function(point - step * v) for v in np.eye(len(point))]
    return np.transpose(columns) / (2 * step)


def record(model, point, checkpointed=False):
    with tk.push_tape() as tape:
        if checkpointed:
            tape.enable_checkpointing(Revolve(4, 2))
        x = tk.array(point)
        return tk.ReducedFunctional(model(x, tape.timestepper), tk.Control(x))


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("model", [flood, flood_by_maximum, switched_off])
def test_every_sweep_agrees_with_differences(model, checkpointed):
    f, v = record(model, WET, checkpointed), np.cos(np.arange(6))
    for point in (DRY, DRY[::-1] + 0.06):
        f(point)
        jacobian = differences(model, point)
        assert_allclose(f.jacobian(), jacobian, atol=1e-7)
        assert_allclose(f.jacobian(sparse=True).toarray(), jacobian, atol=1e-7)
        assert_allclose(f.derivative(v), v @ jacobian, atol=1e-7)
        ahead, behind = (differences(model, point + h * v, 1e-5) for h in (1e-4, -1e-4))
        assert_allclose(f.hessian(v), v @ (ahead - behind) / 2e-4, atol=1e-4)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_true_nan_stays_and_spoils_only_its_own_entries(checkpointed):
    def model(x, steps):
        for _ in steps(range(4)):
            x = np.sqrt(np.maximum(x, 0)) ** 2
        return x

    f = record(model, [0.0, 2.0, -1.0], checkpointed)
    assert_allclose(f.derivative(), [np.nan, 1, 0])
    assert_allclose(f.jacobian(sparse=True).toarray(), np.diag([np.nan, 1, 0]))


def test_each_point_of_a_residual_has_its_own_dry_ground():
    with tk.push_tape():
        p = tk.array([-1.0, 2.0])
        u = tk.solve_nonlinear(lambda u: u + np.sqrt(positive_part(u)) ** 4 - p, np.ones(2))
    f = tk.ReducedFunctional(u, tk.Control(p))
    assert_allclose(f.derivative(), [1, 1 / 3])
    assert_allclose(f([6.0, -3.0]), [2, -3])
    assert_allclose(f.derivative(), [1 / 5, 1])


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_solve_on_the_way_is_handed_no_nan(checkpointed):
    def model(level, steps=iter):
        for _ in steps(range(4)):
            matrix = np.diag(1 + 0.01 * level**2) + 0.01
            level = np.linalg.solve(matrix, np.where(level > 0.4, np.sqrt(level - 0.4), level))
        return level

    point, v = np.array([0.1, 0.9, 2.0]), np.array([1.0, -2.0, 0.5])
    f, jacobian = record(model, point, checkpointed), differences(model, point)
    assert_allclose(f.tlm(v), jacobian @ v, atol=1e-6)
    assert_allclose(f.derivative(v), v @ jacobian, atol=1e-6)
    assert_allclose(f.jacobian(sparse=True).toarray(), jacobian, atol=1e-6)
    ahead, behind = (differences(model, point + h * v, 1e-5) for h in (1e-5, -1e-5))
    assert_allclose(f.hessian(v), v @ (ahead - behind) / 2e-5, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("y", [0.0, 1.3])
@pytest.mark.parametrize("root", [np.sqrt, lambda z: z**1.5, lambda z: np.hypot(z, z)])
def test_a_steady_zero_spoils_no_order(root, y):
    def derivative(y):
        return y**4 + root(y - y)

    for expected in (4 * y**3, 12 * y**2, 24 * y, 24):
        derivative = tk.grad(derivative)
        assert_allclose(derivative(y), expected)
