"""A sum of functionals over MPI ranks, for inversions with many sources or load cases."""

from __future__ import annotations

import atexit
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from math import isclose, isnan
from typing import Any, NamedTuple

import numpy as np
import pyadjoint
from pyadjoint.reduced_functional import AbstractReducedFunctional

from tapekit.arrays.array import Array
from tapekit.errors import InputError, TapeError
from tapekit.ops.base import Value
from tapekit.sweeps.foreign_values import entries_of, with_entries
from tapekit.tape.functional import ReducedFunctional

try:
    from mpi4py import MPI
    from mpi4py.run import set_abort_status
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "tapekit.mpi needs mpi4py: pip install 'tapekit[mpi]'", name=error.name
    ) from error

__all__ = ["EnsembleFunctional"]


class EnsembleFunctional(pyadjoint.ReducedFunctional):
    """The sum of each rank's `local`, a functional or a list of them, over `comm`.

    All ranks make the same calls with the same arguments, and get the same result or the same
    exception. The controls of all the functionals stand for the same unknowns, in the same order.
    """

    def __init__(self, local: Any, comm: Any = MPI.COMM_WORLD) -> None:
        self._comm = comm
        self._parts = list(local) if isinstance(local, list | tuple) else [local]
        self._last_weights: Any = 1.0
        self.scale = 1.0
        self._together("EnsembleFunctional", self._check_parts)
        first = self._parts[0]
        self._controls = first.controls
        self.functional = getattr(first, "functional", None)
        self.tape = getattr(first, "tape", None)

    def __call__(self, values: Any) -> Any:
        """Replay every share at `values`."""
        return self._sum("a call", lambda part: part(values))

    def derivative(self, adj_input: Any = 1.0, apply_riesz: bool = False) -> Any:
        """The gradient of the sum, weighted by `adj_input`."""
        result = self._sum("derivative()", lambda part: part.derivative(adj_input, apply_riesz))
        self._last_weights = adj_input
        return result

    def tlm(self, m_dot: Any) -> Any:
        """The sum's derivative along `m_dot`."""
        return self._sum("tlm()", lambda part: part.tlm(m_dot), m_dot)

    def hessian(
        self,
        m_dot: Any,
        hessian_input: Any = None,
        evaluate_tlm: bool = True,
        apply_riesz: bool = False,
        *,
        adj_input: Any = None,
    ) -> Any:
        """The Hessian action on `m_dot`. `adj_input` defaults to that of the last `derivative`."""
        weights = self._last_weights if adj_input is None else adj_input

        def action(part: Any) -> Any:
            arguments = m_dot, hessian_input, evaluate_tlm, apply_riesz
            if isinstance(part, ReducedFunctional | EnsembleFunctional):
                return part.hessian(*arguments, adj_input=weights)
            part.derivative(weights)  # pyadjoint's Hessian reads what the last gradient left.
            return part.hessian(*arguments)

        return self._sum("hessian()", action, m_dot)

    def optimize_tape(self) -> None:
        for part in self._parts:
            part.optimize_tape()

    def _check_parts(self) -> _Report:
        if not self._parts:
            raise InputError(
                "A rank has no functional. Use fewer ranks, or give it one whose output is zero."
            )
        for part in self._parts:
            if not isinstance(part, AbstractReducedFunctional):
                raise InputError(f"Expected a ReducedFunctional, and got a {type(part).__name__}.")
        shapes = [_layout([control.control for control in part.controls]) for part in self._parts]
        return _Report([("the shapes of the controls", layout) for layout in shapes], [])

    def _sum(self, call: str, evaluate: Callable[[Any], Any], direction: Any = None) -> Any:
        like: Any = None
        total: Value = 0.0

        def own_share() -> _Report:
            nonlocal like, total
            report = _Report([], [("direction", _fingerprint(direction))])
            for part in self._parts:
                like = evaluate(part)
                report.shapes.append(("the shapes of the results", _layout(like)))
                report.numbers.append(("point", _fingerprint(_point(part))))
                if report.shapes[-1] == report.shapes[0]:
                    total = total + _vector(like)
            return report

        with pyadjoint.stop_annotating():
            self._together(call, own_share)
            # Allreduce need not round alike on all ranks, and optimisers would then drift apart.
            result = np.empty_like(total)
            self._comm.Reduce(total, result, op=MPI.SUM)
            self._comm.Bcast(result)
            return _rebuilt(like, result * self.scale, 0)[0]

    def _together(self, call: str, work: Callable[[], _Report]) -> None:
        """Do this rank's work. Then all ranks go on, or all raise."""
        error, outcome, packed = None, None, None
        try:
            outcome = work()
        except BaseException as caught:
            error, packed = caught, _packed(caught)
        reports = self._comm.allgather((call, outcome, packed))
        for rank, (_, _, failure) in enumerate(reports):
            if failure:
                raise _shared_error(rank, failure, error if rank == self._comm.rank else None)
        for rank, (other, _, _) in enumerate(reports):
            if other != reports[0][0]:
                raise InputError(
                    f"Rank 0 is in {reports[0][0]} and rank {rank} in {other}. "
                    f"Make the same calls on every rank, also those that only one prints."
                )
        _check_agreement([report for _, report, _ in reports])


