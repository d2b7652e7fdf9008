"""What the tests of the integrators share."""

import tapekit as tk


def functional(function, at, **checkpointing):
    with tk.push_tape() as tape:
        if checkpointing:
            tape.enable_checkpointing(**checkpointing)
        x = tk.array(at)
        return tk.ReducedFunctional(function(x), tk.Control(x))
