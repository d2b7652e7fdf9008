"""Without its framework, a bridge names the extra to install."""

import sys

import pytest

import tapekit as tk


@pytest.mark.parametrize("name", ["torch", "jax", "tensorflow"])
def test_the_error_names_the_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"tapekit.{name}", raising=False)
    monkeypatch.delitem(vars(tk), name, raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'tapekit\[{name}\]'"):
        getattr(tk, name)
