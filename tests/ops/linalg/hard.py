"""Hard matrices, and each op's backward errors on them, measured in a wider type."""

import numpy as np
import torch
from torch import linalg


def _with_values(values, rows, columns, dtype, hermitian):
    u, v = (linalg.qr(torch.randn(n, len(values), dtype=dtype))[0] for n in (rows, columns))
    return u * values @ (u if hermitian else v).mH


def hard_matrices(rows, columns, dtype, kind="any", copies=1):
    """A batch of all the hard sorts. `kind` may be "regular", "hermitian" or "positive"."""
    count, wide = min(rows, columns), torch.complex128 if dtype.is_complex else torch.float64
    eps, steps = torch.finfo(dtype).eps, torch.linspace(0, 1, count, dtype=torch.float64)
    # Rounding the entries must leave a positive matrix positive, and no pivot of a regular one exactly zero.
    worst = eps * {"positive": 8 * count, "regular": 8}.get(kind, 1)
    spectra = [1 + steps, worst**steps, 1e-3**steps, 1 + steps.round(), steps * 0 + 1, 1 + 30 * eps * steps]
    if kind in ("any", "hermitian"):
        spectra += [steps.round(), (steps == 0) * 1.0, steps * 0]
    if kind == "hermitian":
        spectra += [steps - 0.5, 2 * steps.round() - 1]
    hermitian = kind in ("hermitian", "positive")
    found = [_with_values(values, rows, columns, wide, hermitian) for values in spectra for _ in range(copies)]
    found += [found[0] * 1e-30, found[0] * 1e30, torch.eye(rows, columns, dtype=wide)]
    i, j = torch.arange(rows).unsqueeze(1), torch.arange(columns)
    found.append(((i == j) * 2 - ((i - j).abs() == 1) * 1).to(wide))
    if kind in ("any", "hermitian"):
        found += [torch.ones(rows, columns, dtype=wide), 1 / (1 + i + j).to(wide), ((i + j) % 3 - 1).to(wide)]
    if not hermitian:
        plain = torch.randn(rows, columns, dtype=wide)
        found += [plain, plain * worst ** (j / columns), plain * worst ** (i / rows)]
    batch = torch.stack(found)
    return ((batch + batch.mH) / 2 if hermitian else batch).to(dtype)


def _wide(x):
    """Where NumPy has no type wider than float64, a float64 residual's own rounding is part of both sides."""
    x = x.resolve_conj().numpy()
    if x.dtype in (np.float32, np.complex64):
        return x.astype(np.result_type(x, np.float64))
    return x.astype(np.result_type(x, np.longdouble))


def _norm(x):
    return np.sqrt((np.abs(x) ** 2).sum((-2, -1)))


def _adjoint(x):
    return x.conj().swapaxes(-2, -1)


def _share(gap, size):
    return _norm(gap) / np.where(size == 0, 1, size)


def _skew(columns):
    count = columns.shape[-1]
    return _norm(_adjoint(columns) @ columns - np.eye(count)) / count**0.5


def _of_solution(a, b, x):
    return [_share(a @ x - b, _norm(a) * _norm(x))]


def _of_svd(a, u, s, vh):
    count = s.shape[-1]
    whole = u[..., :count] * s[..., None, :] @ vh[..., :count, :]
    return [_share(whole - a, _norm(a)), _skew(u), _skew(_adjoint(vh))]


def _of_least_squares(a, b, x):
    residual = b - a @ x
    return [_share(_adjoint(a) @ residual, _norm(a) * (_norm(a) * _norm(x) + _norm(residual)))]


# For each op: its function, the kind of matrix that it takes, and its errors from (*arguments, *results).
OPS = {
    "inv": (lambda a: [linalg.inv_ex(a)[0]], "regular", lambda a, x: _of_solution(a, np.eye(a.shape[-1]), x)),
    "solve": (lambda a, b: [linalg.solve_ex(a, b)[0]], "regular", _of_solution),
    "triangular": (
        lambda a, b: [linalg.solve_triangular(a, b, upper=True)],
        "positive",
        lambda a, b, x: _of_solution(np.triu(a), b, x),
    ),
    "lu": (linalg.lu, "any", lambda a, p, low, up: [_share(p @ low @ up - a, _norm(a))]),
    "cholesky": (lambda a: [linalg.cholesky(a)], "positive", lambda a, x: [_share(x @ _adjoint(x) - a, _norm(a))]),
    "qr": (linalg.qr, "any", lambda a, q, r: [_share(q @ r - a, _norm(a)), _skew(q)]),
    "eigh": (linalg.eigh, "hermitian", lambda a, w, v: _of_svd(a, v, w, _adjoint(v))[:2]),
    "svd": (linalg.svd, "any", _of_svd),
    "lstsq": (lambda a, b: [linalg.lstsq(a, b, driver="gelsd")[0]], "any", _of_least_squares),
}


def arguments_for(name, rows, columns, dtype, copies=1):
    a = hard_matrices(rows, columns, dtype, OPS[name][1], copies)
    return (a, torch.randn(len(a), rows, 2, dtype=dtype)) if name in ("solve", "triangular", "lstsq") else (a,)


def errors_of(name, args, results):
    """[measure, matrix], in units of eps."""
    errors = OPS[name][2](*map(_wide, (*args, *results)))
    return np.array(errors, float) / torch.finfo(args[0].dtype).eps
