"""The Laplace approximation: `laplace`, and the `Posterior` that it gives."""

from __future__ import annotations

from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from pyadjoint import stop_annotating
from pyadjoint.reduced_functional import AbstractReducedFunctional
from scipy.sparse.linalg import LinearOperator

from tapekit.errors import InputError, SolveError, require_memory
from tapekit.graph.origins import Origin
from tapekit.inverse import by_name
from tapekit.inverse.gaussian import Gaussian, with_prior, without_prior
from tapekit.inverse.matrices import Matrix
from tapekit.inverse.metric import unit_columns
from tapekit.ir.types import Shape, Value
from tapekit.named import unnamed
from tapekit.pickling import versions
from tapekit.sweeps.jacobians.dense import spans
from tapekit.tape import results
from tapekit.tape.operators import Products, symmetric_operator
from tapekit.tracing import trace
from tapekit.trees import Structure


def laplace(misfit: Any, prior_precision: Any = None, rank: int | None = None) -> Posterior:
    """The Gaussian at the current point whose precision is the prior's plus the misfit's Hessian.

    Args:
        misfit: The negative log-likelihood, without the prior. If it gives an array of residuals r
            in place of 0.5 * sum(r**2), the Hessian is that of Gauss-Newton. Residuals are divided
            by the standard deviation of their noise.
        prior_precision: A number, a diagonal, a dense or sparse matrix or a `LinearOperator`; or
            one for each control, in a list or in the structure of named parameters. Up to 2,000
            parameters that the data determines need none: give 0 for those, or leave it out for
            all.
        rank: How many directions of the Hessian are kept: those that the data informs most. By
            default it keeps enough for each variance to be right to 1%. It raises if the rank that
            is given could leave an error of over 5%.

    Returns:
        A `Posterior`.

    >>> import tapekit as tk
    >>> posterior = tk.laplace(tk.trace(lambda x: 1.5 * x**2, 0.0), 1.0)
    >>> posterior.variance()
    0.25
    """
    if not (rank is None or (isinstance(rank, Integral) and rank >= 1)):
        raise InputError(f"rank must be a positive integer or None, and is {rank!r}.")
    misfit, structure = unnamed(misfit)
    products = Products(misfit)
    layout, origins = products.flat.controls, products.origins
    is_scalar = products.flat.outputs.shapes == [()]
    hessian = products.hessian(1.0) if is_scalar else products.gauss_newton()

    def action(columns: Value) -> Value:
        if not np.isfinite(result := hessian.matmat(columns)).all():
            raise SolveError(
                "A Hessian action of the misfit is not finite. misfit.check() says why."
            )
        return result

    form = _Form(layout, structure)
    if prior_precision is None:
        if rank is not None and rank < layout.size:
            raise InputError("Without a prior every direction counts. Leave out rank.")
        gaussian = without_prior(action, layout.size, form.name_of)
    else:
        given = by_name.matrix(prior_precision, structure, "prior_precision")
        prior = Matrix(given, layout, "prior_precision")
        origins = [*origins, *prior.origins()]
        with stop_annotating():
            gaussian = with_prior(action, prior, rank, form.name_of)
    return Posterior(gaussian, products.point, form, origins)


class _Form:
    """How the controls lie in a flat vector. A pickle keeps their shapes and structure alone."""

    def __init__(self, layout: Any, structure: Structure | None) -> None:
        self._layout, self.structure = layout, structure
        self.shapes: list[Shape] = layout.shapes
        self.listed: bool = layout.listed

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_layout": None}

    def rows(self, rows: Value) -> Any:
        """Each control's part of the last axis, in its shape."""
        pairs = zip(spans(self.shapes), self.shapes)
        parts = [rows[..., span].reshape(rows.shape[:-1] + shape).copy() for span, shape in pairs]
        parts = [part if part.ndim else part.item() for part in parts]
        return parts if self.listed else parts[0]

    def values(self, vector: Value) -> Any:
        """Of the controls' own types, such as a client's functions."""
        return self.rows(vector) if self._layout is None else self._layout.results(vector)

    def named(self, values: Any, is_point: bool = False) -> Any:
        return values if self.structure is None else self.structure.rebuild(values, is_point)

    def name_of(self, entry: int) -> str:
        number = next(k for k, span in enumerate(spans(self.shapes)) if entry < span.stop)
        name = f"control {number}" if self.listed else "the control"
        name = name if self.structure is None else self.structure.paths[number]
        within = entry - spans(self.shapes)[number].start
        return f"entry {within} of {name}" if self.shapes[number] else name


