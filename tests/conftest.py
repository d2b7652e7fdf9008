import os
import shutil

import pyadjoint
import pytest

from tapekit.solvers import banded, direct, supernodal

LIBRARIES = {k.__name__: k for k in supernodal.LIBRARIES if k.is_installed()}


@pytest.fixture(autouse=True)
def pyadjoint_state():
    """pyadjoint's working tape and recording flag belong to the process."""
    with pyadjoint.set_working_tape(), pyadjoint.stop_annotating():
        pyadjoint.tape._working_tape = None
        yield


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache of compiled kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TAPEKIT_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(params=["LAPACK", "SuperLU", *LIBRARIES])
def back_end(request, monkeypatch):
    """Each direct solver that is installed, also for matrices that are too small to pay for it."""
    library = LIBRARIES.get(request.param)
    monkeypatch.setattr(direct, "library_for", lambda pattern, front: library)
    if request.param != "LAPACK":
        monkeypatch.setattr(banded, "_WIDEST", -1)
        monkeypatch.setattr(banded, "_LARGEST_REORDERED", 0)
    # A pattern keeps its analysis under this key, and may have outlived an earlier test.
    monkeypatch.setattr(direct, "_Analysis", type("_Analysis", (direct._Analysis,), {}))
    return request.param


@pytest.fixture(scope="session")
def program():
    """Finds a system program. A user's machine may lack it; CI may not."""

    def find(*names):
        path = next(filter(None, map(shutil.which, names)), None)
        if path is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
        return path

    return find
