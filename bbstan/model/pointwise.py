"""The normalised log density of each observed row, as model comparison needs it.

The weighted program's derivative in a row's weight is that row's likelihood as the program writes it. It is used
only once its total mass over the row's outcome is shown to be 1, after the Jacobian of any transformation.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from bbstan.analysis.outcome_density import (
    UnknownDensityError,
    check_constant_normalizers,
    check_likelihood_terms,
    check_linear_likelihood,
    count_conditional_densities,
    find_group_outcomes,
    has_only_direct_densities,
    has_recursive_arguments,
)
from bbstan.analysis.program_analysis import ProgramAnalysis
from bbstan.analysis.refusals import DEFAULT_ADVICE, JOINT_TERM_ADVICE, format_names
from bbstan.errors import OPTIONAL_STEP_ERRORS, DataError, WeightingError
from bbstan.frontend import Source
from bbstan.model.stan import Model
from bbstan.model.weighted.density import WeightsAsParameters
from bbstan.model.weighted.loading import analyze_model, check_unit_weight_gradient, load_weighted_density
from bbstan.model.weighted.model import get_unit_weight_model
from bbstan.model.weighted.options import ObservationOptions
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.runtime.console import suppress_messages
from bbstan.transforms.pointwise.likelihood import build_likelihood_program
from bbstan.transforms.pointwise.probes import Probe, ProbeBuilder
from bbstan.transforms.weighting.inputs import WeightInput

MASS_TOLERANCE = 1e-7
"""The largest absolute log mass that counts as 0."""
CONSTANT_TOLERANCE = 1e-4
"""The largest range of a log density that counts as constant. It allows for the rounding error of a large sum."""
MAX_CATEGORY_COUNT = 64
"""The most values of an integer outcome over which a hand-written probability function is summed."""
_CHECK_POINT_COUNT = 4
_PROBE_OFFSETS = (0.75, -1.25)
_WITH_JACOBIAN = Probe(keeps_probability=True, adds_jacobian=True)
_INVERSE_JACOBIAN = Probe(adds_jacobian=True, jacobian_sign=-1)
"""The mass of each density over the outcome. It cancels a Jacobian that the program writes."""
_POINT_MASS_SETS = ((0,), (0, 1), (1,))
"""The values that a hurdle or an inflated distribution may treat separately."""

RowFunction = Callable[[Floats], Floats]
"""Maps unconstrained points to an array of shape (points, weights)."""


@dataclass(frozen=True)
class PointwiseDensity:
    """The log density of each observation, given the parameters."""

    outcomes: tuple[str, ...]
    """The observed variables of the data block. A row that has several gets their joint density."""
    weight_indices: Ints
    """For each observation, the index of its weight in `build_weighted_model(model, options, ask=False)`."""
    _compute_rows: RowFunction
    find_continuous_weights: Callable[[], Bools] | None = None
    """Returns which weights' rows have a density, and not a probability as a censored row has. None if unknown."""

    def __len__(self) -> int:
        return len(self.weight_indices)

    def evaluate(self, points: Floats) -> Floats:
        """Return an array of shape (points, observations) for rows of unconstrained points."""
        values, repeats = self._compute_rows(points), np.bincount(self.weight_indices)
        if len(self) == values.shape[1] and (repeats == 1).all():
            return values
        # One weight stands for all the rows of a count, such as `N_censored * normal_lccdf(...)`.
        return values[:, self.weight_indices] / repeats[self.weight_indices]


def create_pointwise_density(
    model: Model, points: Floats, options: ObservationOptions | None = None
) -> PointwiseDensity:
    """Return the normalised density of each observed row of a model.

    Parameters
    ----------
    model : Model
    points : array
        Rows of unconstrained points, such as posterior draws. The normalisation is checked at a few of them.
    options : ObservationOptions, optional
        Only `outcome` and `paired` are read. Counts are never split into trials.

    Raises
    ------
    UnknownDensityError
        If the likelihood is not provably a density of the observed variables. The message gives the cause.
    """
    options = options or ObservationOptions()
    try:
        return _DensityVerifier(*analyze_rows(model, options), points).create_density()
    except WeightingError as error:
        # The general advice is on weights, which give no density.
        cause = str(error).removesuffix(JOINT_TERM_ADVICE).removesuffix(DEFAULT_ADVICE)
        raise UnknownDensityError(f"The likelihood cannot be split into rows. {cause}") from error


