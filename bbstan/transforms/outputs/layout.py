"""The mapping from a draw's weights to the rows and elements of a program's data."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from bbstan.numerics.arrays import Floats, Ints


@dataclass(frozen=True)
class RowGroup:
    """Rows with one weight each. An axis that is declared with one of `sizes` runs along these rows."""

    sizes: tuple[str, ...]
    """Size expressions, such as `N`. The first must be valid in the parameters block."""
    columns: Ints
    """For each row, the zero-based index of its weight in a draw's weights."""
    variables: frozenset[str] = frozenset()
    """The data variables that hold these rows. Read only where two groups have the same size."""


@dataclass(frozen=True)
class CountVariable:
    """A data variable that counts observations. Under weights, it is a weighted sum of contributions."""

    elements: Ints
    """For each contribution, the zero-based flat index (in C order) of the element that it is added to."""
    columns: Ints
    """For each contribution, the index of its weight."""
    amounts: Floats
    """Each contribution at weight 1. The trials of a binomial row have two: successes and failures."""

    def compute_totals(self, weights: Floats, element_count: int) -> Floats:
        """Return the variable's elements for each row of `weights`, as an array (draws, element_count)."""
        totals = np.zeros((element_count, len(weights)))
        np.add.at(totals, self.elements, (weights[:, self.columns] * self.amounts).T)
        return totals.T


@dataclass(frozen=True)
class WeightLayout:
    """Which weight belongs to each observation in the data."""

    groups: tuple[RowGroup, ...] = ()
    count_variables: Mapping[str, CountVariable] = field(default_factory=dict)
    """Data that count observations: successes, trials, frequencies, a number of censored units."""
    elements: Mapping[str, Ints] = field(default_factory=dict)
    """Two-dimensional data with one weight per element: the indices of the weights, in the variable's shape."""
    untraced_variables: frozenset[str] = frozenset()
    """Data whose observations cannot be traced to weights. A summary of them cannot be weighted."""
    totals: frozenset[str] = frozenset()
    """Transformed parameters that sum terms of the likelihood, and so are weighted in the model too."""
    multipliers: frozenset[str] = frozenset()
    """Transformed data that multiply the rows' log likelihoods, as survey weights and frequencies do."""

    @property
    def width(self) -> int:
        """The number of a draw's weights, up to the last that the layout refers to."""
        index_arrays = [source.columns for source in self.groups]
        index_arrays += [tally.columns for tally in self.count_variables.values()]
        index_arrays += self.elements.values()
        return 1 + max((int(indices.max(initial=-1)) for indices in index_arrays), default=-1)
