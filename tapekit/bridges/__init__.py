"""What the bridges to PyTorch, JAX and TensorFlow share. Nothing here imports a framework.

`call` begins in `calling.py`: the framework makes a `Trace` of the function, and that becomes one
`operation` of the tape. `as_function` begins in `exporting.py`, which gives a functional's
derivatives on plain arrays, and the rules by which a framework differentiates those.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


@contextmanager
def requiring(package: str, title: str) -> Iterator[None]:
    """Around the imports of a bridge."""
    try:
        import_module(package)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"tapekit.{package} needs {title}. Install it with: pip install 'tapekit[{package}]'",
            name=package,
        ) from error
    yield
