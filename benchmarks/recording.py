"""Puts a workload on a tape."""

from contextlib import contextmanager

import pyadjoint

import tapekit as tk


def on_tapekit(model, x0, make=tk.array, with_steps=False, **checkpointing):
    with tk.push_tape() as tape:
        if checkpointing:
            tape.enable_checkpointing(**checkpointing)
        x = make(x0)
        J = model(x, steps=tape.timestepper) if with_steps else model(x)
    return tk.ReducedFunctional(J, tk.Control(x))


def on_pyadjoint(model, x0):
    with _pyadjoint_recording():
        x = pyadjoint.AdjFloat(x0)
        return pyadjoint.ReducedFunctional(model(x), pyadjoint.Control(x))


def tapekit_tape(model, x0, make):
    """The recording alone, without a functional."""
    with tk.push_tape() as tape:
        return tape, model(make(x0))


def pyadjoint_tape(model, x0):
    with _pyadjoint_recording() as tape:
        return tape, model(pyadjoint.AdjFloat(x0))


@contextmanager
def _pyadjoint_recording():
    with pyadjoint.set_working_tape() as tape, pyadjoint.stop_annotating():
        pyadjoint.continue_annotation()
        yield tape
