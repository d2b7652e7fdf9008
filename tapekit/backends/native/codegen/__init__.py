"""All that needs LLVM.

`printing` writes a kernel as source, and `translation` turns that into LLVM IR, with `vector_loops`
for its inner loops. `intrinsics` defines the names that it calls, with `exponentials`, `libm`,
`lanes` and `blas`. `cache` gives the address of its machine code, and `driver` calls lists of such
addresses.
"""
