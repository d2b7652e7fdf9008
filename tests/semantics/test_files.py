"""What a model saves and reads back is no constant."""

import io

import numpy as np
import pytest
from plainly import record

import tapekit as tk
import tapekit.numpy as tnp
from tapekit.errors import InputError


def by_name(u, folder):
    np.save(folder / "u", u)
    return tnp.load(str(folder / "u.npy"))


def as_text(u, folder):
    with open(folder / "u.txt", "w") as file:
        np.savetxt(file, u)
    return tnp.loadtxt(fname=folder / "u.txt")


def in_an_archive(u, _):
    np.savez(file := io.BytesIO(), u=u)
    file.seek(0)
    with tnp.load(file) as archive:
        return archive["u"]


@pytest.mark.parametrize("through", [by_name, as_text, in_an_archive])
def test_a_file_does_not_cut_a_path_unseen(through, tmp_path):
    with pytest.raises(InputError, match=r"a result of np\.load"):
        record(lambda x: np.sum(x * through(x**2, tmp_path)), [1.0, 2.0])


@pytest.mark.parametrize("through", [by_name, as_text, in_an_archive])
def test_files_of_data_and_files_to_look_at_are_free(through, tmp_path):
    def model(x):
        data = through(tk.array([3.0, 4.0]) ** 2, tmp_path)
        assert through(x**2, tmp_path).tolist() == [1, 4]
        return data @ x

    assert record(model, [1.0, 2.0]).derivative().tolist() == [9, 16]
