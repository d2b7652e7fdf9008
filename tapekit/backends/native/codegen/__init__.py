"""All that needs Numba or LLVM.

`printing` writes a kernel as source, whose names `intrinsics` and `exponentials` define. `cache`
gives the address of its machine code, and `driver` calls lists of such addresses.
"""
