"""Differential equations in time, as one operation. `tapekit.scipy.integrate` is its face.

SciPy's integrators choose the steps on each replay. The derivatives are those of these steps, held
fixed, and a step is halved where it is too long for them.

Begin with `recording.py`, which puts the two `ops` on the tape. A `trajectory` is the forward run,
and `sweeps.py` goes over its `steps` with derivatives. A step is a `Function` of `step_ops` and of
those in `radau.py`, so `ad/` derives it. `error_control.py` and `jumps.py` check the results.

A control can have a shape in time that the solution does not feel. `features.py` reads such shapes
from the recording. `pieces.py` finds those in `t` ahead of the run, whose `schedule` follows them,
and `lookups.py` finds those in the state during a sweep.
"""
