"""Keeps the ranks in step: all go on, or all raise, and none is left waiting."""

from __future__ import annotations

import atexit
import pickle
import sys
import time
from collections.abc import Callable
from math import isclose, isnan
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from mpi4py.run import set_abort_status

from tapekit.errors import InputError, TapeError
from tapekit.mpi.vectors import as_vector


class Agreement(NamedTuple):
    """What has to be the same on all ranks, each under its name."""

    shapes: list[tuple[str, Any]]
    numbers: list[tuple[str, tuple[float, float]]]


def fingerprint(values: Any) -> tuple[float, float]:
    vector = as_vector(values)
    return float(np.abs(vector).sum()), float(vector @ np.cos(np.arange(vector.size)))


def together(comm: Any, call: str, work: Callable[[], Agreement]) -> None:
    """Do this rank's work. Then all ranks go on, or all raise."""
    error, outcome, packed = None, None, None
    try:
        outcome = work()
    except BaseException as caught:
        error, packed = caught, _packed(caught)
    reports = comm.allgather((call, outcome, packed))
    for rank, (_, _, failure) in enumerate(reports):
        if failure:
            raise _shared_error(rank, failure, error if rank == comm.rank else None)
    for rank, (other, _, _) in enumerate(reports):
        if other != reports[0][0]:
            raise InputError(
                f"Rank 0 is in {reports[0][0]} and rank {rank} in {other}. "
                f"Make the same calls on every rank, also those that only one prints."
            )
    _check_agreement([report for _, report, _ in reports])


def _check_agreement(reports: list[Agreement]) -> None:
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


def _packed(error: BaseException) -> tuple[str, bytes | None]:
    """The text of an error, and its pickle if that can be loaded again."""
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
    """The error to raise. It has one type on all ranks, so that all take the same `except`."""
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


@atexit.register
def _abort_after_an_uncaught_exception() -> None:
    """A rank that failed between two calls would otherwise leave the others waiting for ever."""
    running = MPI.Is_initialized() and not MPI.Is_finalized()
    if hasattr(sys, "last_value") and running and MPI.COMM_WORLD.size > 1:
        time.sleep(0.5)  # The launcher has yet to pass the tracebacks on.
        set_abort_status(1)
