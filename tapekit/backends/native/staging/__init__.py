"""Runs a method that is written in Python and NumPy as one kernel, so that its logic stands once.

`statements` walks the method and all that it calls, with `values` in place of numbers and arrays,
and so writes a kernel's source. `methods` runs that on the attributes of an object.

The text has to keep to a subset. It branches, loops, and assigns to names, attributes and slices.
It returns early only outside loops. A loop over a `range` stays a loop, and any other is unrolled.
Among attributes, read-only arrays are constants, as are the integers and flags that their class
does not list as `varying`. Other arrays must not overlap, and keep their shapes, but for the
length of an axis that is only indexed.
"""
