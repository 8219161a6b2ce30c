"""Linear algebra: the array API standard's extension, with NumPy's further functions."""

from pumice.array.functions.contractions import cross, matmul, tensordot, vecdot
from pumice.array.functions.manipulation import matrix_transpose
from pumice.array.linalg.eigen_svd import (
    eig,
    eigh,
    eigvals,
    eigvalsh,
    lstsq,
    matrix_rank,
    pinv,
    svd,
    svdvals,
)
from pumice.array.linalg.factorizations import cholesky, det, lu, qr, slogdet
from pumice.array.linalg.norms import cond, matrix_norm, norm, vector_norm
from pumice.array.linalg.products import diagonal, matrix_power, multi_dot, outer, trace
from pumice.array.linalg.solvers import inv, solve, solve_triangular, tensorinv, tensorsolve
from pumice.core.errors import LinAlgError

__all__ = [
    "LinAlgError",
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "lu",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "tensorinv",
    "tensorsolve",
    "trace",
    "vecdot",
    "vector_norm",
]
