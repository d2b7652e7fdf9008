"""The arguments of `minimize`, as a problem. What is taped among them stays taped here."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np
from pyadjoint import stop_annotating
from scipy import optimize

from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of
from tapekit.errors import InputError
from tapekit.graph.origins import Origin
from tapekit.inverse import by_name
from tapekit.inverse.constraints import Untaped, constraints_of
from tapekit.inverse.fitting import is_small
from tapekit.inverse.matrices import Matrix
from tapekit.inverse.methods import GAUSS_NEWTON, LEAST_SQUARES, Method
from tapekit.inverse.objective import Objective, Prior
from tapekit.inverse.problem import Constraint, Problem
from tapekit.ir.types import Value
from tapekit.named import unnamed
from tapekit.tape import results
from tapekit.tape.arguments import one_each
from tapekit.tape.flat import FlatFunctional, Layout

_ABSENT = -np.inf, np.inf


class Statement:
    """`problem` has plain values alone, and `scale` is the factor that it leaves to its user."""

    def __init__(
        self,
        functional: Any,
        method: Method,
        scale: float,
        *,
        bounds: Any,
        constraints: Any,
        inner_product: Any,
        prior_precision: Any,
        prior_mean: Any,
    ) -> None:
        functional, self.structure = unnamed(functional)
        with stop_annotating():
            self.misfit = misfit = FlatFunctional(functional)
            start = misfit.point()
        layout, structure = misfit.controls, self.structure
        self.box = _box(by_name.bounds(bounds, structure), layout)
        box = np.array(list(map(data_of, self.box)))
        if not (box[0] <= box[1]).all():
            raise InputError("A lower bound is above its upper bound, or one of them is NaN.")
        self.constraints = constraints_of(constraints, layout, np.clip(start, *box), structure)
        is_fit = method.name == GAUSS_NEWTON and is_small(misfit.outputs.size, layout.size)
        is_plain = not (self.constraints or misfit.alters_derivatives)
        self.method = LEAST_SQUARES if is_fit and is_plain else method
        is_bounded = bool(np.isfinite(box).any())
        if is_bounded and not self.method.bounds:
            when = " beside constraints, or in a large problem" * (method.name == GAUSS_NEWTON)
            raise InputError(
                f"{method.name} takes no bounds{when}. Use L-BFGS-B, trust-constr, SLSQP or MMA. "
                f"To keep a parameter positive, you can also make its logarithm the control."
            )
        if prior_precision is None and prior_mean is not None:
            raise InputError("prior_mean needs a prior_precision.")
        self.precision = self._matrix(prior_precision, "prior_precision")
        mean = by_name.values(prior_mean, structure, "prior_mean")
        self.mean = _over_controls(mean, 0.0, layout, "prior_mean")
        self.objective = objective = self._objective(self.method, scale)
        self.scale = 1.0 if objective else scale

        if inner_product is None and self.precision is None:
            inner_product = 1.0
        matrix = self._matrix(inner_product, "inner_product") or self.precision
        assert matrix is not None
        with stop_annotating():
            # Bounds stay bounds under a diagonal only. That of a mass matrix serves as well.
            factorise = matrix.diagonal_metric if is_bounded else matrix.metric
            metric = factorise(1.0 if matrix is self.precision else 0.0)
        specs = (v.spec for v in layout.variables + misfit.outputs.variables if v.spec)
        self.problem = Problem(
            objective or misfit,
            [Constraint(c.function, data_of(c.lower), data_of(c.upper)) for c in self.constraints],
            box,
            start,
            metric,
            layout.ranges,
            misfit.varies,
            max(float(np.finfo(t).eps) for t in [float, *(spec.dtype for spec in specs)]),
        )
        self.problem.whitens_prior = matrix is self.precision and not is_bounded

    def _matrix(self, given: Any, what: str) -> Matrix | None:
        if given is None:
            return None
        return Matrix(by_name.matrix(given, self.structure, what), self.misfit.controls, what)

    def _objective(self, method: Method, scale: float) -> Objective | None:
        """None if the functional is all of it."""
        outputs, is_gauss_newton = self.misfit.outputs, method.name == GAUSS_NEWTON
        if self.precision is None and not is_gauss_newton:
            if outputs.size != 1:
                raise InputError(
                    f"minimize needs one scalar output, and this functional has {outputs.size}. "
                    f'For residuals r, use method="Gauss-Newton", or record 0.5 * np.sum(r**2).'
                )
            return None
        is_squared = outputs.shapes != [()]
        if is_gauss_newton and not is_squared:
            raise InputError(
                "Gauss-Newton needs a functional of the residuals, and this one gives a scalar. "
                "For 0.5 * sum(r**2), use ReducedFunctional(r, controls)."
            )
        if is_squared and outputs.size == 1 and not is_gauss_newton:
            raise InputError(
                "Beside a prior, an array of one entry may be the objective or a residual. Give a "
                "scalar: np.sum(J) for an objective, or 0.5 * np.sum(r**2) for a residual."
            )
        if is_squared and scale < 0:
            raise InputError("A sum of squared residuals has no maximum. Give a positive scale.")
        mean, varies = data_of(self.mean), self.misfit.varies
        prior = Prior(self.precision, mean, varies) if self.precision else None
        is_dense = method == LEAST_SQUARES
        return Objective(self.misfit, prior, scale, is_squared, is_gauss_newton, is_dense)

    @property
    def functionals(self) -> list[Any]:
        """The objective's, and then those of the constraints."""
        functions = [self.misfit, *(constraint.function for constraint in self.constraints)]
        return [each.functional for each in functions if isinstance(each, FlatFunctional)]

    def limits(self) -> list[Any]:
        """The lower ones of all controls and then of all constraints, and the upper ones."""
        sides = zip(self.box, *[(c.lower, c.upper) for c in self.constraints])
        return [np.concatenate(side) for side in sides]

    def origins(self) -> list[Origin]:
        """The taped values that the optimum depends on, with the functionals at their points."""
        limits = [side for c in self.constraints for side in (c.lower, c.upper)]
        plain = [c.function for c in self.constraints if type(c.function) is Untaped]
        # Recording a client's code would give its objects new block variables.
        has_arrays = all(variable.spec for variable in self.misfit.controls.variables)
        return [
            *(origin for each in self.functionals for origin in results.of_point(each)),
            *(origin for each in plain if has_arrays for origin in each.origins()),
            *results.Origins.of([*self.box, *limits, self.mean]),
            *(self.precision.origins() if self.precision else ()),
        ]


