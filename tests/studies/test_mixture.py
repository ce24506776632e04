import json

import numpy as np
import pytest

import bbstan
from bbstan.errors import ArgumentError, BBStanError, DataError
from bbstan.report.pages import render_markdown_page
from bbstan.studies import mixture
from bbstan.studies.mixture import tables
from bbstan.studies.mixture.data import ASYMMETRIC_PRIOR_MEAN, TRUE_PARAMETERS, load_observations
from bbstan.studies.study import get_program_path


@pytest.fixture(scope="module")
def study():
    return mixture.run(engine="embedded", draws=50, n=400)


def test_restarts_cover_all_labellings_and_match_true_score(study):
    results = study.results
    assert results["covered"]["10 restarts"] == 6
    assert max(results["covered"][method] for method in ("fixed start", "variational")) < 6
    assert results["true_score"] == pytest.approx(-1.904, abs=0.2)
    assert list(results["score"].values()) == pytest.approx([results["true_score"]] * 4, abs=0.05)


def test_only_multimodal_recovers_true_shares(study):
    errors = dict(study.results["share_error"])
    assert errors.pop("multimodal") < 0.005
    assert min(errors.values()) > 0.08


def test_true_shares_match_prior_at_true_means(study):
    weights = np.exp(
        [
            np.array(ASYMMETRIC_PRIOR_MEAN)[list(permutation)] @ [0, 2, 4]
            for permutation in tables.PERMUTATIONS
        ]
    )
    assert list(study.results["shares"]["truth"].values()) == pytest.approx(weights / weights.sum(), abs=0.01)


def test_score_equals_mixture_log_density():
    observations = load_observations(None, 100, 1)
    model = bbstan.Model(get_program_path("mixture"), observations.to_stan_data(observations.train))
    densities = (
        np.exp(-((observations.test[:, None] - [0, 2, 4]) ** 2) / 2) / np.sqrt(2 * np.pi) @ [0.1, 0.3, 0.6]
    )
    assert tables.compute_score_at(model, TRUE_PARAMETERS) == pytest.approx(np.log(densities).mean())


def test_report_contains_results(study, tmp_path):
    directory = study.save(tmp_path)
    assert json.loads((directory / "results.json").read_text())["covered"] == study.results["covered"]
    assert "Only `multimodal` gets every share" in (directory / "README.md").read_text()


def test_user_data_are_rescaled():
    observations = load_observations(np.random.default_rng(0).normal(1e6, 50, 100), None, 1)
    combined = np.concatenate([observations.train, observations.test])
    assert (len(observations.test), combined.mean(), combined.var()) == pytest.approx((20, 3, 2.8))


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"data": [1.0, 2.0]}, BBStanError, "number of observations"),
        ({"data": [0, 1] * 50}, DataError, "y has 2 distinct"),
        ({"data": list(range(50)), "n": 40}, ArgumentError, "^n "),
        ({"n": 3}, BBStanError, "^n "),
        ({"draws": 0}, BBStanError, "^draws "),
    ],
)
def test_invalid_input_raises(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        mixture.run(engine="embedded", **arguments)


def test_method_without_draws_has_nan_shares(study):
    model = bbstan.Model("parameters { vector[3] mu; } model { mu[1] ~ normal(0, 1); }")
    shares = tables.tabulate_shares({"multimodal": bbstan.multimodal(model, seed=1)})
    assert shares.loc["multimodal"].isna().all()
    values = {
        **study.template_values,
        "tables": study.tables,
        "results": study.results,
        "multimodal_failure": "The reason.",
    }
    text = render_markdown_page("mixture.md", values, {"means": "means.png", "shares": "shares.png"})
    assert "returned no draws for these data. The reason." in text
    assert "Only `multimodal`" not in text
