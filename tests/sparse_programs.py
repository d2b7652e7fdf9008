"""Random programs that build, share, change and look into sparse matrices, as lines of Python."""

import copy
import warnings

import numpy as np
import scipy.sparse
from sparse_checks import FORMATS, P

# ruff: noqa: SIM905
STARTS = [
    "sp.{cls}(np.diag(x))",
    "sp.{cls}(x[:, None] * P)",
    "sp.diags_array(x)",
    "sp.diags([x, x[:2]], [0, 1], format='{format}')",
    "sp.{compressed}((x[[0, 1, 2, 0]], ([2, 0, 1, 2], [0, 1, 1, 0])), shape=(3, 3))",
    "sp.coo_array((1 * x, ([2, 0, 1], [0, 2, 1])), shape=(3, 3))",
    "sp.csr_matrix((1 * x, [2, 0, 1], [0, 2, 2, 3]), shape=(3, 3))",
    "x[0] * sp.{cls}(P)",
    "G.T @ sp.diags_array(x) @ G",
]
DERIVED = [
    *"A+B A-B A@B A+G G@A A.multiply(B) A.multiply(P) A.maximum(B) A.maximum(0) A.T".split(),
    *"2*A A*x[1] A/2 -A abs(A) A.copy() A.real A.conj() A.power(2) copy.copy(A) A+0".split(),
    "A.to{format}()",
    "A.asformat('{format}')",
    "sp.{cls}(A)",
    "A.multiply(x)",
    "A.tocsr()[[2, 0, 1]]",
    "A.tocsc()[:, ::-1]",
    "A[:, [1, 0, 2]]",
    "A[::-1]",
    "A.reshape(1, 9).reshape(3, 3)",
    "sp.tril(A)",
    "sp.triu(A, 1, format='{format}')",
    "sp.hstack([A, B]).tocsr()[:, 1:4]",
    "sp.bmat([[A, None], [G, B]], format='csr')[2:5, 1:4]",
    "sp.block_diag([A, B], format='csc')[1:4, 1:4]",
    "sp.kron(A, B, format='csr')[:3, 2:5]",
    "sp.kron(sp.eye(2), A).tocsr()[1:4, 1:4]",
    "sp.kronsum(A, B).tocsr()[:3, :3]",
    "sp.csr_array((2 * A.data, A.indices.copy(), A.indptr.copy()), shape=(3, 3))",
    "sp.csc_array((A.data, (A.row, A.col)), shape=(3, 3))",
]
CHANGES = [
    *"A[0,1]=x[2] A[1,1]=0 A[0,:]=0 A[:,2]=x A[1,:]=B.tocsr()[[2],:] A*=x[0] A/=2".split(),
    *"A.setdiag(x) A.setdiag(0) A.eliminate_zeros() A.sum_duplicates() A.sort_indices()".split(),
    *"A.data*=2 A.data+=1 A.data=np.exp(A.data) A.data=A.data**2 A.data[:1]=x[1]".split(),
    "A[np.ix_([0, 2], [0, 1])] += x[:2] * P[:2, :2]",
    "A.data[A.indptr[1] : A.indptr[2]] = 0",
    "A.data[:] = np.sin(A.data)",
    "A.data -= A.data * B.data",
    "A.data[A.indices == 1] = 0",
    "m = A.data > 1; A.data *= 2; A.data[m] = 0",
    "m = A.data <= 0; A.data *= -1; A.data[~m] = x[0]",
]
LOOKS = [
    *"A.toarray() A.nnz A.data A.indices A.indptr A.row A.col A.count_nonzero()".split(),
    *"A.data.sum() (A.data>0).all() (A.data>=0).all() (A.data>1).any()".split(),
    *"A.tocoo().data A.tocsr().indices A.nonzero()[1] sp.find(A)[2] A.getnnz(0)".split(),
]


def random_program(seed, length=5):
    """Only lines that SciPy runs are kept."""
    rng, lines, count = np.random.default_rng(seed), [], 0
    middle = [[DERIVED, CHANGES][rng.integers(2)] for _ in range(length)]
    for choices in [STARTS, STARTS, *middle, LOOKS, LOOKS]:
        for _ in range(9):
            line = random_line(rng, choices, count)
            try:
                run([*lines, line], scipy.sparse, np.array([1.0, 2, 3]))
            except Exception:
                continue
            lines.append(line)
            count += "M.append" in line
            break
    return lines


def random_line(rng, choices, count):
    format, family = rng.choice(FORMATS), rng.choice(["array", "matrix"])
    classes = {"cls": f"{format}_{family}", "compressed": f"{rng.choice(FORMATS[1:4])}_{family}"}
    text = str(rng.choice(choices)).format(format=format, **classes)
    if choices is STARTS:
        return f"M.append({text})"
    chosen = f"A, B = M[{count - 1 - int(rng.random() < 0.3)}], M[{rng.integers(count)}]; "
    for name in "AB":
        if f"{name}.data" in text or f"{name}.ind" in text:
            chosen += f"assert {name}.format in ('csr', 'csc', 'coo'); "
    if choices is LOOKS:
        return f"{chosen}seen.append(1 * {text})"
    return chosen + (text if choices is CHANGES else f"M.append({text})")


def run(lines, sp, x):
    names = {"sp": sp, "x": x, "np": np, "copy": copy, "P": P, "M": [], "seen": [np.zeros(0)]}
    names["G"] = scipy.sparse.csr_array(P)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exec("\n".join(lines), names)
    return np.concatenate([np.ravel(part) + 0 * x[0] for part in names["seen"]])
