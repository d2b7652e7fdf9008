"""The names that rewritten code calls."""

from tapekit.hook.calls import adapted, array_protocol, kept
from tapekit.hook.scalars import read_back
from tapekit.hook.type_tests import asking, is_type, is_type_in, tried, typing, typing_to_compare

__all__ = [
    "adapted",
    "array_protocol",
    "asking",
    "is_type",
    "is_type_in",
    "kept",
    "read_back",
    "tried",
    "typing",
    "typing_to_compare",
]
