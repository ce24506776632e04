"""Polynomials in several variables, fitted by least squares and evaluated for many sets of coefficients."""

from itertools import combinations_with_replacement
from math import comb

import numpy as np

from bbstan.numerics.arrays import Floats


def count_coefficients(dims: int, degree: int) -> int:
    return comb(dims + degree, degree)


class Monomials:
    """The monomials in `dims` variables up to total `degree`, in order of increasing degree.

    Examples
    --------
    >>> Monomials(2, 2).evaluate_monomials(np.array([[2.0, 3.0]]))
    array([[1., 2., 3., 4., 6., 9.]])
    """

    def __init__(self, dims: int, degree: int) -> None:
        by_degree = [list(combinations_with_replacement(range(dims), order)) for order in range(degree + 1)]
        terms = [term for group in by_degree for term in group]
        index_of = {term: index for index, term in enumerate(terms)}
        self.degree, self.count = degree, len(terms)
        # Each monomial is a monomial of the previous degree times a variable.
        self._recurrences = [
            (np.array([index_of[term[:-1]] for term in group]), np.array([term[-1] for term in group]))
            for group in by_degree[1:]
        ]
        lower = terms[: self.count - len(by_degree[-1])]
        self._derivative_indices = np.array(
            [[index_of[tuple(sorted((*term, axis)))] for term in lower] for axis in range(dims)]
        )
        self._powers = np.array([[term.count(axis) + 1.0 for term in lower] for axis in range(dims)])

    def evaluate_monomials(self, points: Floats) -> Floats:
        """Return the value of every monomial at every point, with shape (points, monomials)."""
        values, offset = np.ones((self.count, len(points))), 1
        for lower, axes in self._recurrences:
            values[offset : offset + len(axes)] = values[lower] * points.T[axes]
            offset += len(axes)
        return np.ascontiguousarray(values.T)

    def evaluate_polynomials(self, coefficients: Floats, points: Floats) -> tuple[Floats, Floats]:
        """Return the value and the gradient of each row's polynomial at that row's point."""
        monomials = self.evaluate_monomials(points)
        derivatives = np.take(coefficients, self._derivative_indices, axis=1) * self._powers
        gradients = np.einsum("ijk,ik->ij", derivatives, monomials[:, : self._derivative_indices.shape[1]])
        return np.einsum("ij,ij->i", coefficients, monomials), gradients
