"""Weight schemes for counts, samples and blocks."""

import numpy as np
import pytest

from bbstan.errors import BBStanError
from bbstan.model.weighted.design import Units
from bbstan.model.weighted.weights import create_weight_scheme

DRAWS = 8000
SD_TOLERANCE = 4 / np.sqrt(2 * DRAWS)
COUNTS = Units(np.array([300, 0, 50, 150]), np.zeros(4, dtype=int), np.arange(4))
SAMPLES = Units(np.ones(240, dtype=int), np.repeat([0, 1], 120), np.arange(240))
DESIGNS = {
    "counts": (COUNTS, {}),
    "samples": (SAMPLES, {}),
    "clusters": (Units.from_row_count(240), {"cluster": np.arange(240) // 2}),
    "clusters within counts": (COUNTS, {"cluster": np.arange(500) // 2}),
    "blocks": (Units.from_row_count(600), {"block": 5}),
    "blocks of two series": (Units.from_row_count(1200), {"block": 4, "strata": np.arange(1200) % 2}),
}


@pytest.mark.parametrize("kind", ["dirichlet", "multinomial"])
@pytest.mark.parametrize("name", DESIGNS)
def test_a_weighted_sum_has_the_variance_that_the_design_predicts(kind, name):
    units, options = DESIGNS[name]
    scheme = create_weight_scheme(kind, units, 1, **options)
    weights = scheme.get_rows(0, DRAWS)
    effects = units.counts * np.cumsum(np.random.default_rng(2).normal(size=len(units)))
    predicted = np.linalg.norm(scheme.design.split_independent_parts(effects[:, None]))
    # Dirichlet weights of m units have m / (m + 1) of that variance.
    assert (weights @ effects).std() == pytest.approx(predicted, rel=SD_TOLERANCE + 0.005)
    np.testing.assert_allclose(weights @ units.counts, units.observation_count)
    np.testing.assert_array_equal(scheme.get_rows(37, 41), weights[37:41])


@pytest.mark.parametrize("kind", ["dirichlet", "multinomial"])
def test_blocks_give_bartletts_long_run_variance(kind):
    noise = np.random.default_rng(3).normal(size=1004)
    series = np.convolve(noise, np.ones(5), "valid")
    centred = series - series.mean()
    variance = sum((1 - abs(lag) / 10) * centred @ np.roll(centred, lag) for lag in range(-9, 10))
    weights = create_weight_scheme(kind, Units.from_row_count(1000), 1, block=10).get_rows(0, DRAWS)
    assert (weights @ series).std() == pytest.approx(np.sqrt(variance), rel=SD_TOLERANCE + 0.005)


def test_each_sample_keeps_its_total():
    weights = create_weight_scheme("dirichlet", SAMPLES, 1).get_rows(0, 5)
    np.testing.assert_allclose(weights[:, :120].sum(axis=1), 120)


@pytest.mark.parametrize(
    ("weights", "units", "options", "cause"),
    [
        (np.ones(10), Units.from_row_count(10), {}, "single vector.*survey weights"),
        (np.ones((10, 1)), Units.from_row_count(10), {}, "single vector.*survey weights"),
        ("dirichlet", Units.from_row_count(10), {"block": 6}, "too few blocks"),
        ("dirichlet", Units.from_row_count(10), {"block": 0}, "block"),
        ("dirichlet", Units.from_row_count(10), {"block": 2, "cluster": np.arange(10)}, "cluster or block"),
        ("dirichlet", COUNTS, {"block": 2}, "count keeps no order"),
        (np.ones((2, 10)), Units.from_row_count(10), {"block": 2}, "Leave them out"),
    ],
)
def test_misuse_is_explained(weights, units, options, cause):
    with pytest.raises(BBStanError, match=cause):
        create_weight_scheme(weights, units, 1, **options)