def find_observed_variables(model: Model, options: ObservationOptions) -> tuple[str, ...]:
    """Return the variables of the data block that the likelihood observes, or none if it has no rows."""
    try:
        return _list_outcomes(analyze_rows(model, options)[1])
    except WeightingError:
        return ()


def analyze_rows(model: Model, options: ObservationOptions) -> tuple[Model, ProgramAnalysis]:
    """Return the model at unit weights, and the analysis whose weights `PointwiseDensity.weight_indices` index."""
    model = get_unit_weight_model(model, options)
    row_options = ObservationOptions(options.outcome, paired=options.paired)
    return model, analyze_model(model, row_options, refuses_ambiguity=False)


def select_check_points(points: Floats) -> Floats:
    """Return a few evenly spaced rows of `points`."""
    return points[:: max(1, len(points) // _CHECK_POINT_COUNT)][:_CHECK_POINT_COUNT]


def is_constant(log_densities: Floats) -> bool:
    """Return True if differences of log densities are the same at all points, which run along the first axis."""
    return bool((np.ptp(log_densities, axis=0) <= CONSTANT_TOLERANCE).all())


def _list_outcomes(analysis: ProgramAnalysis) -> tuple[str, ...]:
    names = set().union(*find_group_outcomes(analysis).values())
    return tuple(name for name in analysis.flow.sizes.data if name in names)


def _compute_row_values(density: WeightsAsParameters, points: Floats) -> Floats:
    return density.compute_log_likelihoods(points, np.ones(density.weight_count))


def _is_zero(values: Floats) -> np.ndarray:
    """Return, for each row of data, whether `values` is 0 at every point."""
    return np.asarray((np.abs(values) < MASS_TOLERANCE).all(axis=0))


class _DensityVerifier:
    """Evaluates variants of one weighted program at a few points, to find each row's total mass."""

    def __init__(self, model: Model, analysis: ProgramAnalysis, points: Floats) -> None:
        self.model, self.analysis, self._given_points = model, analysis, points
        self.group_outcomes = find_group_outcomes(analysis)
        self.outcomes = _list_outcomes(analysis)
        self.counts = np.concatenate(
            [
                np.ones(len(indices), dtype=int) if group.counts is None else group.counts.astype(int)
                for group, indices in analysis.weight_indices.items()
            ]
        )
        self._get_probe_builder = cache(self._create_probe_builder)
        self.compute_likelihood: RowFunction

    def create_density(self) -> PointwiseDensity:
        if not self.outcomes:
            raise UnknownDensityError(
                "No array, vector or matrix of the data block is the variate of a density."
            )
        check_likelihood_terms(self.analysis, self.outcomes)
        model, density = self._load_program(self.model, self._build_likelihood)
        try:
            check_unit_weight_gradient(model, density)
        except WeightingError:
            raise UnknownDensityError(
                "The rows' densities do not add up to the fitted log density. Either `_lupdf` or `_lupmf` drops a "
                "constant inside a mixture, or a variable carries one row's data over to the next."
            ) from None
        self.compute_likelihood = partial(_compute_row_values, density)
        if has_recursive_arguments(self.analysis, self.outcomes):
            self._check_sequential_rows()
        compute_rows: Callable[[Floats], Floats] = self.compute_likelihood
        counts, find_continuous = self.counts, self._find_continuous_groups
        if has_only_direct_densities(self.analysis):
            check_constant_normalizers(self.analysis)
            counts = counts * (self.likelihood != 0).any(axis=0) if self._may_skip_rows() else counts
        else:
            try:
                compute_rows, counts = self._verify_mixture()
                find_continuous = self._find_continuous_rows
            except UnknownDensityError:
                if not self._is_normalized_over_categories():
                    raise
        weight_indices = np.repeat(np.arange(len(counts)), counts)
        return PointwiseDensity(self.outcomes, weight_indices, compute_rows, find_continuous)

    def _find_continuous_groups(self) -> Bools:
        """Return the weights whose outcome is directly the variate of a density."""
        is_continuous = np.zeros(len(self.counts), dtype=bool)
        for term in self.analysis.terms:
            if term.groups and term.call and term.call.suffix.endswith("pdf"):
                is_continuous[self.analysis.weight_indices[term.groups[0]]] = True
        return is_continuous

    def _find_continuous_rows(self) -> Bools:
        """Return the weights whose likelihood changes when every density is multiplied by a constant."""
        probe = Probe(offset=_PROBE_OFFSETS[0], offsets_only_densities=True)
        return ~_is_zero(self._load_probe(probe)(self.points) - self._load_probe(Probe())(self.points))

    def _check_sequential_rows(self) -> None:
        """Refuse rows that depend on later outcomes, since their product is then not a joint density."""
        for name in self.outcomes:
            values = np.asarray(self.model.data[name])
            if values.shape[:1] != self.counts.shape:
                continue
            for start in {1, len(values) // 2, len(values) - 1}:
                changed = np.concatenate([values[:start], np.roll(values, 1, axis=0)[start:]])
                model = self._probe_model.with_data(**{name: changed})
                likelihood = _compute_row_values(
                    self._load_program(model, self._build_likelihood)[1], self.points
                )
                if (np.abs(likelihood - self.likelihood)[:, :start] > MASS_TOLERANCE).any():
                    raise UnknownDensityError(
                        f"The density of a row of `{name}` depends on later rows, so the rows' densities do not "
                        "multiply to a joint density."
                    )

    def _may_skip_rows(self) -> bool:
        return any(term.site.loops for term in self.analysis.terms if term.groups)

    @cached_property
    def points(self) -> Floats:
        """A few of the given points, and a perturbed copy of each so that every parameter varies."""
        points = select_check_points(self._given_points[np.isfinite(self._given_points).all(axis=1)])
        points = np.vstack([points, points + np.random.default_rng(0).normal(0, 0.01, points.shape)])
        points = points[np.isfinite(self.compute_likelihood(points)).all(axis=1)] if len(points) else points
        if len(points) < 2:
            raise UnknownDensityError("The likelihood is not finite at the draws.")
        return points

    @cached_property
    def likelihood(self) -> Floats:
        return self.compute_likelihood(self.points)

    def _build_likelihood(self, weight_input: WeightInput) -> Source:
        return build_likelihood_program(self.analysis, weight_input)

    def _create_probe_builder(self, weight_input: WeightInput) -> ProbeBuilder:
        flow = self.analysis.flow
        source = build_likelihood_program(self.analysis, weight_input, is_optimized=False)
        return ProbeBuilder(source, flow.sizes, flow.prefix, self.outcomes)

    def _load_program(
        self, model: Model, build_program: Callable[[WeightInput], Source]
    ) -> tuple[Model, WeightsAsParameters]:
        return load_weighted_density(model, build_program, self.analysis.weight_count, jacobian=True)

    def _load_probe(self, probe: Probe, model: Model | None = None) -> RowFunction:
        def build_program(weight_input: WeightInput) -> Source:
            return self._get_probe_builder(weight_input).build_program(probe)

        try:
            return partial(
                _compute_row_values, self._load_program(model or self._probe_model, build_program)[1]
            )
        except OPTIONAL_STEP_ERRORS as error:
            raise UnknownDensityError(f"The likelihood's normalisation cannot be checked. {error}") from error

    @cached_property
    def _probe_model(self) -> Model:
        return self.model.select_fastest_engine()

    def _verify_mixture(self) -> tuple[RowFunction, Ints]:
        """Return the rows' densities and observation counts, for a likelihood that is built from Stan's densities."""
        check_linear_likelihood(self.analysis, self.outcomes)
        builder = self._get_probe_builder("parameters")
        if builder.kinds <= {"normalizer"}:
            raise UnknownDensityError(
                f"The likelihood of {format_names(self.outcomes)} is not built from Stan's densities, so its "
                "normalising constant is not known."
            )
        has_jacobian = builder.differentiator.has_jacobian
        compute_mass = self._load_probe(Probe())
        mass = compute_mass(self.points)
        element_counts = self._count_elements(mass)
        if has_jacobian and builder.differentiator.may_change_sign:
            signs = self._load_probe(Probe(adds_slope_sign=True))(self.points) - mass
            if ((signs > MASS_TOLERANCE).any(axis=1) & (signs < -MASS_TOLERANCE).any(axis=1)).any():
                raise UnknownDensityError(
                    f"The transformation of {format_names(self.outcomes)} is not monotone, so it is not invertible."
                )
        elif builder.differentiator.may_change_sign:
            raise UnknownDensityError(
                f"A condition on {format_names(self.outcomes)} selects its transformation."
            )

        is_observed = element_counts > 0
        is_piecewise = count_conditional_densities(self.analysis, self.outcomes) > 1
        if not is_piecewise and _is_zero(self.likelihood)[~is_observed].all():
            counts = self.counts * is_observed
            is_normalized = _is_zero(mass)
            if "normalizer" in builder.kinds:
                compute_truncated_mass = self._load_probe(Probe(is_truncated=True))
                truncated_mass = compute_truncated_mass(self.points)
                if (is_normalized | _is_zero(truncated_mass)).all():
                    is_normalized = np.ones_like(is_normalized)
                elif has_jacobian:
                    compute_mass = compute_truncated_mass
            if is_normalized.all():
                return (self._load_probe(_WITH_JACOBIAN) if has_jacobian else self.compute_likelihood), counts
            if has_jacobian and (compute_rows := self._replace_written_jacobian(compute_mass, mass)):
                return compute_rows, counts
        if compute_rows := self._verify_point_masses(has_jacobian):
            return compute_rows, self.counts
        raise UnknownDensityError(
            f"The likelihood of {format_names(self.outcomes)} has terms besides Stan's densities, and they are not "
            "mixture weights that sum to 1, the normaliser of a truncation, or the Jacobian of a transformation."
        )

    def _count_elements(self, mass: Floats) -> Ints:
        """Return how many probabilities each row multiplies, and refuse a power or a repetition of one."""
        slopes = np.vstack(
            [
                (self._load_probe(Probe(offset=offset))(self.points) - mass) / offset
                for offset in _PROBE_OFFSETS
            ]
        )
        element_counts = np.nan_to_num(slopes[0]).round().astype(int)
        row_sizes = np.concatenate(
            [
                np.full(len(indices), 1 if group.shape else self._get_row_size(self.group_outcomes[group]))
                for group, indices in self.analysis.weight_indices.items()
            ]
        )
        is_valid = np.where(
            self.counts == 1,
            (element_counts >= 0) & (element_counts <= row_sizes),
            element_counts == self.counts,
        )
        # A zero-inflated row adds a point mass to a density, so its slope is a fraction.
        is_homogeneous = bool(_is_zero(slopes - element_counts).all())
        if not is_valid.all():
            raise UnknownDensityError(
                f"The program counts the probability of a row of {format_names(self.outcomes)} more than once, "
                "or multiplies its logarithm."
            )
        return element_counts if is_homogeneous else np.zeros_like(element_counts)

    def _get_row_size(self, names: set[str]) -> int:
        """Return the number of elements that one row has in these variables, or 1 if there are none."""
        by_column = self.analysis.flow.sizes.by_column
        shapes = [(np.shape(self.model.data[name]), int(name in by_column)) for name in names]
        return sum(int(np.prod(np.delete(shape, axis))) for shape, axis in shapes if shape) or 1

    def _replace_written_jacobian(self, compute_extra: RowFunction, mass: Floats) -> RowFunction | None:
        """Return the rows' densities if the program's other terms are a constant or the Jacobian, and else None.

        `compute_extra` gives those terms, and `mass` is the value of the likelihood with each density set to 1.
        """
        compute_total = self._load_probe(_WITH_JACOBIAN)
        jacobian = self._load_probe(Probe(adds_jacobian=True))(self.points) - mass
        if not _is_zero(compute_total(self.points) - self.likelihood - jacobian).all():
            # The components of a mixture have different transformations, so each must have its exact Jacobian.
            inverse = self._load_probe(_INVERSE_JACOBIAN)(self.points)
            return self.compute_likelihood if _is_zero(inverse).all() else None
        extra = compute_extra(self.points)
        for remainder in (extra, extra - jacobian):
            if np.ptp(remainder.sum(axis=1)) < MASS_TOLERANCE * (1 + np.abs(extra).max()):
                return lambda points: compute_total(points) - compute_extra(points)
        return None

    def _replace_outcome(self, value: float) -> Model:
        (name,) = self.outcomes
        return self._pinned_model.with_data(**{name: np.full_like(self.model.data[name], value)})

    @cached_property
    def _pinned_model(self) -> Model:
        """The model with its engine fixed, so that a value outside the support does not start a compile."""
        return self._probe_model.on(self._probe_model.engine)

    def _compute_probability(self, value: int) -> Floats:
        """Return each row's likelihood, not its logarithm, if its outcome were `value`."""
        density = self._load_program(self._replace_outcome(value), self._build_likelihood)[1]
        return np.exp(_compute_row_values(density, self.points))

    def _get_single_outcome(self) -> np.ndarray | None:
        """Return the outcome if there is only one, with one element for each weight."""
        values = np.asarray(self.model.data[self.outcomes[0]])
        return values if len(self.outcomes) == 1 and values.shape == self.counts.shape else None

    def _verify_point_masses(self, has_jacobian: bool) -> RowFunction | None:
        """Return the rows' densities if point masses at 0 or 1 and the mass of all other values sum to 1."""
        values = self._get_single_outcome()
        if values is None:
            return None
        for atoms in _POINT_MASS_SETS:
            # The program or its data block may reject the substituted values.
            with suppress(DataError, *OPTIONAL_STEP_ERRORS), suppress_messages():
                if self._has_unit_mass(values, atoms, Probe()):
                    return self._load_probe(_WITH_JACOBIAN) if has_jacobian else self.compute_likelihood
                if has_jacobian and self._has_unit_mass(values, atoms, _INVERSE_JACOBIAN):
                    return self.compute_likelihood
        return None

    def _has_unit_mass(self, values: np.ndarray, atoms: Sequence[int], mass_probe: Probe) -> bool:
        """Return True if the probabilities of `atoms`, and the mass of the branch for other values, sum to 1."""
        is_regular, is_discrete = ~np.isin(values, atoms), values.dtype.kind == "i"
        if not is_regular.any():
            return False
        model = self._replace_outcome(values[is_regular].min())
        log_mass = self._load_probe(mass_probe, model)(self.points)
        # Every other value must take one branch, which is proportional to its density.
        branch_probe = replace(mass_probe, is_truncated=True)
        branch_difference = self._load_probe(branch_probe)(self.points) - self._load_probe(
            branch_probe, model
        )(self.points)
        slope = self._load_probe(replace(mass_probe, offset=1.0), model)(self.points) - log_mass
        if not (_is_zero(branch_difference)[is_regular].all() and _is_zero(slope - 1).all()):
            return False
        mass = np.exp(log_mass)
        for atom in atoms if is_discrete else ():
            mass -= np.exp(self._load_probe(Probe(keeps_probability=True, variate=atom), model)(self.points))
        if is_discrete and is_regular.all() and _is_zero(mass - 1).all():
            return True  # The distribution is truncated to exclude the atoms.
        return bool(_is_zero(mass + sum(map(self._compute_probability, atoms)) - 1).all())

    def _is_normalized_over_categories(self) -> bool:
        """Return True if an integer outcome's likelihood sums to 1 over a short range of values, in every row."""
        values = self._get_single_outcome()
        if values is None or values.dtype.kind != "i" or np.ptp(values) >= MAX_CATEGORY_COUNT:
            return False
        total, first = np.zeros_like(self.likelihood), min(values.min(), 1)
        # The program or its data block rejects a value outside the support.
        with suppress(DataError, *OPTIONAL_STEP_ERRORS), suppress_messages():
            for value in range(first, first + MAX_CATEGORY_COUNT):
                total += self._compute_probability(value)
                if not (total < 1 + MASS_TOLERANCE).all():
                    break
                if value >= values.max() and _is_zero(total - 1).all():
                    return True
        return False
