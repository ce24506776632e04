"""The public functions of the multimodal method."""

from contextlib import suppress

import numpy as np

from bbstan.errors import OPTIONAL_STEP_ERRORS, LimitExceededError
from bbstan.inference.inits import Inits
from bbstan.inference.multimodal.assembly import build_result
from bbstan.inference.multimodal.estimation import estimate_posterior
from bbstan.inference.multimodal.multilevel import choose_marginal_posterior
from bbstan.inference.multimodal.result import MultimodalDraws
from bbstan.model.base import BaseModel, require_model
from bbstan.runtime.seeds import resolve_seed

MAX_MULTIMODAL_DIMS = 1000
"""Far above the size at which importance sampling fails for any posterior but a Gaussian."""


def multimodal(
    model: BaseModel, draws: int = 4000, seed: int | None = None, *, inits: Inits | None = None
) -> MultimodalDraws:
    """Find the posterior's modes, measure the mass of each, and draw from the posterior.

    The modes come from optimisation from many starts. The masses and draws come from Pareto-smoothed importance
    sampling (Vehtari et al., 2024) with an adaptive mixture (Cappé et al., 2008), annealed where need be (Neal, 2001).

    Parameters
    ----------
    model : Model or FunctionModel
        With at most 1,000 parameters.
    draws : int
        How many draws to return.
    seed : int, optional
        Fixes the run. By default one is drawn, and the result reports it.
    inits : mapping, sequence of mappings or function, optional
        More starts for the search, at modes that you know of or suspect.

    Returns
    -------
    MultimodalDraws
        Draws, and the table `modes` with these columns before each mode's location:

        - `mass`, `mass_se`: the probability of the points that lead uphill to the mode, and its standard error.
        - `height`: its log density minus the highest mode's, so -2.3 is a tenth as high.
        - `start_share`: the share of Stan's default starts, or of `inits`, from which an optimiser ends there.
        - `bootstrap_share`: the share of bootstrap draws in which it is the highest mode.

        Where the method's checks fail, `reliable` is False, `reason` says why, and the masses and draws are NaN.

    Examples
    --------
    >>> model = bbstan.Model("stan/narrow_and_wide.stan", {"N": 3, "x": [2.1, 1.4, 2.6]})
    >>> fit = bbstan.multimodal(model, seed=1)
    >>> fit.modes[["mass", "theta"]]
    >>> estimate, standard_error = fit.probability("theta", low=0)
    """
    return _run_multimodal(model, draws, seed, inits, quick=False)


def run_quick_multimodal(model: BaseModel, draws: int, seed: int) -> MultimodalDraws:
    """Run `multimodal` for a caller that can fall back on NUTS. It tempers only if several peaks compete for the mass.

    With many parameters it may raise `SearchStoppedError`.
    """
    return _run_multimodal(model, draws, seed, None, quick=True)


@np.errstate(all="ignore")
def _run_multimodal(
    model: BaseModel, draws: int, seed: int | None, inits: Inits | None, quick: bool
) -> MultimodalDraws:
    require_model(model)
    draws, seed = model.validate_draw_count(draws), resolve_seed(seed)
    if model.dims > MAX_MULTIMODAL_DIMS:
        raise LimitExceededError(
            f"{model.name} has {model.dims:,} parameters, and multimodal takes at most {MAX_MULTIMODAL_DIMS:,}. "
            "Use sample, with chains from many starts."
        )

    def fit_posterior(posterior: BaseModel) -> MultimodalDraws:
        search, state = estimate_posterior(posterior, draws, seed, inits, quick)
        return build_result(posterior, search, state, seed, {"draws": draws, "inits": inits})

    if marginal := choose_marginal_posterior(model):
        with suppress(*OPTIONAL_STEP_ERRORS):
            if (fit := fit_posterior(marginal)).reliable:
                return fit
    return fit_posterior(model)
