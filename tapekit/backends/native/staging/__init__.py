"""Compiles a Python method to one kernel, so that the same code can run either way.

`statements` walks the method and all that it calls, with the stand-ins of `values` for numbers and
arrays, and writes a kernel's source. `methods` runs that kernel on the attributes of an object.

The method has to keep to a subset of Python:

- It may branch, loop, and assign to names, attributes and slices. It returns early only outside
  loops.
- A loop over a `range` stays a loop. Any other is unrolled.
- Read-only arrays among the attributes are constants. So are integers and flags, unless their class
  lists them in `varying`.
- Other arrays must not overlap, and must keep their shapes. Only the length of an axis that is
  merely indexed may change.
"""
