"""Text that can be printed, whatever the encoding of standard output."""

import sys

_IN_ASCII = {
    **dict(zip("├└│─×–µ█›·", "+`|-x-u#>.")),
    "→": "->",
    "…": "...",
}


def printable(text: str) -> str:
    """Characters that standard output cannot encode become ASCII look-alikes, or else escapes."""
    if text.isascii() or _encodes(text):
        return text
    return "".join(c if _encodes(c) else _IN_ASCII.get(c) or ascii(c)[1:-1] for c in text)


def _encodes(text: str) -> bool:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        text.encode(encoding, getattr(sys.stdout, "errors", None) or "strict")
    except UnicodeEncodeError:
        return False
    return True
