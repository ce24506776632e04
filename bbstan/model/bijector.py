"""Stan's constraint transforms. A parameters block is a stack of bijectors, so Stan computes all of it."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bbstan.data import prepare_data
from bbstan.engines.loading import DEFAULT_ENGINE, load_or_fall_back, validate_program
from bbstan.engines.protocol import LoadedProgram
from bbstan.engines.variants import extract_parameters_block, list_parameter_data
from bbstan.errors import ArgumentError
from bbstan.frontend import Program, Source, ast, get_data_variables, parse
from bbstan.model.rounding import project_rounded_values
from bbstan.numerics.arrays import (
    Bools,
    Floats,
    get_column_variable,
    split_into_variables,
    to_bracketed_name,
    to_row_matrix,
)
from bbstan.runtime.console import suppress_messages


def _format_data_declaration(name: str, value: Any) -> str:
    shape, is_integer = np.shape(value), np.asarray(value).dtype.kind in "iu"
    sizes = ", ".join(map(str, shape))
    if is_integer or len(shape) not in (1, 2):
        return f"{f'array[{sizes}] ' if shape else ''}{'int' if is_integer else 'real'} {name};"
    return f"{'vector' if len(shape) == 1 else 'matrix'}[{sizes}] {name};"


def _get_tuple_members(value: Any) -> Any:
    """Return a tuple's members in order. Stan's JSON writes a tuple as a mapping from "1", "2", ..."""
    return [value[key] for key in sorted(value, key=int)] if isinstance(value, Mapping) else value


def _store_value(flat: Floats, indexes: Any, value: Any) -> None:
    """Write `value` into `flat` at `indexes`, which has the same shape and structure."""
    # stanio holds a tuple in an array of objects, even a lone one.
    indexes, value = (item[()] if isinstance(item, np.ndarray) else item for item in (indexes, value))
    if isinstance(indexes, tuple) or indexes.dtype == object:
        for inner, item in zip(indexes, _get_tuple_members(value), strict=True):
            _store_value(flat, inner, item)
    elif indexes.dtype.kind == "c":
        _store_value(flat, indexes.real, np.real(value))
        _store_value(flat, indexes.imag, np.imag(value))
    else:
        flat[indexes.astype(int)] = np.reshape(np.asarray(value, dtype=float), indexes.shape)


class Bijector:
    """The map from unconstrained points to parameter values that Stan declarations define.

    Each method takes one point or rows of points. Values are flat, in the order of `names`.

    Parameters
    ----------
    declarations : str
        The parameters, as in a Stan `parameters` block.
    data : mapping, optional
        Any sizes and bounds that the declarations name.
    seed : int, optional
        For a model's own bijector, the seed of its transformed data.

    Examples
    --------
    >>> bijector = Bijector("real mu; real<lower=0> sigma;")
    >>> bijector.forward([0.0, 0.0])
    array([0., 1.])
    >>> bijector.inverse({"mu": 2, "sigma": 1})
    array([2., 0.])
    """

    def __init__(
        self,
        declarations: str | Program | Source,
        data: Mapping[str, Any] | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        data = data or {}
        if not isinstance(declarations, str | Program | Source) or not isinstance(data, Mapping):
            raise ArgumentError(
                'Give declarations and a mapping of their sizes, as in Bijector("simplex[K] p;", {"K": 3}).'
            )
        if isinstance(declarations, str):
            data_block = " ".join(_format_data_declaration(name, value) for name, value in data.items())
            text = f"data {{ {data_block} }} parameters {{ {declarations}\n}}"
            declarations = validate_program(Source.from_text(text, "the declarations"))
            data = prepare_data(data, get_data_variables(declarations))
        self._declarations, self._data, self._seed = declarations, data, seed
        if isinstance(declarations, Program):  # so that a pickled bijector is small
            self._data = {name: data.get(name) for name in self.reads}

    @cached_property
    def _program(self) -> Program:
        """A variant that bbstan wrote is parsed only if its bijector is used."""
        return parse(self._declarations) if isinstance(self._declarations, Source) else self._declarations

    @property
    def reads(self) -> list[str]:
        """The names of the data variables that the transform depends on."""
        return [item.name for item in list_parameter_data(self._program)]

    def _load_program(self, text: str) -> LoadedProgram:
        # stanli serves both engines wherever it can, since CmdStan has no direct way to map a point.
        source = Source.from_text(text, self._program.source.name)
        with suppress_messages():
            return load_or_fall_back(
                source, self._data, DEFAULT_ENGINE, requested=None, transform=None, seed=self._seed
            )

    @cached_property
    def _loaded(self) -> LoadedProgram:
        return self._load_program(extract_parameters_block(self._program))

    @cached_property
    def _probe(self) -> LoadedProgram:
        return self._load_program(extract_parameters_block(self._program, probed=self.columns))

    @property
    def dims(self) -> int:
        """The length of an unconstrained point."""
        return self._loaded.dims

    @property
    def columns(self) -> tuple[str, ...]:
        """Stan's CSV names for the values, such as `Sigma.1.2`."""
        return self._loaded.parameter_columns

    @property
    def names(self) -> list[str]:
        """cmdstanpy's names for the values, such as `Sigma[1,2]`."""
        return [to_bracketed_name(column) for column in self.columns]

    def forward(self, points: ArrayLike) -> Floats:
        """Unconstrained points as parameter values."""
        rows = to_row_matrix(points, self.dims)
        if self._loaded.engine.capabilities.in_process:
            values = self._loaded.constrain(rows)
        else:
            values = self._evaluate_probe(rows, np.zeros((len(rows), len(self.columns))))[1][:, self.dims :]
        return values if np.ndim(points) == 2 else values[0]

    def inverse(self, values: ArrayLike | Mapping[str, Any]) -> Floats:
        """Parameter values, flat or as a mapping from each variable to its value, as unconstrained points.

        A value that violates a constraint only by rounding, such as a simplex of 0.333333, is projected onto it.
        """
        flat = self.flatten(values) if isinstance(values, Mapping) else values
        rows = to_row_matrix(flat, len(self.columns))
        points = self.unconstrain_rounded(rows)
        if np.isnan(points).any():
            raise self._make_constraint_error(rows[np.isnan(points).any(axis=1).argmax()])
        return points if np.ndim(flat) == 2 else points[0]

    def unconstrain(self, values: Floats) -> Floats:
        """Map rows of values to unconstrained points. A row that violates a constraint gives NaN."""
        return self._loaded.unconstrain(values)[0]

    def unconstrain_rounded(self, values: Floats) -> Floats:
        """Like `unconstrain`, but first correct violations that are due to rounding to a few digits."""
        points = self.unconstrain(values)
        failed = np.isnan(points).any(axis=1)
        if failed.any():
            points[failed] = self.unconstrain(self._correct_rounding(values[failed]))
        return points

    def _get_flat_indexes(self) -> dict[str, Any]:
        """Return, for each variable, the indexes of its elements in the flat values."""
        return self.variables(np.arange(len(self.columns), dtype=float))

    def _correct_rounding(self, rows: Floats) -> Floats:
        corrected, indexes = rows.copy(), self._get_flat_indexes()
        for declaration in self._program.get_declarations("parameters"):
            if declaration.type_spec.element_kind == "real" and declaration.name in indexes:
                columns = indexes[declaration.name].astype(int)
                corrected[:, columns] = project_rounded_values(rows[:, columns], declaration.type_spec.kind)
        return corrected

    def _make_constraint_error(self, row: Floats) -> ArgumentError:
        reason = self._loaded.unconstrain(self._correct_rounding(row[None]))[1] or "a value is not a number"
        match = re.fullmatch(r"(?:.*_free: )?(.*) \(starting value for (\w+)\)", reason)
        declarations = self._format_declarations()
        if not match or match[2] not in declarations:
            return ArgumentError(f"The values break a declared constraint: {reason}. Give values inside it.")
        cause, name = match.groups()
        values = row[[get_column_variable(column) == name for column in self.columns]]
        shown = ", ".join(f"{value:g}" for value in values[:8]) + (", ..." if len(values) > 8 else "")
        return ArgumentError(
            f"{name} = {shown} breaks the declared constraint `{declarations[name]}`: {cause}. Give values inside it."
        )

    def _format_declarations(self) -> dict[str, str]:
        """Return each parameter's declaration, such as `real<lower=0> sigma`, by its name."""
        return {
            declaration.name: f"{self._program.quote_node(declaration.type_spec)} {declaration.name}"
            for declaration in self._program.get_declarations("parameters")
        }

    def log_jacobian(self, points: ArrayLike) -> Any:
        """log |det J| of `forward`, which turns a density of the values into one of the points."""
        log_densities = self._loaded.log_density(to_row_matrix(points, self.dims), True)[0]
        return log_densities if np.ndim(points) == 2 else float(log_densities[0])

    def log_jacobian_gradient(self, points: Floats) -> Floats:
        """Return the gradient of `log_jacobian` at each row of `points`."""
        return self._loaded.log_density(points, True)[1]

    def pull_back(self, points: Floats, gradients: Floats) -> Floats:
        """Map rows of gradients in the values to gradients in the points, adding the log Jacobian's gradient."""
        return self._evaluate_probe(points, gradients)[1][:, : self.dims]

    def _evaluate_probe(self, points: Floats, vectors: Floats) -> tuple[Floats, Floats]:
        return self._probe.log_density(np.hstack([points, vectors]), True)

    def variables(self, values: Floats) -> dict[str, Any]:
        """Flat values as a mapping from each variable to its value, in its declared shape."""
        return split_into_variables(self.columns, np.asarray(values, dtype=float))

    def flatten(self, variables: Mapping[str, Any], defaults: Floats | None = None) -> Floats:
        """The reverse of `variables` for one point. Variables that are left out come from `defaults`."""
        indexes = self._get_flat_indexes()
        flat = np.full(len(self.columns), np.nan) if defaults is None else defaults.copy()
        unknown, missing = variables.keys() - indexes.keys(), indexes.keys() - variables.keys()
        if unknown or (missing and defaults is None):
            cause = f"{min(unknown)} is not a parameter" if unknown else f"{min(missing)} has no value"
            raise ArgumentError(f"{cause}. The parameters are {', '.join(indexes)}.")
        for name, value in variables.items():
            try:
                _store_value(flat, indexes[name], value)
            except (TypeError, ValueError):
                kind = "tuples" if indexes[name].dtype == object else "numbers"
                raise ArgumentError(
                    f"The value of {name} must be {kind} of shape {indexes[name].shape}."
                ) from None
        return flat

    @cached_property
    def _generic_point(self) -> Floats:
        return np.random.default_rng(0).uniform(0.1, 0.5, self.dims)

    @cached_property
    def nonlinear_mask(self) -> Bools:
        """A mask of the coordinates with a nonlinear transform. The others are affine in their parameters."""
        return np.asarray(self.log_jacobian_gradient(self._generic_point[None])[0] != 0)

    @cached_property
    def is_invertible(self) -> bool:
        """False if there is a `unit_vector`, whose transform normalises a point and so loses its norm."""
        nodes = self._program.iter_nodes("parameters")
        return not any(isinstance(node, ast.TypeSpec) and node.kind == "unit_vector" for node in nodes)

    def _find_column(self, coordinate: int) -> int:
        perturbed = self._generic_point + 1e-3 * (np.arange(self.dims) == coordinate)
        change = np.abs(np.diff(self.forward(np.stack([self._generic_point, perturbed])), axis=0)[0])
        return int(np.argmax(change >= 0.99 * np.nanmax(change)))

    def get_coordinate_name(self, coordinate: int) -> str:
        """Return the name of the value that is most sensitive to an unconstrained coordinate."""
        return to_bracketed_name(self.columns[self._find_column(coordinate)])

    def describe_direction(self, direction: Floats) -> str:
        """Return a phrase that lists the values with the largest components in `direction`."""
        sizes = np.nan_to_num(np.abs(direction))
        involved = np.argsort(-sizes, kind="stable")[: (sizes >= 0.1 * sizes.max()).sum()]
        names = list(dict.fromkeys(self.get_coordinate_name(index) for index in sorted(involved[:5])))
        if len(involved) > 5:
            names.append(f"{len(involved) - 5} more")
        *others, last = names
        return f"{', '.join(others)} and {last}" if others else last

    def __repr__(self) -> str:
        declared = " ".join(f"{text};" for text in self._format_declarations().values())
        return f"Bijector({declared!r})"
