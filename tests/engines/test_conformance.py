"""Both engines are tested against the same closed forms."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import bbstan
from bbstan.errors import StorageError

PROGRAM = """
data { int N; vector[N] y; }
transformed data { real noise = normal_rng(0, 1); }
parameters { real mu; real<lower=0> rate; matrix[2, 3] m; }
transformed parameters { matrix[3, 2] flipped = m'; }
model {
  print("never shown");
  if (mu > 50) reject("mu is too large");
  y ~ normal(mu, 1);
  rate ~ gamma(3, 2);
  to_vector(m) ~ normal([1, 2, 3, 4, 5, 6], 1);
}
generated quantities { real seen = noise; real fresh = normal_rng(mu, rate - 0.01); }
"""
Y = np.array([0.5, 1.5, 2.5, 3.5])


@pytest.fixture(scope="module", params=["embedded", pytest.param("cmdstan", marks=pytest.mark.cmdstan)])
def model(request):
    return bbstan.Model(PROGRAM, {"y": Y}, request.param, seed=1)


@pytest.fixture
def points():
    return np.random.default_rng(1).normal(size=(5, 8))


@pytest.mark.parametrize("jacobian", [True, False])
def test_density_and_gradient_match_the_closed_form(model, points, jacobian, capfd):
    mu, log_rate, m = points[:, 0], points[:, 1], points[:, 2:] - np.arange(1, 7)
    power = 3 if jacobian else 2
    expected = (
        -np.square(Y - mu[:, None]).sum(1) / 2
        + power * log_rate
        - 2 * np.exp(log_rate)
        - np.square(m).sum(1) / 2
    )
    log_densities, gradients = model.log_density_gradient(points, jacobian)
    np.testing.assert_allclose(log_densities, expected, rtol=1e-12)
    np.testing.assert_allclose(
        gradients, np.column_stack([Y.sum() - 4 * mu, power - 2 * np.exp(log_rate), -m]), atol=1e-12
    )
    assert capfd.readouterr().out == ""


def test_rejected_point_does_not_affect_batch(model, points):
    expected = model.log_density(points)
    points[[0, 3], 0], points[2, 4] = 60, np.nan
    np.testing.assert_array_equal(
        model.log_density(points), [-np.inf, expected[1], -np.inf, -np.inf, expected[4]]
    )
    assert "mu is too large" in model.explain_rejection(points[0])


def test_outputs_are_named_and_ordered_as_in_cmdstanpy(model, points):
    table = model.compute_outputs(points, seed=1)
    assert table.columns[:5] == ("mu", "rate", "m.1.1", "m.2.1", "m.1.2")
    assert table.columns[8:10] + table.columns[-2:] == ("flipped.1.1", "flipped.2.1", "seen", "fresh")
    np.testing.assert_allclose(table.values[:, 1], np.exp(points[:, 1]))
    np.testing.assert_allclose(table.values[:, 9], points[:, 4])


def test_failed_generated_quantity_preserves_parameters(model, points):
    points[1, 1] = -10
    values = model.compute_outputs(points, seed=1).values
    assert np.isnan(values[:, -1]).tolist() == [False, True, False, False, False]
    assert values[1, 1] == pytest.approx(np.exp(-10))


def test_nuts_recovers_the_posterior(model):
    fit = bbstan.sample(model, 2002, seed=3)
    summary = fit.summary()
    assert len(fit) == 2002
    for name, mean, sd in [("mu", 2, 0.5), ("rate", 1.5, np.sqrt(3) / 2), ("flipped[3,1]", 5, 1)]:
        assert abs(summary.loc[name, "mean"] - mean) < 4 * summary.loc[name, "mcse"]
        assert summary.loc[name, "sd"] == pytest.approx(sd, rel=0.15)
    np.testing.assert_array_equal(fit.stan_variable("flipped"), fit.stan_variable("m").transpose(0, 2, 1))


def test_sampler_seed_is_reproducible_and_independent_of_transformed_data(model, points):
    first, repeated, other = (bbstan.sample(model, 8, seed, chains=1, warmup=30) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.values, repeated.values)
    assert not np.array_equal(first.stan_variable("mu"), other.stan_variable("mu"))
    assert (
        first.stan_variable("seen")[0]
        == other.stan_variable("seen")[0]
        == model.compute_outputs(points, 7).values[0, -2]
    )


def test_model_round_trips_through_pickle(model, points):
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).log_density(points), model.log_density(points)
    )


@pytest.mark.cmdstan
def test_full_disk_raises(points, monkeypatch):
    model = bbstan.Model(PROGRAM, {"y": Y}, "cmdstan")
    model.log_density(points)  # compiles
    monkeypatch.setattr("shutil.disk_usage", lambda _directory: SimpleNamespace(free=0))
    with pytest.raises(StorageError, match="No space left"):
        model.log_density(points)
