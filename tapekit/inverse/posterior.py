"""The Laplace approximation: a Gaussian posterior whose Hessian of the misfit has low rank."""

from __future__ import annotations

from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh

from tapekit.errors import InputError, SolveError
from tapekit.graph.origins import Origin
from tapekit.inverse import by_name
from tapekit.inverse.metric import Metric, as_matrix
from tapekit.ir.types import Value
from tapekit.named import unnamed
from tapekit.tape import results
from tapekit.tape.flat import Layout
from tapekit.tape.operators import Products
from tapekit.trees import Structure


def laplace(misfit: Any, prior_precision: Any, rank: int) -> Posterior:
    """The Gaussian at the current point whose precision is the prior's plus the misfit's Hessian.

    Args:
        misfit: The negative log-likelihood, without the prior. If it gives an array of residuals r
            in place of 0.5 * sum(r**2), the Hessian is that of Gauss-Newton.
        prior_precision: A number, a diagonal, or a dense or sparse matrix; or one for each control,
            in a list or in the structure of named parameters.
        rank: How many directions of the Hessian are kept: those that the data informs most.

    Returns:
        An object with `variance()`, `sample(n, rng)` and `eigenvalues`.

    >>> import tapekit as tk
    >>> posterior = tk.laplace(tk.trace(lambda x: 1.5 * x**2, 0.0), 1.0, rank=1)
    >>> posterior.variance()
    0.25
    """
    misfit, structure = unnamed(misfit)
    if structure is not None:
        prior_precision = by_name.matrix(prior_precision, structure, "prior_precision")
    products = Products(misfit)
    layout = products.flat.controls
    if not isinstance(rank, Integral) or rank < 1:
        raise InputError(f"rank must be a positive integer, and is {rank!r}.")
    prior = Metric(as_matrix(prior_precision, layout, "prior_precision"), "prior_precision")
    is_scalar = products.flat.outputs.shapes == [()]
    hessian = products.hessian(1.0) if is_scalar else products.gauss_newton()

    def whitened(y: Value) -> Value:
        action = prior.whiten_gradient(hessian @ prior.colour(y))
        if not np.isfinite(action).all():
            raise SolveError(
                "A Hessian action of the misfit is not finite. misfit.check() says why."
            )
        return action

    values, vectors = _largest(whitened, layout.size, min(int(rank), layout.size))
    if values[-1] <= -1:
        raise SolveError(
            f"The posterior has no minimum here: relative to the prior, the misfit's Hessian has "
            f"the eigenvalue {values[-1]:.3g}, which is not above -1. Minimise first, or pass a "
            f"functional of the residuals, whose Gauss-Newton Hessian is never negative."
        )
    return Posterior(layout, products.point, prior, values, vectors, products.origins, structure)


def _largest(product: Any, size: int, rank: int) -> tuple[Value, Value]:
    """The eigenpairs of largest magnitude, by falling eigenvalue."""
    if size <= 3 * rank + 20:  # Lanczos would take as many products.
        matrix = product(np.eye(size))
        values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    else:
        start = np.random.default_rng(0).standard_normal(size)
        if not product(start).any():
            return np.zeros(rank), np.eye(size, rank)
        operator = LinearOperator((size, size), product, dtype=float)
        values, vectors = eigsh(operator, rank, which="LM", v0=start, tol=1e-10)
    chosen = np.argsort(-np.abs(values))[:rank]
    chosen = chosen[np.argsort(-values[chosen])]
    return values[chosen], vectors[:, chosen]


class Posterior:
    """What `laplace` returns. Results have the shapes and the structure of the controls."""

    def __init__(
        self,
        layout: Layout,
        mean: Value,
        prior: Metric,
        values: Value,
        vectors: Value,
        origins: list[Origin],
        structure: Structure | None,
    ) -> None:
        self._layout, self._mean, self._prior, self._vectors = layout, mean, prior, vectors
        self._values, self._origins, self._structure = values, origins, structure

    @property
    def eigenvalues(self) -> Any:
        """Of the misfit's Hessian relative to the prior, falling. The rank was large enough if
        the last are well below 1."""
        return self._handed_out(self._values)

    def _handed_out(self, result: Any) -> Any:
        return results.handed_out(result, "laplace()", self._origins)

    def _like_controls(self, result: Any) -> Any:
        result, structure = self._handed_out(result), self._structure
        return result if structure is None else structure.rebuild(result, is_point=False)

    @cached_property
    def _variance(self) -> Value:
        informed = self._prior.colour(self._vectors) ** 2
        # Kept apart, the first part survives where the data outweighs the prior by 16 digits.
        variance = informed @ (1 / (1 + self._values))
        if len(self._values) < len(variance):
            prior = self._prior.inverse_diagonal()
            rest = prior - informed.sum(axis=1)
            variance += np.where(rest > 1e-14 * prior, rest, 0.0)
        return variance

    def variance(self) -> Any:
        """Of each entry of the controls."""
        return self._like_controls(self._layout.results(self._variance))

    def sample(self, n: int, rng: Any = None) -> Any:
        """`n` draws, along a first axis. `rng` is a seed or a NumPy generator."""
        if not isinstance(n, Integral) or n < 0:
            raise InputError(f"The number of samples must be an integer from 0, and is {n!r}.")
        layout, vectors = self._layout, self._vectors
        noise = np.random.default_rng(rng).standard_normal((n, layout.size)).T
        noise += vectors * ((1 + self._values) ** -0.5 - 1) @ (vectors.T @ noise)
        draws = self._mean + self._prior.colour(noise).T
        parts = zip(layout.ranges, layout.shapes)
        samples = [draws[:, span].reshape(n, *shape) for span, shape in parts]
        return self._like_controls(layout.delist(samples))
