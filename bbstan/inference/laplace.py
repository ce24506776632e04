"""Laplace's approximation: the Gaussian with the posterior's mode and curvature on the unconstrained scale."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from bbstan.errors import ArgumentError, ConvergenceError, LimitExceededError, UnsupportedModelError
from bbstan.inference.gaussian_draws import GaussianDraws, build_result_fields
from bbstan.inference.gaussian_draws.drawing import get_known_modes
from bbstan.inference.inits import (
    INITS_STREAM,
    Inits,
    count_listed_inits,
    draw_init_points,
    search_from_inits,
)
from bbstan.model.base import BaseModel, require_model
from bbstan.model.hierarchy.model import LaplaceMarginalModel
from bbstan.model.marginal.effects import build_marginal_model
from bbstan.model.marginal.errors import NoIndependentGroupsError
from bbstan.model.marginal.model import MarginalModel
from bbstan.model.stan import Model, require_stan_model
from bbstan.model.weighted.options import ObservationOptions
from bbstan.numerics.optimization.mode import build_laplace_gaussian
from bbstan.results.diagnostics import Diagnostic, Severity
from bbstan.results.draws import get_fields
from bbstan.results.storage import ResultRecord
from bbstan.runtime.seeds import create_random_stream, resolve_seed


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MarginalGaussianDraws(GaussianDraws):
    """A Gaussian for the population parameters alone. Each draw's group effects are drawn given those."""

    integrated: str
    """A description of the effects that were integrated out."""

    def to_record(self) -> ResultRecord:
        return super().to_record() | {
            "kind": "marginal_gaussian",
            "description": self.integrated,
        }

    @staticmethod
    def from_record(record: ResultRecord) -> MarginalGaussianDraws:
        return MarginalGaussianDraws(
            **get_fields(GaussianDraws.from_record(record)),
            integrated=record["description"],
        )

    @cached_property
    def fitted_model(self) -> BaseModel:
        options = ObservationOptions(effects=self.settings["effects"])
        marginal = _integrate_effects(require_stan_model(self.model), options, None, self.seed)
        assert marginal is not None
        return marginal

    @property
    def diagnostic_records(self) -> list[Diagnostic]:
        template, details = (
            "{description} The Gaussian is that of the other parameters.",
            {"description": self.integrated},
        )
        return [
            Diagnostic("integrated_effects", Severity.INFO, template, details=details),
            *super().diagnostic_records,
        ]


def _integrate_effects(
    model: Model, options: ObservationOptions, inits: Inits | None, seed: int
) -> MarginalModel | LaplaceMarginalModel | None:
    """Use quadrature if the effects fall into independent groups, and otherwise Laplace's method."""
    try:
        return build_marginal_model(model, options)
    except NoIndependentGroupsError as error:
        try:
            rng = create_random_stream(seed, INITS_STREAM)
            starts = (
                None if inits is None else draw_init_points(model, inits, count_listed_inits(inits) or 1, rng)
            )
            return LaplaceMarginalModel(model, error.effects, starts)
        except (ConvergenceError, LimitExceededError, UnsupportedModelError) as cause:
            message = f"{error} Laplace's method cannot integrate them out either. {cause}"
            raise NoIndependentGroupsError(message, error.effects) from None


def laplace(
    model: BaseModel,
    draws: int = 4000,
    seed: int | None = None,
    *,
    inits: Inits | None = None,
    effects: str | Sequence[str] | None = None,
) -> GaussianDraws:
    """Draw from Laplace's approximation: the Gaussian with the curvature at the highest mode found.

    The density is that of the unconstrained parameters, Jacobian included. The joint mode of a multilevel model is
    no estimate, so there the group effects are integrated out first (Tierney and Kadane, 1986), and then drawn given
    each draw of the other parameters. Effects that fall into no independent groups, such as crossed effects and the
    coefficients of a spline, are integrated out by Laplace's method along with the regression coefficients. The
    Gaussian is then that of the scales.

    Parameters
    ----------
    model : Model or FunctionModel
    draws : int
    seed : int, optional
        By default one is drawn, and the result reports it.
    inits : mapping, list of mappings or function, optional
        Where to look for the mode.
    effects : list of str, optional
        The group effects to integrate out. By default they are found in the program. ``[]`` asks for the Gaussian at
        the joint mode.

    Returns
    -------
    GaussianDraws

    Examples
    --------
    >>> model = bbstan.Model("examples/regression.stan", "examples/regression.csv")
    >>> bbstan.laplace(model, seed=1).summary()
    """
    require_model(model)
    draws, seed, options = (
        model.validate_draw_count(draws),
        resolve_seed(seed),
        ObservationOptions(effects=effects),
    )
    if isinstance(model, Model):
        model = _integrate_effects(model, options, inits, seed) or model
    elif options.effects:
        raise ArgumentError(f"effects needs a Stan program, and {model.name} is Python. Leave it out.")
    has_searched = isinstance(model, LaplaceMarginalModel)
    mode = (model.mode_search if has_searched else search_from_inits(model, inits, seed)).get_highest_mode()
    marginal = model if isinstance(model, MarginalModel | LaplaceMarginalModel) else None
    effect_names = list(marginal.effects) if marginal else options.effects
    settings = {
        name: value for name, value in (("inits", inits), ("effects", effect_names)) if value is not None
    }
    fields = build_result_fields(
        "laplace", model, build_laplace_gaussian(mode), draws, seed, settings, get_known_modes(model, mode)
    )
    if marginal:
        return MarginalGaussianDraws(**fields, integrated=marginal.description)
    return GaussianDraws(**fields)