class Posterior:
    """What `laplace` returns: a Gaussian over the controls. It can be pickled.

    Results have the shapes and the structure of the controls. Matrices and operators are over the
    flat vector in which the controls stand side by side.
    """

    def __init__(self, gaussian: Gaussian, mean: Value, form: _Form, origins: list[Origin]) -> None:
        self._gaussian, self._mean, self._form, self._origins = gaussian, mean, form, origins

    def __reduce__(self) -> tuple[Any, ...]:
        return versions.blank, (versions.Stamp(), Posterior), {**vars(self), "_origins": []}

    def __deepcopy__(self, memo: Any) -> Posterior:
        return self  # It never changes, and must go on knowing what it depends on.

    def _handed_out(self, result: Any, *more: Origin) -> Any:
        return results.handed_out(result, "laplace()", [*self._origins, *more])

    @property
    def mean(self) -> Any:
        """The controls at which it was made."""
        return self._form.named(self._handed_out(self._form.values(self._mean)), is_point=True)

    @property
    def eigenvalues(self) -> Any:
        """Those of the misfit's Hessian, falling. They are relative to the prior, if there is one.

        The data decides a direction whose eigenvalue is well above 1, and the prior one below.
        """
        return self._handed_out(self._eigenpairs[0].copy())

    @property
    def eigenvectors(self) -> Any:
        """The direction of each eigenvalue, along a first axis. They are orthonormal in the inner
        product of the prior's precision, or without a prior in the Euclidean one."""
        return self._form.named(self._handed_out(self._form.rows(self._eigenpairs[1].T)))

    @cached_property
    def _eigenpairs(self) -> tuple[Value, Value]:
        return self._gaussian.eigenpairs()

    def variance(self, prediction: Any = None) -> Any:
        """The variance of each entry of the controls, or of a prediction that is made from them.

        Args:
            prediction: A functional of the same controls, or a Python function that `trace` takes.
                It is linearised at the mean. A functional keeps its own point.

        Returns:
            A value like the controls, or like the outputs of `prediction`.

        >>> import numpy as np
        >>> import tapekit as tk
        >>> posterior = tk.laplace(tk.trace(lambda x: 2 * x, np.zeros(2)))
        >>> posterior.variance(), posterior.variance(np.sum)
        (array([0.25, 0.25]), 0.5)
        """
        form = self._form
        if prediction is None:
            return form.named(self._handed_out(form.values(self._gaussian.variance)))
        if not isinstance(prediction, AbstractReducedFunctional):
            prediction = trace(prediction, form.named(form.rows(self._mean), is_point=True))
        flat = by_name.in_order_of(form.structure, prediction, form.shapes, "A prediction")
        products = Products(flat.functional)
        products.point = self._mean[flat.inward]
        jacobian, gaussian = products.jacobian(), self._gaussian
        rows, columns = jacobian.shape
        if rows <= columns:
            gradients = (jacobian.rmatmat(units) for units in unit_columns(rows, columns))
            roots = (gaussian.transposed_root(part[flat.outward]) for part in gradients)
            variance = np.concatenate([(root**2).sum(axis=0) for root in roots])
        else:
            roots = (gaussian.root(units)[flat.inward] for units in unit_columns(columns, rows))
            variance = np.zeros(rows)
            for root in roots:
                variance += (jacobian.matmat(root) ** 2).sum(axis=1)
        return self._handed_out(flat.outputs.results(variance), *products.origins)

    def covariance_operator(self) -> LinearOperator:
        """The covariance's action, which needs no matrix and no further solve of the model.

        Returns:
            A symmetric SciPy `LinearOperator` on flat vectors.

        >>> import numpy as np
        >>> import tapekit as tk
        >>> posterior = tk.laplace(tk.trace(lambda x: 2 * x, np.zeros(2)))
        >>> posterior.covariance_operator() @ np.array([1.0, 2.0])
        array([0.25, 0.5 ])
        """
        gaussian = self._gaussian
        return symmetric_operator(
            gaussian.metric.size, gaussian.times, self._origins, self.covariance_operator
        )

    def covariance(self) -> Any:
        """The whole covariance, for problems with few parameters.

        Returns:
            A dense matrix over the flat controls.

        >>> import numpy as np
        >>> import tapekit as tk
        >>> tk.laplace(tk.trace(lambda x: 2 * x, np.zeros(2))).covariance().tolist()
        [[0.25, 0.0], [0.0, 0.25]]
        """
        return self._handed_out(self._matrix())

    def correlation(self) -> Any:
        """The covariance, scaled to a unit diagonal.

        Returns:
            A dense matrix over the flat controls.

        >>> import numpy as np
        >>> import tapekit as tk
        >>> line = tk.trace(lambda a, b: a + b * np.array([0.0, 1.0]), [0.0, 0.0])
        >>> tk.laplace(line).correlation().round(3).tolist()
        [[1.0, -0.707], [-0.707, 1.0]]
        """
        matrix = self._matrix()
        deviations = np.sqrt(matrix.diagonal())
        return self._handed_out(matrix / np.outer(deviations, deviations))

    def _matrix(self) -> Value:
        size = self._gaussian.metric.size
        require_memory(40 * size**2, "The whole covariance", "Use covariance_operator().")
        root = self._gaussian.root(np.eye(size))
        return root @ root.T

    def sample(self, n: int, rng: Any = None) -> Any:
        """Random draws.

        Args:
            n: How many.
            rng: A seed or a NumPy generator.

        Returns:
            The draws of each control, along a first axis.

        >>> import numpy as np
        >>> import tapekit as tk
        >>> tk.laplace(tk.trace(lambda x: 2 * x, np.zeros(2))).sample(5, rng=0).shape
        (5, 2)
        """
        if not isinstance(n, Integral) or n < 0:
            raise InputError(f"The number of samples must be an integer from 0, and is {n!r}.")
        noise = np.random.default_rng(rng).standard_normal((n, len(self._mean))).T
        draws = self._mean + self._gaussian.root(noise).T
        return self._form.named(self._handed_out(self._form.rows(draws)))
