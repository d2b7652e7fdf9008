"""What `solve_ivp` returns. A replay is held only to what the program has read of it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from pyadjoint import annotate_tape
from scipy.optimize import OptimizeResult

from tapekit.arrays.array import Array, is_taped
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of, record
from tapekit.errors import InputError
from tapekit.ir.types import Value
from tapekit.ode.ops import SameSteps
from tapekit.ode.recording import STATUS, Integration, status
from tapekit.ode.trajectory import Trajectory
from tapekit.ops.discrete import Guard, Query

_MESSAGES = (
    "The solver successfully reached the end of the integration interval.",
    "A termination event occurred.",
)


def _counts(trajectory: Trajectory) -> list[int]:
    return list(map(len, trajectory.occurrences))


_REMEDY = "Use tapekit.trace, which records again."
_STATUS = STATUS, Guard("the status of an integration", _REMEDY)
_COUNTS = Query(_counts, "event counts"), Guard("the number of times that events occur", _REMEDY)
_GUARDS = {"status": _STATUS, "message": _STATUS, "t_events": _COUNTS, "y_events": _COUNTS}


class Result(OptimizeResult):
    """`on_read` is told the name of each entry that the program reads."""

    def __init__(self, entries: dict[str, Any], on_read: Callable[[str], None]) -> None:
        super().__init__(entries)
        object.__setattr__(self, "_on_read", on_read)

    def __getitem__(self, name: str) -> Any:
        self._on_read(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._on_read(name)
        return super().get(name, default)

    def __reduce__(self) -> Any:
        return OptimizeResult, (dict(self),)


def _guard(integration: Integration, name: str) -> None:
    if name in _GUARDS and integration.trajectory.problem.events and annotate_tape():
        query, guard = _GUARDS[name]
        outcome = integration.read(query)
        record(guard, outcome, data_of(outcome))


class StepTimes(Array):
    """The times of the steps. Its first and last entries hold wherever the steps between lie."""

    _ends: tuple[Any, Any]

    @classmethod
    def like(cls, times: Array, ends: tuple[Any, Any]) -> StepTimes:
        own = object.__new__(cls)
        own.__dict__.update(times.__dict__, _ends=ends)
        return own

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer) and index in (0, -1, len(self) - 1):
            return self._ends[bool(index)]
        return super().__getitem__(index)


class DenseOutput:
    """The solution at any times of its interval, which may be taped."""

    def __init__(self, integration: Integration, ends: tuple[Any, Any]) -> None:
        self._integration = integration
        self.t_min, self.t_max = ends[:: int(integration.trajectory.direction)]

    def __call__(self, t: Any) -> Any:
        times = lift(t)
        if times.ndim > 1 or times.dtype.kind == "c":
            raise InputError("`t` must be a real number or a 1-D array.")
        rows = self._integration.at(np.atleast_1d(times).astype(float))
        return rows.T if times.ndim else rows[0]


def _at_steps(integration: Integration, end: Any) -> tuple[Any, Any]:
    """The times and the states. The recorded steps keep their shares of the interval."""
    trajectory, start = integration.trajectory, integration.span[:1]
    nodes: Value = trajectory.nodes
    if not (is_taped(start) or is_taped(end)):
        times = nodes.copy()
    else:
        shares = (nodes[1:-1] - nodes[0]) / (nodes[-1] - nodes[0] or 1.0)
        times = np.concatenate(
            [start, start + shares * (end - start), end][-1 - 2 * (len(nodes) > 1) :]
        )
    rows = integration.at(times)
    if integration.is_taped and len(nodes) > 1:
        checked = times + integration.read(SameSteps(nodes))
        return StepTimes.like(checked, (start[0], end[0])), rows
    return times, rows


def result(integration: Integration, has_times: bool, is_dense: bool) -> Result:
    trajectory, end = integration.trajectory, integration.end()
    if has_times:
        times, count = integration.times, trajectory.history.reached
        times = times if count == len(times) else times[:count]
        times, rows = times.copy(), integration.at(times, is_whole=True)
    else:
        times, rows = _at_steps(integration, end)
    t_events = list(map(integration.event_times, range(len(trajectory.occurrences))))
    entries = {
        "t": times,
        "y": rows.T,
        "sol": DenseOutput(integration, (integration.span[0], end[0])) if is_dense else None,
        "t_events": t_events or None,
        "y_events": [integration.at(t) if len(t) else np.empty(0) for t in t_events] or None,
        **dict(zip(["nfev", "njev", "nlu"], trajectory.counts)),
        "status": status(trajectory),
        "message": _MESSAGES[status(trajectory)],
        "success": True,
    }
    return Result(entries, partial(_guard, integration))
