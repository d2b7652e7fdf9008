"""A misfit with a Gaussian prior, as one function to minimise."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from tapekit.inverse.matrices import Matrix
from tapekit.inverse.problem import Function
from tapekit.ir.types import Value

_ONE = np.ones(1)


class Prior:
    """½ (x - mean)ᵀ R (x - mean), as a `Function`. Only the entries that `vary` feel it."""

    def __init__(self, precision: Matrix, mean: Value, vary: Value) -> None:
        self._precision, self._mean, self._vary = precision, mean, vary
        self._x, self._slope = mean, np.zeros(mean.shape)

    def point(self) -> Value:
        return self._x

    def __call__(self, x: Value) -> Value:
        slope = self._precision @ (x - self._mean)
        self._x, self._slope = x, self._vary * slope
        return np.array([0.5 * (x - self._mean) @ slope])

    def tangent(self, direction: Value) -> Value:
        return np.array([self._slope @ direction])

    def gradient(self, weights: Value) -> Value:
        return weights[0] * self._slope

    def hessian(self, direction: Value, weights: Value) -> Value:
        return weights[0] * self._vary * (self._precision @ (self._vary * direction))


class Objective:
    """`scale` times a misfit, plus a prior, as a `Function`.

    If `is_squared`, `misfit` gives residuals r, which stand for ½ rᵀr. With `is_gauss_newton`, the
    Hessian leaves out their curvature. With `is_dense`, their whole Jacobian is found once at each
    point, and serves all products.
    """

    def __init__(
        self,
        misfit: Function,
        prior: Function | None,
        scale: float,
        is_squared: bool,
        is_gauss_newton: bool,
        is_dense: bool,
    ) -> None:
        self.misfit, self.prior, self.scale = misfit, prior, scale
        self.is_squared, self.is_gauss_newton = is_squared, is_gauss_newton
        self.is_dense, self._weights = is_dense, _ONE
        """The slope of the misfit's term by each of its outputs."""
        self.outputs: Value = None
        self._jacobian: Value = None

    def combined(self, outputs: Any, prior: Any) -> Any:
        """Its value, from those of its parts. They may be taped."""
        return self.scale * (0.5 * outputs @ outputs if self.is_squared else outputs[0]) + prior

    def point(self) -> Value:
        return self.misfit.point()

    def __call__(self, x: Value) -> Value:
        self._jacobian = None
        self.outputs = outputs = self.misfit(x)
        self._weights = self.scale * (outputs if self.is_squared else _ONE)
        return np.array([self.combined(outputs, self.prior(x)[0] if self.prior else 0.0)])

    def tangent(self, direction: Value) -> Value:
        return np.array([self.gradient(_ONE) @ direction])

    def jacobian(self) -> Value:
        """That of the misfit."""
        if self._jacobian is None:
            self._jacobian = cast(Any, self.misfit).jacobian()
        return self._jacobian

    def _pulled_back(self, weights: Value) -> Value:
        return weights @ self.jacobian() if self.is_dense else self.misfit.gradient(weights)

    def gradient(self, weights: Value) -> Value:
        gradient = self._pulled_back(weights[0] * self._weights)
        return gradient + self.prior.gradient(weights) if self.prior else gradient

    def hessian(self, direction: Value, weights: Value) -> Value:
        action = self.prior.hessian(direction, _ONE) if self.prior else 0.0
        if self.is_squared:
            change = (
                self.jacobian() @ direction if self.is_dense else self.misfit.tangent(direction)
            )
            action = action + self._pulled_back(self.scale * change)
        if not self.is_gauss_newton:
            action = action + self.misfit.hessian(direction, self._weights)
        return weights[0] * action
