"""Batches of symmetric arrow matrices and their Cholesky factors. The blocks are eliminated first.

With the blocks first, a matrix is L L' for L = [[inv(K), 0], [W, inv(R)]]. A factor stores K, W and R, so that using it
takes only products.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bbstan.numerics.arrays import Floats
from bbstan.numerics.sparse.layout import ArrowLayout

_MAX_ELEMENTWISE_SIZE = 12
"""A larger border goes to LAPACK, whose call for each matrix costs more than the arithmetic of a smaller one."""


@dataclass(frozen=True, eq=False)
class _ArrowArrays:
    layout: ArrowLayout
    blocks: Floats
    """Of shape (batch, slots, slots, blocks)."""
    coupling: Floats
    """Of shape (batch, border, slots * blocks) if dense, and (batch, slots * pairs) if sparse."""
    border: Floats
    """Of shape (batch, border, border)."""

    @property
    def arrays(self) -> tuple[Floats, Floats, Floats]:
        return self.blocks, self.coupling, self.border

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.layout, self.blocks[rows], self.coupling[rows], self.border[rows])

    def __setitem__(self, rows: Any, other: Self) -> None:
        self.blocks[rows], self.coupling[rows], self.border[rows] = other.arrays

    def get_diagonals(self) -> Floats:
        block_parts = np.einsum("biig->big", self.blocks)
        return self.layout.join_vectors(block_parts, np.einsum("bii->bi", self.border))


def _multiply_rows(vectors: Floats, matrices: Floats) -> Floats:
    """Multiply each row of `vectors` by its matrix, or all rows by a single one."""
    return vectors @ matrices[0] if len(matrices) == 1 else (vectors[:, None] @ matrices)[:, 0]


def _multiply_blocks(subscripts: str, blocks: Floats, parts: Floats) -> Floats:
    return blocks[:, 0] * parts if blocks.shape[1] == 1 else np.einsum(subscripts, blocks, parts)


class ArrowFactor(_ArrowArrays):
    """The Cholesky factors L of a batch of matrices. One that is not positive definite has a NaN determinant.

    The methods take rows of vectors: one for each matrix, or any number if the batch has a single matrix.
    """

    def compute_log_determinants(self) -> Floats:
        """Return log det L, which is half that of the matrix."""
        with np.errstate(all="ignore"):
            values = -np.log(self.get_diagonals()).sum(axis=1)
        return np.where(np.isfinite(values), values, np.nan)

    def transform_noise(self, noise: Floats) -> Floats:
        """Return inv(L') @ noise. For standard normal noise, its precision is the matrix."""
        layout = self.layout
        block_parts, border_parts = layout.split_vectors(noise)
        border_parts = _multiply_rows(border_parts, self.border)
        if layout.pairs is None:
            shifts = _multiply_rows(border_parts, self.coupling)
        else:
            products = self.coupling * border_parts[:, layout.sparse_indices[0]]
            shifts = (layout.summation_matrices[1] @ products.T).T
        block_parts -= shifts.reshape(block_parts.shape)
        return layout.join_vectors(_multiply_blocks("bijg,big->bjg", self.blocks, block_parts), border_parts)

    def whiten_gradients(self, gradients: Floats) -> Floats:
        """Return inv(L) @ gradients: the gradients with respect to the noise."""
        layout = self.layout
        block_parts, border_parts = layout.split_vectors(gradients)
        block_parts = _multiply_blocks("bijg,bjg->big", self.blocks, block_parts)
        flat_parts = block_parts.reshape(len(gradients), layout.blocks.size)
        if layout.pairs is None:
            border_parts -= _multiply_rows(flat_parts, self.coupling.swapaxes(1, 2))
        else:
            products = self.coupling * flat_parts[:, layout.sparse_indices[1]]
            border_parts -= (layout.summation_matrices[0] @ products.T).T
        return layout.join_vectors(flat_parts, _multiply_rows(border_parts, self.border.swapaxes(1, 2)))

    def solve(self, vectors: Floats) -> Floats:
        """Return inv(matrix) @ vectors."""
        return self.transform_noise(self.whiten_gradients(vectors))


def _invert_cholesky_elementwise(matrices: Floats) -> Floats:
    """Return the inverse Cholesky factors of matrices of shape (batch, size, size, count), row by row."""
    roots = np.zeros(matrices.shape)
    roots[:, 0, 0] = 1 / np.sqrt(matrices[:, 0, 0])
    for row in range(1, matrices.shape[1]):
        leading = roots[:, :row, :row]
        factor_row = np.einsum("bijg,bjg->big", leading, matrices[:, row, :row])
        pivots = 1 / np.sqrt(matrices[:, row, row] - np.einsum("big,big->bg", factor_row, factor_row))
        roots[:, row, :row] = np.einsum("bijg,big->bjg", leading, factor_row) * -pivots[:, None]
        roots[:, row, row] = pivots
    return roots


def _invert_cholesky(matrices: Floats) -> Floats:
    if not matrices.size:
        return matrices
    if matrices.shape[1] <= _MAX_ELEMENTWISE_SIZE:
        roots = _invert_cholesky_elementwise(np.ascontiguousarray(matrices.transpose(1, 2, 0))[None])[0]
        return np.ascontiguousarray(roots.transpose(2, 0, 1))
    from scipy.linalg.lapack import dpotrf, dtrtri

    roots = np.empty(matrices.shape)
    for index, matrix in enumerate(matrices):
        upper, status = dpotrf(matrix.T, overwrite_a=True)
        roots[index] = np.nan if status else dtrtri(upper, overwrite_c=True)[0].T
    return roots


class ArrowMatrix(_ArrowArrays):
    """A batch of symmetric matrices. The padding of a block holds the identity."""

    def add_diagonals(self, diagonals: Floats) -> "ArrowMatrix":
        blocks, border = self.blocks.copy(), self.border.copy()
        block_parts, border_parts = self.layout.split_vectors(diagonals)
        np.einsum("biig->big", blocks)[:] += block_parts
        np.einsum("bii->bi", border)[:] += border_parts
        return ArrowMatrix(self.layout, blocks, self.coupling, border)

    @np.errstate(all="ignore")
    def factorize(self) -> ArrowFactor:
        layout, count = self.layout, len(self)
        roots = _invert_cholesky_elementwise(self.blocks)
        if layout.pairs is None:
            links = self.coupling.reshape(count, len(layout.border), *layout.blocks.shape)
            coupling = np.einsum("bijg,brjg->brig", roots, links).reshape(self.coupling.shape)
            reductions = coupling @ coupling.swapaxes(1, 2)
        else:
            from scipy.sparse import csr_array

            links = self.coupling.reshape(count, len(layout.blocks), layout.pairs.shape[1])
            coupling = np.einsum("bijp,bjp->bip", roots[..., layout.pairs[0]], links).reshape(count, -1)
            reductions = np.empty(self.border.shape)
            for index, values in enumerate(coupling):
                matrix = csr_array((values, layout.sparse_indices), (len(layout.border), layout.blocks.size))
                reductions[index] = (matrix @ matrix.T).toarray()
        return ArrowFactor(layout, roots, coupling, _invert_cholesky(self.border - reductions))
