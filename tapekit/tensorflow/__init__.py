"""TensorFlow on the tape, and functionals in TensorFlow.

`call` begins in `calling.py`, which makes an `operation` of one of the `traces`. The `audit`
refuses what `lost_paths` finds and `rules` cannot mend. `as_function` is in `exporting.py`.
"""

try:
    import tensorflow as _tensorflow  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        "tapekit.tensorflow needs TensorFlow. Install it with: pip install 'tapekit[tensorflow]'",
        name="tensorflow",
    ) from _error

from tapekit.tensorflow.calling import call
from tapekit.tensorflow.exporting import as_function

__all__ = ["as_function", "call"]
