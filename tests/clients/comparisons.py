"""What the tests of both clients share."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import pyadjoint
from mpi4py import MPI

import tapekit as tk

WORLD = MPI.COMM_WORLD


@dataclass
class Model:
    """A recorded output, and a point and a direction away from where it was recorded."""

    output: object
    controls: list
    point: list
    direction: list
    alive: list = field(default_factory=list)
    """Solvers, which their blocks refer to only weakly."""


def ungrouped(name):
    return nullcontext()


@contextmanager
def recording(tape):
    with pyadjoint.set_working_tape(tape), pyadjoint.stop_annotating():
        pyadjoint.continue_annotation()
        yield tape


def record(build, tape=None, group=ungrouped, comm=WORLD):
    with recording(tape or tk.Tape()) as tape:
        model = build(comm, group)
    model.tape = tape
    return model


def functional(model, library=tk, **options):
    controls = list(map(pyadjoint.Control, model.controls))
    return library.ReducedFunctional(model.output, controls, tape=model.tape, **options)


def entries(value):
    """All entries of a value or a derivative, from all ranks."""
    return np.array(value._ad_to_list(value), float)


def along(model, derivatives):
    return sum(entries(a) @ entries(b) for a, b in zip(model.direction, derivatives))


def numbers(model, f):
    """Value, gradient, tangent and Hessian action, as numbers that no partition changes."""
    value, gradient = float(f(model.point)), along(model, f.derivative())
    return [
        value,
        gradient,
        float(f.tlm(model.direction)),
        along(model, f.hessian(model.direction)),
    ]


def vectors(model, f):
    value, gradient = [f(model.point)], np.hstack(list(map(entries, f.derivative())))
    tangent = [f.tlm(model.direction)]
    return value, gradient, tangent, np.hstack(list(map(entries, f.hessian(model.direction))))


def by_differences(model, f, step=1e-3):
    """`numbers`, from replays alone."""
    pairs = list(zip(model.point, model.direction))
    below, at, above = (
        float(f([m._ad_add(h._ad_mul(k * step)) for m, h in pairs])) for k in (-1, 0, 1)
    )
    slope = (above - below) / (2 * step)
    return [at, slope, slope, (above - 2 * at + below) / step**2]


def assert_same(found, expected, tolerance=1e-9):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.max(np.abs(b)))


def count_calls(block, method):
    """A list that grows with each call of a block's method."""
    calls, original = [], getattr(block, method)

    def counted(*arguments, **options):
        calls.append(method)
        return original(*arguments, **options)

    setattr(block, method, counted)
    return calls
