"""The choice between a multilevel program's joint posterior and its marginal over the group effects."""

from typing import NamedTuple

import numpy as np

from bbstan.inference.multimodal.search.program_structure import has_multimodal_construct
from bbstan.model.base import BaseModel
from bbstan.model.marginal.exact import ExactMarginal, build_exact_marginal
from bbstan.numerics.gaussian import is_adequate_fit


class _MultilevelSettings(NamedTuple):
    max_small_data_size: int = 60
    """In numbers of data. Up to this, the marginal's integral costs almost nothing."""
    min_data_per_effect: int = 100
    """With less, the joint posterior is seldom nearly Gaussian."""
    gaussian_test_points: int = 100


_SETTINGS = _MultilevelSettings()


def choose_marginal_posterior(model: BaseModel) -> ExactMarginal | None:
    """Return the posterior with its group effects integrated out, if that is exact and faster to sample."""
    # The search for a mixture's narrow terms rewrites the program, which a marginal posterior does not have.
    if has_multimodal_construct(model) or not (marginal := build_exact_marginal(model)):
        return None
    is_well_measured = model.data_size > _SETTINGS.min_data_per_effect * (model.dims - marginal.dims)
    return None if is_well_measured and _is_nearly_gaussian(model) else marginal


def is_small_marginal(model: BaseModel) -> bool:
    return isinstance(model, ExactMarginal) and model.data_size <= _SETTINGS.max_small_data_size


def _is_nearly_gaussian(model: BaseModel) -> bool:
    search = model.mode_search
    if len(search.modes) != 1 or search.failures:
        return False
    mode, noise = (
        search.get_highest_mode(),
        np.random.default_rng(0).standard_normal((_SETTINGS.gaussian_test_points, model.dims)),
    )
    return is_adequate_fit(
        model.log_density(mode.point + noise @ mode.scale.T) + np.square(noise).sum(axis=1) / 2
    )
