"""Compiles a function to machine code. It knows nothing of derivatives.

Read it in this order:

1. `lowering` turns the body of a `Compiled` call into `terms`, an IR of whole-array expressions. A
   body holds elementwise operations, whose formulas are traced on `symbols`, and `primitives`,
   which read and update arrays through affine `windows`.
2. `loops/` fuses terms into loop nests. A *kernel* is one compiled function of a few nests, and a
   *routine* is the list of kernels of one body.
3. `codegen/` generates each kernel's source, compiles it with LLVM, caches it, and calls it.
4. The `linker` lays out a whole function as a `script`: a list of kernel calls on buffers that
   `memory` assigns, with the interpreter for all other nodes. `repeats` lays out scans.

A *procedure* is a kernel with hand-written source, for work that is no loop over independent
entries: `procedures` (running sums, searches), `sparse` products, solves with `factors` and
`dense_factors`, matrix products (`contractions`, `tiles`) and FFTs (`fourier`, `butterflies`).

A complex value is two real arrays, its *planes*; `complex_functions` has the formulas on them.
`functions` lists the scalar functions of kernels. `processor` and `threads` describe the machine.
`staging/` makes a kernel from a Python method, for the loop of the ODE integrators.
"""
