"""Independent groups and their nested levels, derived from the effects that each term reads.

A cell is a set of one variable's elements that belong to the same block, such as a column of `z[K, J]`. Terms and
cells form a bipartite graph, whose connected components are the groups.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from bbstan.numerics.arrays import Bools, Ints
from bbstan.numerics.quadrature.incidence import MAX_PATH_LENGTH, Incidence
from bbstan.numerics.quadrature.tree import EffectTree

NO_INDEX = -1


@dataclass(frozen=True)
class VariableCells:
    """One variable's cells, and the terms that read them."""

    coordinates: Ints
    """(cells, elements of a cell)."""
    terms: Ints
    cells: Ints
    """`terms[i]` reads `cells[i]`."""
    is_factor: bool
    """Whether each term reads at most one cell, as with the levels of a grouping factor."""
    defines_groups: bool = True
    """False for missing values and predictions, which only join the groups that other variables define."""

    @classmethod
    def from_incidence(cls, coordinates: Ints, incidence: Incidence) -> "VariableCells":
        """Index the cells by the axes on which each term reads a single index, or else make each element a cell.

        `coordinates` must be consecutive, and have the variable's shape.
        """
        indices = np.unravel_index(incidence.coordinates - coordinates.flat[0], coordinates.shape)
        factor_axes = [
            axis
            for axis, index in enumerate(indices)
            if coordinates.shape[axis] > 1 and _is_single_valued(incidence.terms, index)
        ]
        axes = factor_axes or list(range(coordinates.ndim))
        shape = [coordinates.shape[axis] for axis in axes]
        cells = np.ravel_multi_index([indices[axis] for axis in axes], shape)
        cell_coordinates = np.moveaxis(coordinates, axes, range(len(axes))).reshape(int(np.prod(shape)), -1)
        return cls(cell_coordinates, incidence.terms, cells, bool(factor_axes))

    def __len__(self) -> int:
        return len(self.coordinates)

    def add_pairs(self, terms: Ints, cells: Ints) -> "VariableCells":
        return replace(self, terms=np.append(self.terms, terms), cells=np.append(self.cells, cells))

    def map_terms_to_cells(self, term_count: int) -> Ints:
        """Return the cell of a factor that each term reads, or NO_INDEX."""
        cell_of_term = np.full(term_count, NO_INDEX)
        cell_of_term[self.terms] = self.cells
        return cell_of_term


def _is_single_valued(keys: Ints, values: Ints) -> bool:
    """Return whether equal keys have equal values."""
    table = np.zeros(keys.max(initial=0) + 1, dtype=values.dtype)
    table[keys] = values
    return bool((table[keys] == values).all())


@dataclass(frozen=True)
class Nesting:
    """A tree of effects, with the maps from its effects to coordinates and from terms to its blocks."""

    tree: EffectTree
    coordinates: Ints
    """The coordinate of each of the tree's effects. NO_INDEX pads a block that is narrower than its level."""
    block_of_term: Ints
    """NO_INDEX for a term that reads no effect and is not an observation."""
    effect_group_count: int
    """The number of groups that have effects. Each later group is a single observation that reads no effect."""


def find_nesting(variables: Sequence[VariableCells], is_observation: Bools) -> Nesting | None:
    """Arrange the variables' cells in a tree. Return None if they form no independent groups.

    The top level holds the factors that have one cell in each connected component. Removing those factors splits the
    components into the blocks of the next level, and so on.

    Parameters
    ----------
    variables : sequence of VariableCells
    is_observation : array of bool
        One element for each term.
    """
    graph = _CellGraph(variables, is_observation)
    level_parents: list[Ints] = []
    level_coordinates: list[Ints] = []
    block_of_cell, is_remaining = np.full(graph.cell_count, NO_INDEX), np.ones(graph.cell_count, dtype=bool)
    parent_labels = None
    while is_remaining.any():
        labels = graph.label_components(is_remaining)
        top_factors = graph.find_top_factors(labels, is_remaining)
        is_in_level = np.isin(graph.variable_of_cell, top_factors) if top_factors else is_remaining
        if parent_labels is None:
            top_groups = graph.order_groups(labels, is_in_level)
            if top_groups is None:
                return None
            groups = top_groups
            labels, parents = groups.group_of_cell, np.arange(groups.count)
        else:
            labels, parents = _order_by_parent(labels, parent_labels, is_remaining)
        coordinates = graph.build_level_coordinates(labels, is_in_level, len(parents))
        if coordinates is None:
            return None
        # With no factor at the top, a few wide components are a crossed design with some empty combinations.
        min_group_count = 2 if top_factors else max(2, len(coordinates))
        if parent_labels is None and groups.observed_count < min_group_count:
            return None
        block_of_cell[is_in_level] = sum(map(len, level_parents)) + labels[is_in_level]
        level_parents.append(parents)
        level_coordinates.append(coordinates)
        is_remaining, parent_labels = is_remaining & ~is_in_level, labels
    widths = [len(coordinates) for coordinates in level_coordinates]
    if sum(widths) > MAX_PATH_LENGTH:
        return None

    # A term belongs to the deepest block that it reads, which has the highest index.
    block_of_term = np.full(len(is_observation), NO_INDEX)
    np.maximum.at(block_of_term, graph.terms, block_of_cell[graph.cells])
    block_of_term[graph.is_isolated] = groups.group_of_isolated_term
    all_coordinates = np.concatenate([coordinates.ravel() for coordinates in level_coordinates])
    return Nesting(
        EffectTree(level_parents, widths), all_coordinates, block_of_term, groups.effect_group_count
    )


