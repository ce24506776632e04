"""The weights enter the new program as parameters, so that one loaded program serves every draw."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, reduce
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from bbstan.frontend import Program, ast
from bbstan.frontend.ast import Expr, Stmt, Symbol
from bbstan.frontend.naming import choose_prefix
from bbstan.frontend.rewriting import (
    build_expression,
    build_statements,
    create_type_spec,
    refer_to_symbol,
    rewrite_expression,
)
from bbstan.frontend.signatures import split_names
from bbstan.frontend.types import MATRIX, REAL, VECTOR, Type, to_real_type
from bbstan.numerics.arrays import Floats, Ints
from bbstan.transforms.outputs.layout import RowGroup, WeightLayout
from bbstan.transforms.outputs.values import RowAxis, compute_key

WEIGHT_SCOPE = "weights"
"""The `Symbol.scope` of the parameters and function arguments through which weights are passed."""

_SHARE_TOLERANCE = 0.01
"""How far from 1 the sum of rounded shares may be."""
_SELECTION_FUNCTIONS = split_names("head tail segment reverse size rows")


class _Parameter(NamedTuple):
    declaration: ast.Declare
    compute_values: Callable[[Floats], Floats]
    """Maps an array (draws, weights) to an array (draws, elements of the parameter)."""


class WeightInputs:
    """The parameters and data that the new program declares beyond the original's, and their values."""

    def __init__(
        self, program: Program, data: Mapping[str, Any], layout: WeightLayout, weight_variable: str | None
    ) -> None:
        self.program, self.data, self.layout = program, data, layout
        self.prefix = choose_prefix(program)
        self.weight_variable = weight_variable
        """The program's declared vector of weights. It holds its data times each draw's weights."""
        self.requires_reload = weight_variable in program.find_identifiers(
            "transformed data", "parameters", "transformed parameters"
        )
        """True if fixed values read `weight_variable`, so that each draw must load the program with new data."""
        self._symbols = {
            node.name: node.symbol for node in program.get_declarations("data", "transformed data")
        }
        self._parameters: list[_Parameter] = []
        self.group_axes = [self._add_group(number, group) for number, group in enumerate(layout.groups)]
        """The axis of each of `layout.groups`."""
        self.normalised_shares: dict[Symbol, ast.Name] = {}
        self._element_identities: dict[int, Expr] = {}
        self.element_axes = {name: self._add_element_weights(name) for name in layout.elements}
        """The axis of each variable that has one weight per element."""
        self.weighted_data = {name: self._add_tally(name) for name in layout.count_variables}
        """For each data variable whose values change with the weights, the parameter that replaces it."""
        if weight_variable and not self.requires_reload and weight_variable not in self.weighted_data:
            self.weighted_data[weight_variable] = self._add_weighted_copy(
                weight_variable, lambda weights: weights * data[weight_variable]
            )

    @property
    def parameter_declarations(self) -> list[ast.Declare]:
        return [parameter.declaration for parameter in self._parameters]

    def extend_points(self, points: Floats, weights: Floats) -> Floats:
        """Append to each unconstrained point the values of the new parameters under that row of `weights`."""
        return np.hstack([points, *(parameter.compute_values(weights) for parameter in self._parameters)])

    @cached_property
    def simulation_share(self) -> ast.Name:
        """The share `s` of each weight that the first of two simulations takes.

        It solves `(s^2 + (1 - s)^2) * sum(w^2) = sum(w)`, or comes as near as it can: 1 at unit weights, and about
        one half under the bootstrap.
        """

        def compute_share(weights: Floats) -> Floats:
            ratio = weights.sum(axis=1, keepdims=True) / np.square(weights).sum(axis=1, keepdims=True)
            return (1 + np.sqrt(np.clip(2 * ratio - 1, 0, 1))) / 2

        return self._add_parameter("share", REAL, [], compute_share)

    def find_effect_axes(self) -> set[str]:
        """Return the keys of the axes that run along group effects, and not along the rows of an outcome."""
        declarations = self.program.get_declarations("parameters")
        parameter_sizes = {compute_key(size) for node in declarations for size in node.symbol.shape}
        axes = [
            axis
            for group, axis in zip(self.layout.groups, self.group_axes, strict=True)
            if not group.variables
        ]
        if self.weight_variable or any(compute_key(axis.length) not in parameter_sizes for axis in axes):
            return set()
        return {axis.key for axis in axes}

    def find_unit_axes(self) -> dict[str, str]:
        """Map each axis in long format, whose rows share weights, to the axis with one element for each weight."""
        columns = {
            axis.key: group.columns for group, axis in zip(self.layout.groups, self.group_axes, strict=True)
        }
        is_unique = {key: len(np.unique(indices)) == len(indices) for key, indices in columns.items()}
        return {
            row_key: unit_key
            for row_key, unit_key in permutations(sorted(columns), 2)
            if is_unique[unit_key]
            and not is_unique[row_key]
            and np.isin(columns[row_key], columns[unit_key]).all()
        }

    def normalise_shares(self, symbol: Symbol, axis: RowAxis) -> ast.Name | None:
        """Return a parameter that rescales a column of shares to a weighted sum of 1. None for any other column."""
        values = np.asarray(self.data.get(symbol.name, 0))
        is_shares = symbol.type.base != "int" and values.ndim == 1 and values.dtype.kind == "f"
        if (
            not is_shares
            or axis not in self.group_axes
            or not np.isclose(values.sum(), 1, atol=_SHARE_TOLERANCE)
            or values.min() <= 0
        ):
            return None
        if symbol not in self.normalised_shares:
            columns = self.layout.groups[self.group_axes.index(axis)].columns
            self.normalised_shares[symbol] = self._add_weighted_copy(
                symbol.name, lambda weights: values * values.sum() / (weights[:, columns] @ values)[:, None]
            )
        return self.normalised_shares[symbol]

    def _add_parameter(
        self, stem: str, value_type: Type, shape: Sequence[Expr], compute_values: Callable[[Floats], Floats]
    ) -> ast.Name:
        symbol = Symbol(self.prefix + stem, value_type, WEIGHT_SCOPE)
        declaration = ast.Declare(create_type_spec(value_type, shape), symbol.name, symbol=symbol)
        self._parameters.append(_Parameter(declaration, compute_values))
        return refer_to_symbol(symbol)

    def _add_group(self, number: int, group: RowGroup) -> RowAxis:
        columns: Ints | slice = group.columns
        if len(group.columns) and (np.diff(group.columns) == 1).all():
            columns = slice(group.columns[0], group.columns[-1] + 1)  # Indexing by a slice does not copy.
        size = parse_sizes(group)[0]
        vector = self._add_parameter(f"weight_{number}", VECTOR, [size], lambda weights: weights[:, columns])
        # Rounded, so that weights of mean 1 sum to exactly the number of rows.
        total = self._add_parameter(
            f"total_{number}",
            REAL,
            [],
            lambda weights: weights[:, columns].sum(axis=1, keepdims=True).round(8),
        )
        return RowAxis(vector, length=size, total=total)

    def _add_element_weights(self, name: str) -> RowAxis:
        shape, columns = self._symbols[name].shape, self.layout.elements[name].ravel(order="F")
        matrix = self._add_parameter(f"elements_{name}", MATRIX, shape, lambda weights: weights[:, columns])
        identity = self._element_identities.setdefault(columns[0], matrix)
        return RowAxis(matrix, identity, length=shape[1], is_per_element=True)

    def _add_tally(self, name: str) -> ast.Name:
        tally, element_count = self.layout.count_variables[name], np.size(self.data[name])
        return self._add_weighted_copy(name, lambda weights: tally.compute_totals(weights, element_count))

    def _add_weighted_copy(self, name: str, compute_values: Callable[[Floats], Floats]) -> ast.Name:
        symbol = self._symbols[name]
        return self._add_parameter(
            f"weighted_{name}", to_real_type(symbol.type), symbol.shape, compute_values
        )

    # Transformed data are computed before the parameters exist. Where that block selects rows, it tracks each row's
    # index in the concatenation of all groups' weights, and the later blocks look the weights up.

    @property
    def extra_data(self) -> dict[str, Any]:
        """The values of `data_declarations`."""
        values: dict[str, Any] = {}
        start = 1
        for name, group in zip(self._index_names, self.layout.groups, strict=False):
            values |= {name: start + np.arange(len(group.columns)), f"{name}_count": len(group.columns)}
            start += len(group.columns)
        return values

    @property
    def data_declarations(self) -> list[Stmt]:
        template = "int $count; array[$count] int $name;"
        return [
            declaration
            for name in self._index_names
            for declaration in build_statements(template, name=name, count=f"{name}_count")
        ]

    @property
    def _index_names(self) -> list[str]:
        group_count = len(self.group_axes) if self.program.has_block("transformed data") else 0
        return [f"{self.prefix}index_{number}" for number in range(group_count)]

    def convert_to_indices(self, weights: Expr) -> Expr | None:
        """Return the selection `weights` made from the indices, or None if it is not a plain selection."""
        indices = {
            compute_key(axis.weights): ast.Name(name)
            for axis, name in zip(self.group_axes, self._index_names, strict=True)
        }
        result = rewrite_expression(
            weights,
            lambda node, rebuilt: indices.get(node.name, node) if isinstance(node, ast.Name) else rebuilt,
        )
        is_selection = not any(
            isinstance(node, ast.Transpose)
            or (isinstance(node, ast.Call) and node.function not in _SELECTION_FUNCTIONS)
            for node in result.walk()
        )
        return result if is_selection and not reads_weights(result) else None

    def convert_to_weights(self, indices: Expr) -> Expr:
        vectors: list[Any] = [axis.weights for axis in self.group_axes]
        return ast.Index(reduce(lambda head, tail: ast.Call("append_row", (head, tail)), vectors), (indices,))


def reads_weights(node: ast.Node) -> bool:
    return any(symbol.scope == WEIGHT_SCOPE for symbol in node.symbols)


def parse_sizes(group: RowGroup) -> list[Expr]:
    return [build_expression(size) for size in group.sizes]
