"""Small models with a planted fault each, and no label."""

import inspect
from pathlib import Path

import numpy as np

import tapekit as tk

LEVELS = np.array([3.005, 4.0, 5.0])


def saturated(gain, steps=iter):
    u = np.ones(3)
    for _ in steps(range(50)):
        drive = np.clip(gain * u, -1, 1)
        u = u + 0.01 * drive
    return np.sum(u**2)


def drained(level, steps=iter):
    total = 0.0
    for _ in steps(range(500)):
        level = level - 0.01
        outflow = np.sqrt(level)
        total = total + np.sum(outflow)
    return total


def chaotic(u, steps=iter):
    for _ in steps(range(100)):
        u = 3.9 * u * (1 - u)
    return np.sum(u**2)


def recorded(model, point, steps=True, memory=None):
    with tk.push_tape() as tape, np.errstate(all="ignore"):
        if memory:
            tape.enable_checkpointing(memory=memory)
        m = tk.array(point, name="m")
        J = model(m, tape.timestepper) if steps else model(m)
    return tk.ReducedFunctional(J, tk.Control(m))


def line_of(function, text):
    """`file:line` of the line with that text."""
    lines, first = inspect.getsourcelines(function)
    (offset,) = (k for k, line in enumerate(lines) if text in line)
    return f"{Path(inspect.getfile(function)).name}:{first + offset}"
