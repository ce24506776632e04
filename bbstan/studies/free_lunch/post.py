"""The post's R functions in Python. docs/reference/names.md maps each R name to its counterpart here."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

import bbstan
from bbstan.errors import ArgumentError
from bbstan.inference.bootstrap import BootstrapDraws
from bbstan.numerics.arrays import Floats
from bbstan.runtime.seeds import create_random_stream
from bbstan.runtime.validation import validate_real
from bbstan.studies.study import get_program_path

GRID_POINTS = 1000
_TIE_BREAK_STREAM = 9


def post_model(data: Mapping[str, Any], engine: str | None = None) -> bbstan.Model:
    """Load the post's program, whose only parameter is tau = theta^2, with the post's data list."""
    return bbstan.Model(get_program_path("free_lunch"), data, engine)


def weighted_model(data: Mapping[str, Any], engine: str | None = None) -> bbstan.Model:
    """Load the post's program with a weight `w` for each observation, initially 1."""
    return bbstan.Model(get_program_path("free_lunch_weighted"), {**data, "w": np.ones(data["N"])}, engine)


def signed_model(data: Mapping[str, Any], engine: str | None = None) -> bbstan.Model:
    """Load the true posterior with theta as its parameter, which has one mode for each sign."""
    return bbstan.Model(get_program_path("free_lunch_signed"), data, engine)


def signed_objective(data: Mapping[str, Any], engine: str | None = None) -> bbstan.Model:
    """Load the function of theta that the post maximises: the true density times |theta|.

    Multiplying by |theta| = sqrt(tau) is equivalent to adding 0.5 to `tau_prior_shape`.
    """
    return signed_model({**data, "tau_prior_shape": data["tau_prior_shape"] + 0.5}, engine)


def log_posterior(
    model: bbstan.Model | bbstan.Draws, theta: ArrayLike, z_prob: float | None = None
) -> Floats:
    """Port of `EvalLogPost`: Stan's log density at tau = theta^2, with the Jacobian, plus the sign's log prior.

    Parameters
    ----------
    model : Model or Draws
        The result of `post_model` or `weighted_model`, or a fit of either.
    theta : float or array
    z_prob : float, optional
        The prior probability that theta is positive. By default it is ``prob`` in the model's data.

    Returns
    -------
    ndarray
        One value for each theta. As in R, it omits the constants that Stan's ``~`` drops, and is -inf at 0.
    """
    model = _require_tau_model(model)
    z_prob = model.data["prob"] if z_prob is None else validate_real("z_prob", z_prob, 0, 1)
    theta = np.atleast_1d(np.asarray(theta, dtype=float))
    lp = np.full(theta.shape, -np.inf)
    in_support = np.square(theta) != 0
    if in_support.any():
        lp[in_support] = model.log_density(_unconstrain_theta(model, theta[in_support]))
    return lp + _compute_sign_log_prior(theta, z_prob)


def theta_grid(
    model: bbstan.Model | bbstan.Draws, theta_max: float | None = None, *, z_prob: float | None = None
) -> pd.DataFrame:
    """Port of `GetThetaGridLp`: evaluate `log_posterior` on an even grid from -theta_max to theta_max.

    Parameters
    ----------
    model : Model or Draws
        The result of `post_model` or `weighted_model`, or a fit of either.
    theta_max : float, optional
        By default it is 1.3 times the largest |theta| among the fit's draws. Given a `Model`, the draws come from
        ``bbstan.sample(model, seed=1)``.
    z_prob : float, optional
        The prior probability that theta is positive. By default it is ``prob`` in the model's data.

    Returns
    -------
    DataFrame
        1,000 rows of theta and lp.
    """
    tau_model = _require_tau_model(model)
    if theta_max is None:
        fit = model if isinstance(model, bbstan.Draws) else bbstan.sample(model, seed=1)
        theta_max = 1.3 * np.sqrt(np.nanmax(fit.stan_variable("tau")))
    theta_max = validate_real("theta_max", theta_max, 0, ends=False)
    theta = np.linspace(-theta_max, theta_max, GRID_POINTS)
    return pd.DataFrame({"theta": theta, "lp": log_posterior(tau_model, theta, z_prob)})


def normalised(lp: ArrayLike) -> Floats:
    """Return exp(lp), scaled to sum to 1. Subtracting the maximum first prevents underflow at large N."""
    density = np.exp(np.asarray(lp) - np.max(lp))
    return density / density.sum()


