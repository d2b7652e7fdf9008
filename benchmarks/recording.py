"""Puts a workload on a tape."""

import pyadjoint

import tapekit as tk


def on_tapekit(model, x0, make=tk.array, with_steps=False, schedule=None):
    with tk.push_tape() as tape:
        if schedule is not None:
            tape.enable_checkpointing(schedule)
        x = make(x0)
        J = model(x, steps=tape.timestepper) if with_steps else model(x)
    return tk.ReducedFunctional(J, tk.Control(x))


def on_pyadjoint(model, x0):
    with pyadjoint.set_working_tape(), pyadjoint.stop_annotating():
        pyadjoint.continue_annotation()
        x = pyadjoint.AdjFloat(x0)
        return pyadjoint.ReducedFunctional(model(x), pyadjoint.Control(x))
