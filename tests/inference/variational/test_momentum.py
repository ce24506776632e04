import numpy as np
import pytest
from hierarchies import build_funnel

import bbstan
from bbstan.inference.variational.algorithms import BatchMatch
from bbstan.inference.variational.loop import Loop
from bbstan.numerics.gaussian import Gaussian


@pytest.mark.parametrize("mean_field", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_extrapolation_repeats_an_affine_map(seed, mean_field):
    rng = np.random.default_rng(seed)

    def draw_gaussian():
        scale = np.tril(rng.uniform(0.5, 2, (4, 4)))
        return Gaussian(rng.normal(size=4), scale.diagonal() if mean_field else scale)

    first, step, noise = draw_gaussian(), draw_gaussian(), rng.normal(size=(5, 4))
    third = first.compose_with(step).extrapolate_from(first)
    expected = first.transform_noise(step.transform_noise(step.transform_noise(noise)))
    np.testing.assert_allclose(third.transform_noise(noise), expected)


def test_fit_with_momentum_is_the_limit_of_plain_steps():
    model = build_funnel("centred", 12)[0]
    fits = [bbstan.variational(model, draws=10, seed=seed) for seed in range(3)]
    loop = Loop(model, BatchMatch(), np.random.default_rng(1), 64)
    limit = loop.run_round(loop.run_round(Gaussian.create_standard(model.dims, False), 600), 600)
    assert all(fit.converged for fit in fits)
    assert np.median([fit.gaussian.measure_change(limit) for fit in fits]) < 0.2