class _Report(NamedTuple):
    """What has to be the same on all ranks, each under its name."""

    shapes: list[tuple[str, Any]]
    numbers: list[tuple[str, tuple[float, float]]]


def _check_agreement(reports: list[_Report]) -> None:
    first: dict[str, Any] = {}
    for rank, report in enumerate(reports):
        for what, shapes in report.shapes:
            if first.setdefault(what, shapes) != shapes:
                raise InputError(
                    f"The functionals differ in {what}: {first[what]} on rank 0, and {shapes} on "
                    f"rank {rank}. Give all of them the same controls and the same kind of output."
                )
        for what, (size, mix) in report.numbers:
            other_size, other_mix = first.setdefault(what, (size, mix))
            # On a cluster of unlike machines, ranks may differ by rounding.
            if not (_close(size, other_size, size) and _close(mix, other_mix, size)):
                raise InputError(
                    f"A functional on rank {rank} is at another {what} than the first on rank 0. "
                    f"Pass the same values on every rank: seed random numbers, or broadcast them."
                )


def _close(a: float, b: float, size: float) -> bool:
    return isclose(a, b, abs_tol=0 if isnan(size) else 1e-10 * size) or (isnan(a) and isnan(b))


def _fingerprint(values: Any) -> tuple[float, float]:
    vector = _vector(values)
    return float(np.abs(vector).sum()), float(vector @ np.cos(np.arange(vector.size)))


def _point(functional: Any) -> list[Any]:
    return [control.tape_value() for control in functional.controls]


def _packed(error: BaseException) -> tuple[str, bytes | None]:
    """Its text, and its pickle if that gives it back."""
    text = f"{type(error).__name__}: {error}"
    try:
        data = pickle.dumps(error)
        pickle.loads(data)
    except Exception:
        return text, None
    return text, data


def _shared_error(
    rank: int, packed: tuple[str, bytes | None], own: BaseException | None
) -> BaseException:
    """One type on all ranks, so that all take the same `except`."""
    text, data = packed
    error: BaseException = TapeError(text)
    if data is None:
        error.__cause__ = own
    else:
        try:
            error = pickle.loads(data) if own is None else own
        except Exception as unknown:
            error.__cause__ = unknown
    error.add_note(f"tapekit: raised on rank {rank}")
    return error


def _arrays(values: Any) -> Iterator[Value]:
    if isinstance(values, list | tuple):
        for value in values:
            yield from _arrays(value)
    elif isinstance(values, Array):
        yield values.value
    elif isinstance(values, np.ndarray | np.generic | int | float):
        yield np.asarray(values, float)
    elif values is not None:
        value = pyadjoint.create_overloaded_object(values)
        try:
            yield entries_of(value, value)
        except (AttributeError, NotImplementedError) as error:
            raise InputError(
                f"A {type(value).__name__} cannot be summed over ranks. Give that type "
                f"_ad_to_list, _ad_assign_numpy and _ad_copy."
            ) from error


def _layout(values: Any) -> list[tuple[int, ...]]:
    return [array.shape for array in _arrays(values)]


def _vector(values: Any) -> Value:
    return np.concatenate([np.empty(0), *map(np.ravel, _arrays(values))])


def _rebuilt(like: Any, vector: Value, start: int) -> tuple[Any, int]:
    """A value of the type of `like` from the entries at `start`, and where they end."""
    if isinstance(like, list | tuple):
        parts = []
        for item in like:
            part, start = _rebuilt(item, vector, start)
            parts.append(part)
        return parts, start
    (array,) = _arrays(like)
    entries = vector[start : start + array.size]
    if isinstance(like, np.ndarray):
        result = entries.reshape(like.shape)
    elif isinstance(like, np.generic | int) or type(like) is float:
        result = float(entries[0])
    else:
        like = pyadjoint.create_overloaded_object(like)
        result = with_entries(like._ad_copy(), entries)
    return result, start + array.size


@atexit.register
def _abort_after_an_uncaught_exception() -> None:
    """A rank that failed between two calls would otherwise leave the others waiting for ever."""
    running = MPI.Is_initialized() and not MPI.Is_finalized()
    if hasattr(sys, "last_value") and running and MPI.COMM_WORLD.size > 1:
        time.sleep(0.5)  # The launcher has yet to pass the tracebacks on.
        set_abort_status(1)
