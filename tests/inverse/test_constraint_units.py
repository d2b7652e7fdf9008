"""A truss whose limits, in pascals and in metres, stand in one vector."""

import numpy as np
import pytest

import tapekit as tk

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

E, STRESS, LENGTHS = 2e11, 2e8, np.array([1.0, 2.0, 1.5, 1.0])
SHARES, FIRST = np.array([4.0, 1.0, 0.7, 0.5]), np.full(4, 1e-2)
"""The truss is statically determinate: each bar's force is its share of the load."""


def lightest(load, method, sag):
    def margins(areas):
        stresses = load * SHARES / areas
        return np.append(STRESS - stresses, sag - np.sum(stresses * SHARES**-0.5 * LENGTHS) / E)

    mass = tk.trace(lambda areas: 7850 * LENGTHS @ areas, FIRST)
    limits = {"type": "ineq", "fun": tk.trace(margins, FIRST)}
    best = tk.minimize(
        mass, method, bounds=[1e-5, 0.1], constraints=limits, options={"disp": False}
    )
    return 7850 * LENGTHS @ best


def closed_form(load, sag):
    """The first bar is at its stress, and the others share what is left of the sag."""
    left = sag - STRESS * SHARES[0] ** -0.5 * LENGTHS[0] / E
    others = load / E / left * (LENGTHS[1:] @ SHARES[1:] ** 0.25) ** 2
    return 7850 * (LENGTHS[0] * load * SHARES[0] / STRESS + others)


@pytest.mark.parametrize("method", ["L-BFGS-B", "SLSQP", "trust-constr", "MMA"])
def test_the_least_mass_and_its_slope(method):
    mass, slope = tk.value_and_grad(lightest)(1e5, method, 0.003)
    assert mass == pytest.approx(closed_form(1e5, 0.003), rel=1e-6)
    assert slope == pytest.approx(closed_form(1.0, 0.003), rel=1e-6)


@pytest.mark.parametrize("method", ["SLSQP", "trust-constr"])
def test_an_optimiser_reaches_its_constraint_without_newton_steps(method):
    assert lightest(1e5, method, 0.003) == pytest.approx(closed_form(1e5, 0.003), rel=1e-6)
