"""A Stan program, its data and the engine that runs them."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bbstan.data import replace_data
from bbstan.engines import get_engine
from bbstan.engines.loading import DEFAULT_ENGINE, load_or_fall_back
from bbstan.engines.protocol import SIZE_MISMATCH_PATTERN, Capabilities, LoadedProgram, Outputs, Transform
from bbstan.engines.variants import draws_random_data, remove_generated_quantities
from bbstan.errors import DataError, EngineError, ProgramError, UnsupportedModelError
from bbstan.frontend import Source, get_data_variables
from bbstan.model.base import BaseModel, require_model
from bbstan.model.bijector import Bijector
from bbstan.model.dispersed_search import add_higher_mode
from bbstan.model.inputs import find_dependent_variables, get_axis_labels, read_data, read_program
from bbstan.model.record import ModelRecord
from bbstan.numerics.arrays import Floats, to_row_matrix
from bbstan.numerics.optimization.multistart import ModeSearch, run_default_search
from bbstan.numerics.target import Target
from bbstan.runtime.console import log_message, suppress_messages
from bbstan.runtime.seeds import resolve_seed


class Model(BaseModel):
    """A Stan program with its data.

    Parameters
    ----------
    program : str or path
        The path of a Stan file, or Stan code. Syntax from before Stan 2.33 is upgraded, and `code` has the result.
    data : mapping, DataFrame or path, optional
        The values of the data block. A file may be JSON, CSV, xlsx or an R dump.
    engine : {"embedded", "cmdstan"}, optional
        By default the embedded engine runs every program that it is known to compute correctly, and CmdStan the rest.
    seed : int, optional
        The seed of the random numbers in transformed data, which every method then shares. If the program draws
        some and there is no seed, one is drawn, and each result reports it.
    set : mapping, optional
        Values to add to the data, or to replace in them.
    design : mapping, optional
        A formula for each matrix of the data block that is to be built from a table, as in `{"X": "age + site"}`.
        For a vector or a one-dimensional array, the column that holds it, as in `{"y": "score"}`.
    drop_missing : bool
        Drop and count the rows that have a missing value, which is otherwise an error.
    weight_variable : str, optional
        A vector of the data block that only the bootstrap will fill. `w` or `weights` need not be named.

    Examples
    --------
    >>> code = "data { int N; vector[N] y; } parameters { real mu; } model { y ~ normal(mu, 1); }"
    >>> Model(code, {"y": [1.0, 3.0]}).log_density([2.0])
    -1.0
    """

    _has_reported_failure = False
    _fast = True

    def __init__(
        self,
        program: str | PathLike[str] | Source,
        data: Any = None,
        engine: str | None = None,
        *,
        seed: int | None = None,
        set: Mapping[str, Any] | None = None,
        design: Mapping[str, str] | None = None,
        drop_missing: bool = False,
        weight_variable: str | None = None,
    ) -> None:
        self.requested_engine = engine
        self.engine = get_engine(engine or DEFAULT_ENGINE).name
        self.program = read_program(program)
        self.name = self.program.source.name
        seed = resolve_seed(seed)
        self.seed = seed if draws_random_data(self.program) else None
        matched, self._missing_weights_error = read_data(
            self.program, data, set or {}, design, drop_missing, weight_variable
        )
        self.data, self.original_data = matched.values, matched.original_data
        self.encoding = matched.encoding
        self.labels, self.data_notes = get_axis_labels(self.program, matched.size_labels), matched.notes
        self.bijector = Bijector(self.program, self.data, seed=self.seed)
        if not self._missing_weights_error:
            if matched.infinities:
                self._reject_harmful_infinities(matched.infinities)
            self._load_or_fall_back()

    def _reject_harmful_infinities(self, locations: Mapping[str, str]) -> None:
        """Raise DataError if the log density is finite only once the infinite data values are replaced.

        An infinite bound or censoring limit is valid, so an infinity is not an error in itself.
        """
        if self._has_finite_density():
            return
        # Try each variable alone first, so that a valid infinite bound is not blamed.
        for names in [*([name] for name in locations), list(locations)]:
            trial = self.copy_without_caches()
            trial.data = dict(self.data) | {name: _clip_infinities(self.data[name]) for name in names}
            with suppress_messages():
                if trial._has_finite_density():
                    raise DataError(
                        f"{'; '.join(locations[name] for name in names)}: the value is infinite, which makes the "
                        "log density or its gradient non-finite. Correct the value or remove that observation."
                    )

    def _has_finite_density(self) -> bool:
        """Return True if the log density and its gradient are finite at any of 20 fixed points."""
        try:
            self._load_or_fall_back()
            points = np.random.default_rng(0).uniform(-1, 1, (20, self.dims)) * np.linspace(0, 2, 20)[:, None]
            log_densities, gradients = self.loaded.log_density(points, True)
        except (DataError, EngineError):  # The caller loads the model again, and so reports any other cause.
            return False
        return bool((np.isfinite(log_densities) & np.isfinite(gradients).all(axis=1)).any())

    @property
    def code(self) -> str:
        """The program as it runs: with its includes inlined, and upgraded if it was in old syntax."""
        return self.program.text

    def _load_or_fall_back(self) -> None:
        self.engine = self.loaded.engine.name

    @cached_property
    def loaded(self) -> LoadedProgram:
        """The program, loaded on its engine."""
        if self._missing_weights_error:
            raise self._missing_weights_error
        return load_or_fall_back(
            self.program,
            self.data,
            self.engine,
            requested=self.requested_engine,
            transform=self.bijector,
            seed=self.seed,
            fast=self._fast,
        )

    def load_variant(
        self,
        text: str,
        extra: Mapping[str, Any] | None = None,
        *,
        name: str = "a variant",
        jacobian: bool = True,
        transform: Transform | None = None,
    ) -> LoadedProgram:
        """Load Stan text that bbstan derived from this program, with the same data and transformed data.

        It runs on this model's engine, or else falls back as the model itself would have. `extra` holds the data that
        only the variant declares, and `name` identifies it in messages. `jacobian` selects the density that is
        prepared first. `transform` defaults to the variant's own bijector.
        """
        program = Source.from_text(text, f"{name} of {self.name}")
        data = {**self.data, **(extra or {})}
        return load_or_fall_back(
            program,
            data,
            self.engine,
            requested=self.requested_engine,
            transform=transform or Bijector(program, data, seed=self.seed),
            seed=self.seed,
            jacobian=jacobian,
        )

    @property
    def capabilities(self) -> Capabilities:
        return get_engine(self.engine).capabilities

    @classmethod
    def from_record(cls, record: ModelRecord) -> "Model":
        """Rebuild the model that a result was fitted to."""
        if record.text is None:
            raise UnsupportedModelError(
                f"This needs the model, and a result cannot keep {record.name}, which is Python."
            )
        source = Source.from_text(record.text, record.name)
        source = replace(source, origins=tuple(record.origins) or source.origins)
        model = cls(source, record.data, record.engine, seed=record.seed)
        model.labels, model.data_notes, model.encoding = record.labels, record.notes, record.encoding
        return model

    def to_record(self) -> ModelRecord:
        notes, origins = list(self.data_notes), self.program.source.origins
        if self.seed is not None:
            notes.append(f"Transformed data drew its random numbers with Model(seed={self.seed}).")
        return ModelRecord(
            name=self.name,
            text=self.program.text,
            origins=origins if any(name != self.name for name, _ in origins) else (),
            data=self.data,
            engine=self.requested_engine,
            seed=self.seed,
            labels=self.labels,
            notes=list(dict.fromkeys(notes)),
            encoding=self.encoding,
        )

    @property
    def target(self) -> Target:
        optimize = self.optimizer
        return replace(
            super().target, engine_optimizer=(lambda starts: optimize(starts, True)) if optimize else None
        )

    @cached_property
    def mode_search(self) -> ModeSearch:
        search = run_default_search(self.get_hessian_target())
        add_higher_mode(self, self.program, search)
        return search

    def copy_without_caches(self) -> "Model":
        """Return a shallow copy without the cached values that depend on the data and the engine."""
        other = copy(self)
        for cached in ("loaded", "mode_search"):
            vars(other).pop(cached, None)
        return other

    def on(self, engine: str) -> "Model":
        """The same program and data on another engine.

        Parameters
        ----------
        engine : {"embedded", "cmdstan"}

        Returns
        -------
        Model

        Examples
        --------
        >>> Model("parameters { real mu; }").on("cmdstan").engine
        'cmdstan'
        """
        other = self.copy_without_caches()
        other.engine = other.requested_engine = get_engine(engine).name
        other._load_or_fall_back()
        return other

    def select_fastest_engine(self) -> "Model":
        if self.capabilities.in_process:
            return self
        other = self.copy_without_caches()
        other.engine, other.requested_engine = DEFAULT_ENGINE, None
        with suppress_messages():
            other._load_or_fall_back()
        return other if other.capabilities.in_process else self

    def with_data(self, **changes: Any) -> "Model":
        """The same program, engine and seed, with some of the data replaced.

        Parameters
        ----------
        **changes
            New values for variables of the data block. Sizes such as `N` are inferred again from the new arrays,
            and labels are coded again.

        Returns
        -------
        Model

        Examples
        --------
        >>> model = Model("data { real s; } parameters { real mu; } model { mu ~ normal(0, s); }", {"s": 1})
        >>> model.with_data(s=2).log_density([2.0])
        -0.5
        """
        other = self.copy_without_caches()
        other._fast = False  # workers refit with new data, and must agree to the last digit
        matched = replace_data(self.data, get_data_variables(self.program), changes)
        other.data, other._missing_weights_error = matched.values, None
        changed = {
            name
            for name, value in other.data.items()
            if isinstance(value, int) and value != self.data.get(name)
        }
        # Labels describe the positions along a size, so they last while that size and its coding do.
        stale = find_dependent_variables(self.program, changed | matched.size_labels.keys())
        labels = {name: axes for name, axes in self.labels.items() if name not in stale}
        other.labels = {**labels, **get_axis_labels(self.program, matched.size_labels)}
        other.encoding = self.encoding.replace_variables(changes, matched.encoding.levels)
        if matched.encoding.levels or stale & changes.keys():
            other.original_data, other.data_notes = changes, matched.notes
        if not changed.union(changes).isdisjoint(self.bijector.reads):
            other.bijector = Bijector(self.program, other.data, seed=self.seed)
        other._load_or_fall_back()
        return other

    def log_density_gradient(self, points: ArrayLike, jacobian: bool = True) -> tuple[Any, Floats]:
        log_densities, gradients = self.loaded.log_density(to_row_matrix(points, self.dims), jacobian)
        return (log_densities, gradients) if np.ndim(points) == 2 else (float(log_densities[0]), gradients[0])

    def log_density(self, points: ArrayLike, jacobian: bool = True) -> Any:
        log_densities = self.loaded.log_density(to_row_matrix(points, self.dims), jacobian, keep=0)[0]
        return log_densities if np.ndim(points) == 2 else float(log_densities[0])

    def explain_rejection(self, point: Floats) -> str:
        return self.loaded.explain_rejection(point)

    @property
    def optimizer(self) -> Callable[..., Floats] | None:
        """CmdStan's `optimize`, on that engine."""
        return self.loaded.optimize if self.capabilities.optimize else None

    def _count_columns(self) -> int:
        return len(self.loaded.columns) if self.program.has_derived_outputs else super()._count_columns()

    def compute_outputs(self, points: Floats, seed: int) -> Outputs:
        """Return the parameters, transformed parameters and generated quantities at rows of points.

        A row of NaN gives a row of NaN.
        """
        usable = np.isfinite(points).all(axis=1)
        if self.program.has_derived_outputs:
            table = self.loaded.compute_outputs(points[usable], seed)
        else:
            table = Outputs(self.bijector.columns, self.bijector.forward(points[usable]))
        if table.failure:
            table = self._restore_failed_rows(points[usable], table)
            if not self._has_reported_failure:
                self._has_reported_failure = True
                log_message(
                    f"The generated quantities are NaN in draws where Stan cannot compute them ({table.failure})."
                )
        if usable.all():
            return table
        values = np.full((len(points), len(table.columns)), np.nan)
        values[usable] = table.values
        return Outputs(table.columns, values, table.failure)

    def _restore_failed_rows(self, points: Floats, table: Outputs) -> Outputs:
        """Recompute the parameters and transformed parameters of rows whose generated quantities failed.

        Stan returns NaN for the entire row, and dropping such draws would bias the others.
        """
        values, parameter_count = table.values.copy(), len(self.bijector.columns)
        failed = np.isnan(values[:, parameter_count:]).all(axis=1)
        is_size_error = SIZE_MISMATCH_PATTERN.search(table.failure) or "out of range" in table.failure
        if failed.all() and is_size_error:
            raise ProgramError(
                f"Stan cannot compute the outputs of {self.name}: {table.failure}. Correct the program or its data."
            )
        values[failed, :parameter_count] = self.bijector.forward(points[failed])
        if self.program.get_declarations("transformed parameters") and self.program.has_block(
            "generated quantities"
        ):
            text = remove_generated_quantities(self.program)
            variant = self.load_variant(text, name="the transformed parameters", transform=self.bijector)
            derived = variant.compute_outputs(points[failed], seed=1).values[:, parameter_count:]
            values[failed, parameter_count : parameter_count + derived.shape[1]] = derived
        return Outputs(table.columns, values, table.failure)

    def get_versions(self) -> dict[str, str]:
        from bbstan import __version__

        return {"bbstan": __version__, "numpy": np.__version__, **get_engine(self.engine).get_versions()}

    def __repr__(self) -> str:
        return f"Model({self.name!r}, engine={self.engine!r}, {self.dims} unconstrained parameters)"


def _clip_infinities(value: Any) -> Any:
    """Replace infinities by the extremes of the finite elements, or by -1 and 1 if there are none."""
    finite = np.asarray(value)[np.isfinite(value)]
    return np.clip(value, *((finite.min(), finite.max()) if finite.size else (-1.0, 1.0)))


def require_stan_model(model: BaseModel) -> Model:
    """Return `model` if it is a Stan program, for a method that reads its code or runs Stan's algorithms."""
    require_model(model)
    if not isinstance(model, Model):
        raise UnsupportedModelError(
            f"This needs a Stan program, and {model.name} is Python. A FunctionModel works with variational, laplace "
            "and multimodal. For the other methods, write the density in Stan and use Model."
        )
    return model
