import copy
import pickle

import pytest

from tapekit.pickling import users


@pytest.fixture(
    params=[lambda f: pickle.loads(pickle.dumps(f)), copy.deepcopy], ids=["pickle", "deepcopy"]
)
def clone(request):
    return request.param


@pytest.fixture(autouse=True)
def only_pythons_pickle(monkeypatch):
    """Another test may have imported a package that brings cloudpickle."""
    monkeypatch.setattr(users, "_by_value", lambda: None)
