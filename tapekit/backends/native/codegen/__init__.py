"""Code generation, and the calls of compiled kernels.

`printing` writes a kernel as source in a small subset of Python. `translation` turns that into LLVM
IR, with `vector_loops` for the inner loops. `intrinsics` defines the functions that the source may
call, from `instructions`, `exponentials`, `libm`, `lanes` and `blas`. `cache` compiles a source
once and gives its address, and `driver` calls lists of such addresses.
"""
