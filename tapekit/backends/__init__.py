"""What runs a `Function`. Nothing here knows what a function is a derivative of.

Begin with the `interpreter`, which calls NumPy node by node. `looping` runs a scan from Python, and
`native/` compiles a function to machine code.
"""
