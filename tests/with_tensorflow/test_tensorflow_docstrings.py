"""The docstrings of `tapekit.tensorflow` are whole, and their examples run."""

import docstrings
import pytest

PUBLIC = docstrings.public("tapekit.tensorflow")


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring(name):
    assert docstrings.missing(PUBLIC[name]) == []
    assert docstrings.failures(PUBLIC[name]) == ""
