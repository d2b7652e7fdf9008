"""A pickle holds private classes and bytecode, so only the code that wrote it may read it.

Every version has to keep `require` and `blank` under their names. A pickle begins with them.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from tapekit.errors import InputError


class VersionError(InputError, UnpicklingError):
    """Another version of tapekit or of Python made the pickle."""


@cache
def version() -> str:
    """The release does not tell two checkouts apart, so the source counts too."""
    from hashlib import sha256
    from importlib import metadata

    release, source, package = "unreleased", sha256(), Path(__file__).parent.parent
    with suppress(metadata.PackageNotFoundError):
        release = metadata.version("tapekit")
    for path in sorted(package.rglob("*.py"), key=Path.as_posix):
        source.update(path.read_bytes().replace(b"\r\n", b"\n"))
    python = "{}.{}".format(*sys.version_info)
    return f"tapekit {release} (source {source.hexdigest()[:12]}) on Python {python}"


class Stamp:
    """Unpickling it checks the version."""

    def __reduce__(self) -> tuple[Any, ...]:
        return require, (version(),)


def require(made_by: str) -> None:
    if made_by != version():
        raise VersionError(
            f"This pickle was made by {made_by}, and this is {version()}. A pickle is for worker "
            f"processes, and is no storage format. Install the same version in each process, or "
            f"record the model again. Store a point with np.save."
        )


def blank(stamp: Stamp | None, kind: type) -> Any:
    """An instance without state. The stamp comes first, since `kind` may not exist elsewhere."""
    return object.__new__(kind)
