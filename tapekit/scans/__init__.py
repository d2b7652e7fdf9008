"""`scan`: a loop whose step is recorded once.

`loops` runs the plain loop, or records the step and puts the nodes of `sweeps/scans.py` on the
tape. One recording stands for all turns only if the step has no memory: `surroundings` looks for
Python state that it changes, and `sameness` compares it with a second recording.
"""

from tapekit.scans.loops import scan

__all__ = ["scan"]
