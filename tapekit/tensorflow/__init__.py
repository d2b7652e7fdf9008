"""TensorFlow on the tape, and functionals in TensorFlow.

`call` begins in `calling.py`, and makes one of the `traces`. The `audit` refuses what `lost_paths`
finds and `rules` cannot mend. `as_function` is in `exporting.py`. Both rest on `tapekit.bridges`.
"""

from tapekit.bridges import requiring as _requiring

with _requiring("tensorflow", "TensorFlow"):
    from tapekit.tensorflow.calling import call
    from tapekit.tensorflow.exporting import as_function

__all__ = ["as_function", "call"]
