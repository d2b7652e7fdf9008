"""`np.matrix` operands give what NumPy gives."""

import copy
import operator

import numpy as np
import pytest
import scipy.sparse as sp
from plainly import agrees

import tapekit as tk

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")

# `a` and `v` are taped arrays, `P` is a plain matrix, `p` a plain array, and `M` is `a + P`.
USES = """
a * P; P * a; v * P; P * v[:, None]; v[0] * P; P * v[0]; a / P; a @ P; P @ v; (a - P) * a
M * M; M * a; a * M; p * M; M * p; M * P; P * M; 2 * M / 3; M ** 2; M ** -1; (-M) * abs(M)
np.multiply(p, M) * a; np.multiply(a, P) * a; np.exp(M) * a; np.maximum(P, a) * a; a ** P * a
M[0]; M[:, 1]; M[0, 1]; M[[1, 0], 0]; M[0] * a; M[M > 2]; [row for row in M][1]; (M > 2) * a
M.T * a; M.I * a; M.H; M.A * a; M.A1; M.getA() * a; M.ravel(); M.flatten(); M.copy() * a
M.sum(); M.sum(1); M.mean(axis=0); np.sum(M, 0); M.max(1); M.diagonal(); M.reshape(4); M.trace()
np.asarray(M) * a; np.array(M)[:, 0]; np.asanyarray(M) * a; np.ravel(M); np.squeeze(M[:, 0])
np.dot(v, P); np.dot(M, v); np.hstack([a, P])[0]; np.concatenate([M, a]) * a; np.diag(M)
np.linalg.solve(M, a) * a; np.linalg.inv(M) * a; np.linalg.norm(M); np.where(M > 2, M, 0) * a
S * M; M * S; S @ M * a; (S + a) * a; (a / S.sum(1))[:, 0]; S * (v[None].T / S.sum(1))
np.asmatrix(v).T * v; np.zeros_like(M)[0] + M[0]; (np.ones((2, 2)) + P) * a
~(M > 2) * a; np.split(M, 2)[1] * a; np.linalg.qr(M)[1] * a; a if M[:1, :1] > 0 else -a
np.ones_like(M) * a; np.full_like(P, v[0]) * a; np.r_[M, a] * a; np.c_[v, M[:, 0]] * a
np.matrix([[v[0], 1], [2, v[1]]]) * a; a * isinstance(M, np.matrix); M * v[:1][None].repeat(2, 0)
"""


@pytest.mark.parametrize("text", USES.strip().replace("\n", "; ").split("; "))
def test_as_in_numpy(text):
    def model(x, module):
        P, a = np.matrix([[1.0, 2], [3, 5]]), x.reshape(2, 2) ** 2
        names = {"P": P, "p": P.A + 1, "S": sp.csr_matrix(P), "a": a, "v": x[:2], "M": a + P}
        return eval(text, {"np": module, **names})

    agrees(model)


def test_writes():
    def model(x, _):
        a = x.reshape(2, 2).copy()
        P = np.matrix([[1.0, 2], [3, 5]])
        M = a + P
        row, before = M[0], copy.copy(M)
        M[:, 0] = M[:, 1] / 2
        M += a
        M *= P
        M.A[0, 1] = x[0]
        a *= P
        a[1] = row
        return M + a * before

    agrees(model)


def test_what_cannot_be_told_from_an_elementwise_product_is_refused():
    with tk.push_tape(), pytest.raises(tk.TapeError, match=r"np\.matrix"):
        operator.mul(np.ones((2, 2)), tk.array(np.eye(2)) + np.matrix(np.ones((2, 2))))