def bootstrap_fits(model: bbstan.Model, weights: Any, draws: int | None, seed: int) -> BootstrapDraws:
    """Port of `DrawBootstrapSample`, `GetBootstrapFit` and `GetMAP`: maximise the density for every resample.

    Parameters
    ----------
    model : Model
        The result of `weighted_model`.
    weights : {"multinomial", "dirichlet"} or array of shape (draws, N)
        The post resamples, which is "multinomial".
    draws : int or None
        The number of resamples, or None if `weights` is an array.
    seed : int

    Returns
    -------
    Draws
        The optimal tau for each resample.
    """
    return bbstan.bootstrap(
        model, draws, seed, weights=weights, weight_variable="w", jacobian=True, optimizer="stan"
    )


def bootstrap_curves(
    model: bbstan.Model, fits: BootstrapDraws, theta_max: float, count: int = 10
) -> pd.DataFrame:
    """Port of `boot_lp_df`: the posterior curves of the first resamples.

    Parameters
    ----------
    model : Model
        The result of `weighted_model`.
    fits : Draws
        The result of `bootstrap_fits`.
    theta_max : float
        The half-width of the grid.
    count : int
        The number of curves.

    Returns
    -------
    DataFrame
        The columns are theta, lp, the resample number b, and probability, which sums to 1 for each b.
    """
    grids = [theta_grid(model.with_data(w=fits.weights(b)), theta_max) for b in range(min(count, len(fits)))]
    return pd.concat(
        [grid.assign(b=b, probability=normalised(grid["lp"])) for b, grid in enumerate(grids, start=1)],
        ignore_index=True,
    )


def bootstrap_table(model: bbstan.Model, fits: BootstrapDraws) -> pd.DataFrame:
    """Port of `GetBootstrapResult`: compare the two modes of every resample.

    Parameters
    ----------
    model : Model
        The result of `weighted_model`.
    fits : Draws
        The result of `bootstrap_fits`.

    Returns
    -------
    DataFrame
        One row for each resample: the higher mode (theta_opt), and the log density (lp_pos, lp_neg) and its second
        derivative (lp_hess_neg, lp_hess_pos) at each mode. A tie between the modes is broken at random.
    """
    theta = np.sqrt(fits.stan_variable("tau"))

    def compute_derivative(point: Floats) -> Floats:
        # Stan's gradient is with respect to log tau = 2 log |theta|.
        return fits.log_density_gradient(_unconstrain_theta(model, point))[1][:, 0] * 2 / point

    log_density = fits.log_density_gradient(_unconstrain_theta(model, theta))[0]
    lp_pos = log_density + _compute_sign_log_prior(theta, model.data["prob"])
    lp_neg = log_density + _compute_sign_log_prior(-theta, model.data["prob"])
    # The sign's prior is constant on each side of zero, so both modes have the same second derivative.
    hessian = (compute_derivative(theta * (1 + 1e-5)) - compute_derivative(theta * (1 - 1e-5))) / (
        2e-5 * theta
    )
    tie_break = create_random_stream(fits.seed, _TIE_BREAK_STREAM).random(len(theta)) < 0.5
    is_positive = np.where(lp_pos == lp_neg, tie_break, lp_pos > lp_neg)
    return pd.DataFrame(
        {
            "theta_opt": np.where(is_positive, theta, -theta),
            "lp_pos": lp_pos,
            "lp_neg": lp_neg,
            "lp_hess_neg": hessian,
            "lp_hess_pos": hessian,
        }
    )


def local_optima(objective: bbstan.Model, draws: int, seed: int) -> pd.DataFrame:
    """Run the variant that the post only argues: optimise each resample from one initial value, uniform on (-2, 2).

    Parameters
    ----------
    objective : Model
        The result of `signed_objective`.
    draws : int
        The number of resamples.
    seed : int

    Returns
    -------
    DataFrame
        One row for each resample: the initial value (start) and the local optimum (theta).
    """
    fits = bbstan.bootstrap(objective, draws, seed, weights="multinomial", restarts=1, optimizer="stan")
    return pd.DataFrame({"start": fits.starts[:, 0], "theta": fits.stan_variable("theta")})


def _require_tau_model(model_or_fit: object) -> bbstan.Model:
    """Return the model. A program with theta as its parameter would silently be evaluated at theta^2."""
    model = model_or_fit.model if isinstance(model_or_fit, bbstan.Draws) else model_or_fit
    if not isinstance(model, bbstan.Model) or list(model.bijector.names) != ["tau"]:
        raise ArgumentError(
            "model must have tau as its only parameter: pass post_model(data), weighted_model(data) or a fit of one."
        )
    return model


def _compute_sign_log_prior(theta: Floats, z_prob: float) -> Floats:
    with np.errstate(divide="ignore"):
        return np.log(np.where(theta > 0, z_prob, 1 - z_prob))


def _unconstrain_theta(model: bbstan.Model, theta: Floats) -> Floats:
    """Return the unconstrained points, log tau, as one row for each theta."""
    return model.bijector.inverse(np.square(theta)[:, None])
