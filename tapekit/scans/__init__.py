"""`scan`: a loop whose step is recorded once.

`loops` runs the plain loop, or records the step and puts the nodes of `sweeps/scans.py` on the
tape. One recording stands for all turns only if the step has no memory: `surroundings` looks for
Python state that it changes, and `comparison` checks it against a second recording.
`slivers` finds the scans, such as a bisection, that have to be recorded turn by turn.
"""

from tapekit.scans.loops import scan

__all__ = ["scan"]
