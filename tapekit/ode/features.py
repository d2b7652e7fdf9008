"""What may happen in a right-hand side between two stages, and show in neither.

A window or a pulse of zero amplitude leaves no trace in the solution, and a step that passes over
it leaves none in the derivative. It does show in the values on the way: a switch changes side, or
the argument of `exp` or `sin` travels far.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np

from tapekit.ir.op import Op
from tapekit.ir.types import Value, Values
from tapekit.ode.switches import Switch, digest
from tapekit.ops.elementwise import Elementwise
from tapekit.sweeps.closure import Closure
from tapekit.sweeps.slivers.margins import INEQUALITIES

STEP_PHASE = 1.5
"""How far a phase may move in one step. The stages then see enough for error control to work."""
NO_VALUE = IndexError, ValueError, ArithmeticError
"""Of a branch at a point where another is taken, as past the end of a table."""
POWERS = "power", "float_power"
_PERIODIC = {"sin", "cos", "tan", "cosm1", "j0", "j1", "y0", "y1", "jv", "yv"}
_SHARP_POWER = 4
_CHOICES = {"maximum", "minimum", "fmax", "fmin"}
_SIGNS = {"absolute", "fabs", "heaviside", "sign", "signbit"}
_LENGTHS = {"sqrt", "hypot", *POWERS}


class Probe(NamedTuple):
    slots: tuple[int, ...]
    function: Callable[..., Value]


class Sample(NamedTuple):
    sides: list[int]
    """A number for each switch, which is the same at two points if they lie on one side."""
    margins: Value
    """Numbers that change sign where a switch changes side."""
    phases: Value
    """Numbers that change by about 1 where a smooth function changes by its own size."""


class Features:
    """Those of some `nodes` of a recording, and its `switches` among them."""

    def __init__(self, function: Closure, nodes: list[int], switches: list[Switch]) -> None:
        graph, inputs, self.switches = function.graph, function.graph.wiring.inputs, switches
        moving = graph.wiring.written_by(graph.wiring.downstream(function.inputs[:2]))
        moving.update(function.inputs[:2])
        # A distance has a kink at zero, where a comparison with it may open a window.
        lengths = [node for node in nodes if switches and graph.op(node).name in _LENGTHS]
        margins = [_margin(graph.op(n), inputs[n]) for n in [s.node for s in switches] + lengths]
        phases = [_phase(graph.op(node), inputs[node], moving) for node in nodes]
        self._groups = (
            [Probe(switch.slots, switch.side) for switch in switches],
            [probe for probe in margins if probe],
            [probe for probe in phases if probe],
        )
        self.slots = [slot for group in self._groups for probe in group for slot in probe.slots]
        self._all = Closure(function.store, function.inputs, self.slots)
        of_sides = [slot for switch in switches for slot in switch.slots]
        self._of_sides = Closure(function.store, function.inputs, of_sides)

    def sides(self, inputs: Values) -> list[int]:
        values = iter(self._of_sides.values_at(inputs))
        return list(map(digest, _read(self._groups[0], values)))

    def sample(self, inputs: Values) -> Sample:
        values = iter(self._all.values_at(inputs))
        sides, *others = (_read(group, values) for group in self._groups)
        margins, phases = (np.concatenate([[], *found], axis=None) for found in others)
        return Sample(list(map(digest, sides)), margins, phases)


def _read(probes: list[Probe], values: Iterable[Value]) -> list[Value]:
    return [function(*islice(values, len(slots))) for slots, function in probes]


def advance(start: Sample, end: Sample) -> float:
    """How far the fastest phase moves."""
    change = abs(end.phases - start.phases)
    return float(change.max(initial=0, where=np.isfinite(change)))


def may_cross_twice(start: Sample, middle: Sample, end: Sample) -> bool:
    """Whether a margin's parabola turns back between the samples, close to zero or beyond it."""
    centre = middle.margins
    slope, bend = (end.margins - start.margins) / 2, (start.margins + end.margins) / 2 - centre
    turns = (abs(slope) < 2.4 * abs(bend)) & (bend * centre > 0)
    return bool(np.any(turns & (4 * bend * centre < slope**2 + bend**2)))


def _margin(op: Op, operands: tuple[int, ...]) -> Probe | None:
    if op.name in INEQUALITIES | _CHOICES and len(operands) == 2:
        return Probe(operands, lambda a, b: np.real(1.0 * a - b))
    if op.name == "isclose":
        return Probe(operands[:2], lambda a, b: abs(a - b) ** 2)
    if op.name == "hypot":
        return Probe(operands, lambda a, b: a * a + b * b)
    return Probe(operands[:1], np.real) if op.name in _SIGNS | _LENGTHS else None


def _phase(op: Op, operands: tuple[int, ...], moving: set[int]) -> Probe | None:
    if not isinstance(op, Elementwise) or op.name == "square":
        return None
    if op.name in ("divide", "reciprocal"):
        return Probe(operands[-1:], _magnitude)
    if op.name in POWERS and operands[1] in moving:
        return Probe(operands, lambda a, b: _of_arguments(b * _magnitude(a)))
    if op.name in POWERS:
        return Probe(operands, _of_power)
    if op.name in _PERIODIC:
        return Probe(operands[-1:], np.real)
    if op.name == "sinc":
        return Probe(operands, lambda a: np.pi * np.real(a))
    curved = tuple(operands[i] for i, j in op.rule.second if i == j)
    return Probe(curved, _of_arguments) if curved else None


def _magnitude(a: Value) -> Value:
    return np.log(abs(1.0 * a))


def _of_power(a: Value, b: Value) -> Value:
    """A negative power divides, a high one is as sharp as `exp`, and a low one hides nothing."""
    b, magnitude = np.real(b), _magnitude(a)
    return np.where(b < 0, magnitude, np.arcsinh(b * magnitude) * (b > _SHARP_POWER))


def _of_arguments(*arguments: Value) -> Value:
    """Functions such as `exp` and `tanh` have their features within about 1 of zero. On this
    scale the way there is short, and samples on both sides of a narrow pulse close in on it."""
    u = np.concatenate(arguments, axis=None)
    return np.append(np.arcsinh(u.real), u.imag) if u.dtype.kind == "c" else np.arcsinh(u)