@dataclass(frozen=True)
class _Groups:
    """The top level's blocks, in their final order."""

    group_of_cell: Ints
    group_of_isolated_term: Ints
    count: int
    effect_group_count: int
    observed_count: int
    """Of the groups with effects, the number that have an observation."""


class _CellGraph:
    """The cells of all variables, indexed consecutively. `terms[i]` reads `cells[i]`."""

    def __init__(self, variables: Sequence[VariableCells], is_observation: Bools) -> None:
        self.variables, self.is_observation = variables, is_observation
        offsets = np.cumsum([0, *map(len, variables)])
        self.cell_count = int(offsets[-1])
        self.variable_of_cell = np.repeat(np.arange(len(variables)), np.diff(offsets))
        self.defines_groups = np.array([variable.defines_groups for variable in variables])[
            self.variable_of_cell
        ]
        self.terms = np.concatenate([variable.terms for variable in variables])
        self.cells = np.concatenate(
            [variable.cells + offsets[index] for index, variable in enumerate(variables)]
        )
        self.parallel_edges = self._find_parallel_edges(offsets)
        self._attach_predictions()
        self.is_isolated = is_observation & (np.bincount(self.terms, minlength=len(is_observation)) == 0)
        """Which terms are observations that read no cell."""

    def _find_parallel_edges(self, offsets: Ints) -> Ints:
        """Return edges, (2, edges), between the cells of factors that share an index, as `alpha[j]` and `beta[j]` do.

        They keep a group connected even if it has no observation.
        """
        edges = [np.empty((2, 0), dtype=np.intp)]
        factors = [index for index, variable in enumerate(self.variables) if variable.is_factor]
        for indices in combinations(factors, 2):
            first, second = (self.variables[index] for index in indices)
            if len(first) == len(second):
                first_cells = first.map_terms_to_cells(len(self.is_observation))
                second_cells = second.map_terms_to_cells(len(self.is_observation))
                reads_both = (first_cells != NO_INDEX) & (second_cells != NO_INDEX)
                if reads_both.any() and (first_cells[reads_both] == second_cells[reads_both]).all():
                    edges.append(offsets[list(indices), None] + np.arange(len(first)))
        return np.hstack(edges)

    def _attach_predictions(self) -> None:
        """Connect each prediction that has no group to an arbitrary observation, so that it takes no separate weight.

        Its density integrates to 1, so it does not change the integral of that observation's group.
        """
        if self.defines_groups.all() or not self.is_observation.any():
            return
        labels = self.label_components(np.ones(self.cell_count, dtype=bool))
        attached_labels = np.append(
            labels[self.defines_groups], labels[self.cells[self.is_observation[self.terms]]]
        )
        unique_labels, first_cells = np.unique(labels, return_index=True)
        unattached_cells = first_cells[~np.isin(unique_labels, attached_labels)]
        self.terms = np.append(
            self.terms, np.resize(np.flatnonzero(self.is_observation), len(unattached_cells))
        )
        self.cells = np.append(self.cells, unattached_cells)

    def label_components(self, is_included: Bools) -> Ints:
        """Return each cell's component in the subgraph of included cells. Each other cell is its own component."""
        terms, cells = self.terms[is_included[self.cells]], self.cells[is_included[self.cells]]
        edges = self.parallel_edges[:, is_included[self.parallel_edges].all(axis=0)]
        representative_cell = np.zeros(len(self.is_observation), dtype=np.intp)
        representative_cell[terms] = cells
        sources, targets = np.append(representative_cell[terms], edges[0]), np.append(cells, edges[1])
        return _label_connected_components(self.cell_count, sources, targets)

    def find_top_factors(self, labels: Ints, is_included: Bools) -> list[int]:
        """Return the indices of the included factors that have at most one cell in each component."""
        return [
            index
            for index in np.unique(self.variable_of_cell[is_included])
            if self.variables[index].is_factor
            and np.bincount(labels[self.variable_of_cell == index]).max() == 1
        ]

    def order_groups(self, labels: Ints, is_top_level: Bools) -> _Groups | None:
        """Order the components as the program indexes its first top-level factor, with isolated observations last.

        Returns None if a variable that defines groups lies within a single component.
        """
        if not self.defines_groups.any():
            return self._order_groups_by_row(labels)
        is_observed = np.bincount(self.cells[self.is_observation[self.terms]], minlength=self.cell_count) > 0
        is_leading, no_key = is_top_level & self.defines_groups, 2 * self.cell_count
        sort_keys = np.full(labels.max() + 1, no_key)
        np.minimum.at(sort_keys, labels[is_observed], self.cell_count + np.flatnonzero(is_observed))
        np.minimum.at(sort_keys, labels[is_leading], np.flatnonzero(is_leading))
        # A lower-level effect that no observation reads integrates to 1, so it can join the first group.
        sort_keys[sort_keys == no_key] = sort_keys.min()
        group_of_cell = np.unique(sort_keys, return_inverse=True)[1][labels]
        for index in np.unique(self.variable_of_cell[self.defines_groups]):
            if np.ptp(group_of_cell[self.variable_of_cell == index]) == 0:
                return None
        effect_group_count = int(group_of_cell.max()) + 1
        count = effect_group_count + int(self.is_isolated.sum())
        observed_count = len(np.unique(group_of_cell[is_observed]))
        return _Groups(
            group_of_cell, np.arange(effect_group_count, count), count, effect_group_count, observed_count
        )

    def _order_groups_by_row(self, labels: Ints) -> _Groups:
        """Order the components and the isolated observations together, by their first observation."""
        is_observed_pair = self.is_observation[self.terms]
        first_terms = np.full(labels.max() + 1, len(self.is_observation))
        np.minimum.at(first_terms, labels[self.cells[is_observed_pair]], self.terms[is_observed_pair])
        ranks = np.unique(np.append(first_terms, np.flatnonzero(self.is_isolated)), return_inverse=True)[1]
        count = int(ranks.max()) + 1
        return _Groups(ranks[labels], ranks[len(first_terms) :], count, count, count)

    def build_level_coordinates(self, labels: Ints, is_in_level: Bools, block_count: int) -> Ints | None:
        """Return the coordinates of one level, (width, blocks). Return None if a block exceeds MAX_PATH_LENGTH."""
        indices = np.unique(self.variable_of_cell[is_in_level])
        coordinates = np.concatenate([self.variables[index].coordinates.ravel() for index in indices])
        blocks = np.concatenate(
            [
                np.repeat(labels[self.variable_of_cell == index], self.variables[index].coordinates.shape[1])
                for index in indices
            ]
        )
        sizes = np.bincount(blocks, minlength=block_count)
        if sizes.max() > MAX_PATH_LENGTH:
            return None
        order = np.argsort(blocks, kind="stable")
        positions_in_block = np.arange(len(blocks)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        arranged = np.full((sizes.max(), block_count), NO_INDEX)
        arranged[positions_in_block, blocks[order]] = coordinates[order]
        return arranged


def _order_by_parent(labels: Ints, parent_labels: Ints, is_included: Bools) -> tuple[Ints, Ints]:
    """Relabel the components so that siblings are adjacent. Return each cell's label and each block's parent."""
    cell_count = len(labels)
    keys, ranks = np.unique(
        parent_labels[is_included] * cell_count + labels[is_included], return_inverse=True
    )
    ordered_labels = np.full(cell_count, NO_INDEX)
    ordered_labels[is_included] = ranks
    return ordered_labels, keys // cell_count


def _label_connected_components(node_count: int, sources: Ints, targets: Ints) -> Ints:
    """Label the components of an undirected graph, in the order of their lowest nodes.

    scipy.sparse.csgraph takes longer to import than a small multilevel bootstrap takes to run.
    """
    roots = np.arange(node_count)
    while (roots[sources] != roots[targets]).any():
        lower_roots, higher_roots = np.sort([roots[sources], roots[targets]], axis=0)
        np.minimum.at(roots, higher_roots, lower_roots)
        while (roots[roots] != roots).any():
            roots = roots[roots]
    return np.unique(roots, return_inverse=True)[1]
