"""PyTorch on the tape, and functionals in PyTorch.

`call` begins in `calling.py`. There `recording` writes down a function's operations as a `program`,
which `traces` differentiates. `as_function` is in `exporting.py`. Both rest on `tapekit.bridges`.
"""

from tapekit.bridges import requiring as _requiring

with _requiring("torch", "PyTorch"):
    from tapekit.torch.calling import call
    from tapekit.torch.exporting import as_function

__all__ = ["as_function", "call"]
