"""All that needs LLVM.

`printing` writes a kernel as source, and `translation` turns that into LLVM IR. `intrinsics`
defines the names that it calls, with `exponentials`, `libm` and `blas`. `cache` gives the address
of its machine code, and `driver` calls lists of such addresses.
"""
