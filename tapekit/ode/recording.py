"""Records an integration."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tapekit.arrays.array import Array, is_taped
from tapekit.arrays.capture import capture
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import Node, data_of, record
from tapekit.errors import InputError
from tapekit.ir.types import Value
from tapekit.ode.methods import method
from tapekit.ode.ops import SOLUTION, Integrate, most_states
from tapekit.ode.right_side import Branch, RightSide
from tapekit.ode.trajectory import METHODS, Problem, Trajectory
from tapekit.tape.tape_block import record_tape_block
from tapekit.tape.working import recorder_of, working_tape


def integrated(
    name: str, function: Callable[[Any, Any], Any], y0: Any, problem: Problem
) -> tuple[Any, Trajectory]:
    """A row for each output time, from a lifted vector `y0`."""
    with record_tape_block(name):
        y0 = y0.astype(complex if y0.dtype.kind == "c" else float)
        if y0.dtype.kind != "c" or not method(METHODS[problem.method][-1]).is_implicit:
            return _recorded(function, y0, problem)
        # Newton's method needs the Jacobian by real and imaginary parts.
        atol = problem.options.get("atol", 1e-6)
        options = {**problem.options, "atol": np.repeat(atol, 2) if np.ndim(atol) else atol}

        def of_parts(t: Any, parts: Any) -> Any:
            y = _joined(parts)
            return _parts(_checked(function(t, y), y))

        rows, trajectory = _recorded(of_parts, _parts(y0), replace(problem, options=options))
        return _joined(rows), trajectory


def _parts(y: Any) -> Any:
    return np.ravel(np.stack([np.real(y), np.imag(y)], -1))


def _joined(parts: Any) -> Any:
    return parts[..., ::2] + 1j * parts[..., 1::2]


def _checked(slope: Any, y: Any) -> Any:
    if slope is None:
        raise InputError("The right-hand side returned None. Return the derivative of the state.")
    slope = lift(slope)
    if slope.dtype.kind == "c" and y.dtype.kind != "c":
        raise InputError("The right-hand side is complex, and y0 is real. Pass y0 + 0j.")
    if slope.size != y.size:
        raise InputError(f"The right-hand side has shape {slope.shape}, and y0 has {y.shape}.")
    slope = slope if slope.shape == y.shape else np.reshape(slope, y.shape)
    return slope if slope.dtype == y.dtype else slope.astype(y.dtype)


def _recorded(
    function: Callable[[Any, Any], Any], y0: Any, problem: Problem
) -> tuple[Any, Trajectory]:
    branches: list[Branch] = []
    parameters: list[Array] = []
    values: list[Value] = []

    def discover(t: float, y: Value) -> None:
        recorded, closed_over = capture(
            lambda t, y: [_checked(function(t, y), y)], [np.float64(t), y], "the right-hand side"
        )
        branches.append(Branch(recorded, slice(len(values), len(values) + len(closed_over))))
        parameters.extend(closed_over)
        values.extend(map(data_of, closed_over))

    start, recorder = np.array(data_of(y0)), recorder_of(working_tape())
    store = recorder.homes[-1].recorder().store  # type: ignore[union-attr]
    discover(problem.span[0], start)
    f = RightSide(branches, values, discover)
    trajectory = Trajectory(problem, f, start, most_states(store, start))
    f.discover = None
    if not (parameters or is_taped(y0)):
        return trajectory.outputs, trajectory
    op = Integrate(replace(problem, times=trajectory.times), branches, store)
    integration = Node([y0, *parameters]).result(op, trajectory)
    return record(SOLUTION, integration, y0, *parameters), trajectory
