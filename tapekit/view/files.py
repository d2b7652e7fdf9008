"""Writes an export whole or not at all."""

from __future__ import annotations

import os
from pathlib import Path
from uuid import uuid4

from tapekit.errors import TapeError


class ExportError(TapeError, OSError):
    """A picture could not be written."""


def write(path: Path, *parts: bytes) -> None:
    """Whatever was at `path` stays until the new file is complete."""
    try:
        path = path.resolve()
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise OSError("it is read-only, or no ordinary file")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".tapekit-{uuid4().hex}")
        try:
            with draft.open("xb") as file:
                file.writelines(parts)
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        if isinstance(error, FileExistsError | NotADirectoryError):
            reason = "a file stands where a directory is needed"
        raise ExportError(f"Cannot write {path}: {reason}. Choose another path.") from error
