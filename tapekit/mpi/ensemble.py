"""The sum of the functionals of all ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pyadjoint
from mpi4py import MPI
from pyadjoint.reduced_functional import AbstractReducedFunctional

from tapekit.errors import InputError
from tapekit.ir.types import Value
from tapekit.mpi.agreement import Agreement, fingerprint, together
from tapekit.mpi.vectors import as_vector, rebuilt, shapes_of
from tapekit.named import refuse_names
from tapekit.tape import calls
from tapekit.tape.arguments import remembered
from tapekit.tape.flat import weighted_hessian


class EnsembleFunctional(pyadjoint.ReducedFunctional):
    """The sum of the functionals of all ranks.

    All ranks make the same calls with the same arguments, and get the same result or the same
    exception. The controls of all the functionals stand for the same unknowns, in the same order.

    Args:
        local: This rank's functional, or a list of them.
        comm: The communicator.

    >>> import tapekit as tk
    >>> from tapekit.mpi import EnsembleFunctional
    >>> shots = [tk.trace(lambda x, d=d: (x - d) ** 2, 0.0) for d in (1.0, 2.0)]
    >>> EnsembleFunctional(shots).derivative()  # On one rank.
    -6.0
    """

    def __init__(self, local: Any, comm: Any = MPI.COMM_WORLD) -> None:
        self._comm = comm
        self._parts = list(local) if isinstance(local, list | tuple) else [local]
        self._weighed: tuple[Any, Any] = None, 1.0
        """Each part's count of moves at the last gradient, and that gradient's weights."""
        self.scale = 1.0
        together(self._comm, "EnsembleFunctional", self._check_parts)
        first = self._parts[0]
        self._controls = first.controls
        self.functional = getattr(first, "functional", None)
        self.tape = getattr(first, "tape", None)

    @calls.giving("a functional")
    def __call__(self, values: Any) -> Any:
        """Replay every functional of every rank at `values`."""
        self._weighed = None, 1.0
        return self._sum("a call", lambda part: part(values))

    @calls.giving("derivative()")
    def derivative(self, adj_input: Any = 1.0, apply_riesz: bool = False) -> Any:
        """The gradient of the sum, weighted by `adj_input`."""
        result = self._sum("derivative()", lambda part: part.derivative(adj_input, apply_riesz))
        self._weighed = self._moves(), remembered(adj_input)
        return result

    @calls.giving("tlm()")
    def tlm(self, m_dot: Any) -> Any:
        """The sum's derivative along `m_dot`."""
        return self._sum("tlm()", lambda part: part.tlm(m_dot), m_dot)

    @calls.giving("hessian()")
    def hessian(
        self,
        m_dot: Any,
        hessian_input: Any = None,
        evaluate_tlm: bool = True,
        apply_riesz: bool = False,
        *,
        adj_input: Any = None,
    ) -> Any:
        """The Hessian action on `m_dot`. `adj_input` defaults to that of `derivative` here."""
        moves, weights = self._weighed
        weights = (weights if moves == self._moves() else 1.0) if adj_input is None else adj_input
        arguments = weights, m_dot, hessian_input, evaluate_tlm, apply_riesz
        return self._sum("hessian()", lambda part: weighted_hessian(part, *arguments), m_dot)

    def optimize_tape(self) -> None:
        for part in self._parts:
            part.optimize_tape()

    def _moves(self) -> list[int]:
        return [part._path.store.moves for part in self._parts if hasattr(part, "_path")]

    def _check_parts(self) -> Agreement:
        if not self._parts:
            raise InputError(
                "A rank has no functional. Use fewer ranks, or give it one whose output is zero."
            )
        for part in self._parts:
            if not isinstance(part, AbstractReducedFunctional):
                raise InputError(f"Expected a ReducedFunctional, and got a {type(part).__name__}.")
            refuse_names(part, "EnsembleFunctional")
        shapes = [shapes_of([control.control for control in part.controls]) for part in self._parts]
        return Agreement([("the shapes of the controls", layout) for layout in shapes], [])

    def _sum(self, call: str, evaluate: Callable[[Any], Any], direction: Any = None) -> Any:
        like: Any = None
        total: Value = 0.0

        def own_part() -> Agreement:
            nonlocal like, total
            report = Agreement([], [("direction", fingerprint(direction))])
            for part in self._parts:
                like = evaluate(part)
                report.shapes.append(("the shapes of the results", shapes_of(like)))
                report.numbers.append(("point", fingerprint(_point(part))))
                if report.shapes[-1] == report.shapes[0]:
                    total = total + as_vector(like)
            return report

        with pyadjoint.stop_annotating():
            together(self._comm, call, own_part)
            # Allreduce need not round alike on all ranks, and optimisers would then drift apart.
            result = np.empty_like(total)
            self._comm.Reduce(total, result, op=MPI.SUM)
            self._comm.Bcast(result)
            return rebuilt(like, result * self.scale, 0)[0]


def _point(functional: Any) -> list[Any]:
    return [control.tape_value() for control in functional.controls]
