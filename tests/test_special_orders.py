"""Special functions at orders and parameters that the generic cases miss."""

import numpy as np
import pytest
import scipy.special

import tapekit as tk


@pytest.mark.filterwarnings("ignore:floating point number truncated")
@pytest.mark.parametrize("function", [scipy.special.yn, scipy.special.kn])
def test_a_fractional_order_is_cut_down_in_the_derivatives_too(function):
    f = tk.trace(lambda x: function(1.5, x), 2.0)
    below, at, above = function(1, 2.0 + 1e-4 * np.arange(-1, 2))
    assert f.derivative() == pytest.approx((above - below) / 2e-4)
    assert f.hessian(1.0) == pytest.approx((above - 2 * at + below) / 1e-8, rel=1e-5)


def test_a_huber_loss_without_a_quadratic_part_is_flat():
    assert tk.trace(lambda r: scipy.special.huber(0.0, r), 0.0).hessian(1.0) == 0


def test_a_polynomial_written_with_powers_has_every_derivative_at_zero():
    f = tk.trace(lambda x: np.sum(x ** np.arange(5)), 0.0)
    (control,), (output,), one = f._path.inputs, f._outputs, np.float64(1)
    found = [f._at_point().derivative({output: one}, [{control: one}] * k)[0] for k in range(5)]
    assert found == [1, 2, 6, 24, 0]