def _box(bounds: Any, layout: Layout) -> list[Any]:
    """pyadjoint's form: [lower, upper], each a number, a value or None, or one for each control."""
    if isinstance(bounds, optimize.Bounds):
        return [np.broadcast_to(side, layout.size).astype(float) for side in (bounds.lb, bounds.ub)]
    bounds = (None, None) if bounds is None else bounds
    count = len(bounds) if isinstance(bounds, list | tuple | np.ndarray) else 0
    if count == 2:
        return [_over_controls(*pair, layout, "bound") for pair in zip(bounds, _ABSENT)]
    with stop_annotating():
        is_pairs = count == layout.size and all(np.shape(pair) == (2,) for pair in bounds)
    if not is_pairs:
        raise InputError(
            "bounds must be [lower, upper], a scipy.optimize.Bounds, or a pair for each entry."
        )
    return [
        lift([absent if limit is None else limit for limit in side]).astype(float)
        for side, absent in zip(zip(*bounds), _ABSENT)
    ]


def _over_controls(given: Any, absent: float, layout: Layout, what: str) -> Any:
    """A flat vector, from None, a number or a value like the control, or one for each control."""
    if _is_uniform(given):
        return _filled(given, absent, layout.size)
    if len(layout.shapes) == 1 and isinstance(given, list | tuple) and len(given) == 1:
        given = given[0]
    parts = []
    each = one_each(given, layout.variables, f"control in a {what}")
    for part, variable, span in zip(each, layout.variables, layout.ranges):
        if _is_uniform(part):
            parts.append(_filled(part, absent, span.stop - span.start))
        elif variable.spec:
            variable.as_derivative(part, what)  # It checks the shape and the type.
            parts.append(np.ravel(lift(part)).astype(float))
        else:
            parts.append(Layout(variable).flatten(part))
    return np.concatenate(parts)


def _is_uniform(given: Any) -> bool:
    return given is None or isinstance(given, Real) or getattr(given, "shape", None) == ()


def _filled(number: Any, absent: float, size: int) -> Value:
    return np.broadcast_to(lift(absent if number is None else number), size).astype(float)
