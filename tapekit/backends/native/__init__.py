"""Runs a function as machine code. It knows nothing of derivatives.

1. `lowering` turns the body of a `Compiled` call into whole-array `terms`. Such a body holds
   elementwise operations, whose formulas run on `symbols`, and `primitives`, which read and update
   through `windows`, and `procedures`, such as the transforms of `fourier`. A complex value is two
   terms, with `complex_functions` between them.
2. `loops/` fuses terms into nests of loops. The *kernels* of one body are a *routine*.
3. `codegen/` prints a kernel, compiles it, keeps its machine code, and runs lists of calls.
4. The `linker` lays out a whole function as a *script*: kernels on buffers that `memory` assigns,
   and the interpreter for all other nodes. One of the `programs` is a script that Python calls.

`sparse`, `factors` and `dense_factors` hold the procedures of sparse products and of solves, and
`contractions` and `tiles` those of dense products. `processor` and `threads` describe the machine.
`staging/` writes a kernel from a method in Python, for a loop that is no function of operations.
"""
