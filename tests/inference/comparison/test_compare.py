from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import plotnine as p9
import pytest
from hierarchies import build_funnel
from hypothesis import given, settings
from hypothesis import strategies as st
from known_cases import load_case_model, read_case_json
from scipy import stats

import bbstan
from bbstan.analysis.program_analysis import ProgramAnalyzer
from bbstan.inference.comparison import figures, runner
from bbstan.inference.comparison.distances import (
    Sample,
    compute_correlation_error,
    compute_parameter_distances,
)
from bbstan.inference.comparison.page import FILES
from bbstan.inference.comparison.verdict import WIDENED_CODE, grade_method
from bbstan.model.marginal.integral import EffectsIntegral
from bbstan.model.weighted.density import WeightsAsParameters
from bbstan.report.files import PAGES
from bbstan.results.diagnostics import Diagnostic, Severity
from bbstan.studies.free_lunch import post

METHODS = ["nuts", "bootstrap", "laplace", "variational", "multimodal"]
REGRESSION = """data { int N; int K; matrix[N, K] X; vector[N] y; } parameters { vector[K] b; real<lower=0> sigma; }
                model { b ~ normal(0, 10); y ~ normal(X * b, sigma); }"""
NON_CENTRED = """data { int J; vector[J] y; vector[J] se; } parameters { real mu; real<lower=0> tau; vector[J] z; }
                 model { mu ~ normal(0, 5); tau ~ normal(0, 5); z ~ std_normal(); y ~ normal(mu + tau * z, se); }"""


def simulate_regression(rows, columns, noise_sd=lambda x: 1):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(rows, columns))
    return bbstan.Model(REGRESSION, {"X": x, "y": x.sum(axis=1) + noise_sd(x[:, 0]) * rng.normal(size=rows)})


def compute_verdict(values, reference_draws):
    samples = [
        Sample([f"p{index}" for index in range(draws.shape[1])], draws, len(draws))
        for draws in (values, reference_draws)
    ]
    return grade_method(
        compute_parameter_distances(*samples), compute_correlation_error(*samples), None
    ).verdict


@settings(derandomize=True, database=None, max_examples=10, deadline=None)
@given(st.integers(0, 1000), st.floats(-5, 5), st.sampled_from([1, 200]))
def test_noise_alone_is_good_and_real_errors_are_graded_in_any_units(seed, log_units, width):
    reference_draws, other_draws = 10**log_units * np.random.default_rng(seed).normal(size=(2, 4000, width))
    assert compute_verdict(other_draws[:500], reference_draws) == "good"
    assert compute_verdict(other_draws + 0.55 * 10**log_units, reference_draws) == "rough"
    assert compute_verdict(other_draws * 0.5, reference_draws) == "bad"


@pytest.mark.parametrize(("shift", "is_widened"), [(0.2, False), (0.3, True)])
def test_grade_that_relies_on_the_noise_allowance_is_marked(shift, is_widened):
    draws = np.random.default_rng(1).normal(size=(400, 1))
    distances = compute_parameter_distances(Sample(["p"], draws + shift, 400), Sample(["p"], draws, 400))
    grade = grade_method(distances, None, None)
    assert grade.verdict == "good" and (grade.reason.code == WIDENED_CODE) == is_widened


def test_star_and_its_reason_are_printed(tmp_path):
    comparison = bbstan.compare(simulate_regression(200, 1), seed=1)
    reason = Diagnostic(WIDENED_CODE, Severity.WARNING, "within the allowance")
    comparison = replace(comparison, reasons={**comparison.reasons, "variational": reason})
    text = repr(bbstan.load(comparison.save(tmp_path / "result.bbstan")))
    assert "good*" in text and "variational: within the allowance" in text
    assert comparison.table.loc["variational", "verdict"] == "good"


def test_nuts_that_fails_its_diagnostics_is_not_good():
    model = simulate_regression(200, 1)
    comparison = bbstan.compare(model, seed=1, reference=bbstan.sample(model, draws=200, seed=1))
    assert comparison.reference == "multimodal" and comparison.table.loc["nuts", "verdict"] == "rough"
    assert comparison.reasons["nuts"].code == "compare.failed_checks"


@pytest.mark.parametrize("is_multilevel", [False, True])
def test_program_is_analysed_and_integrated_once(monkeypatch, is_multilevel):
    data = {"y": 3 * np.cos(np.arange(64)), "se": np.ones(64)}
    model = bbstan.Model(NON_CENTRED, data) if is_multilevel else simulate_regression(200, 1)
    calls = Counter()

    def count_instances(cls):
        initialize = cls.__init__

        def initialize_and_count(*arguments, **options):
            calls[cls] += 1
            initialize(*arguments, **options)

        monkeypatch.setattr(cls, "__init__", initialize_and_count)

    for cls in (bbstan.Model, ProgramAnalyzer, EffectsIntegral, WeightsAsParameters):
        count_instances(cls)
    comparison = bbstan.compare(model, seed=1, draws=2000)
    assert {"bootstrap", "laplace", "jackknife"} <= set(comparison.fits)
    assert calls == Counter(
        {ProgramAnalyzer: 1, EffectsIntegral if is_multilevel else WeightsAsParameters: 1}
    )


def test_plot_resolves_a_narrow_mode():
    rng = np.random.default_rng(1)
    draws = pd.DataFrame({"x": np.r_[rng.normal(-2, 0.15, 3480), rng.normal(0.2, 0.015, 520)]})
    curve = figures.plot_marginals({"nuts": draws}, "nuts", ["x"], {"x": "x"}).data
    peaks = curve.groupby(curve["value"] > -1)["density"].max()
    np.testing.assert_allclose(peaks, np.array([0.87 / 0.15, 0.13 / 0.015]) / np.sqrt(2 * np.pi), rtol=0.2)


def test_wrong_shape_fails_despite_matching_moments():
    rng = np.random.default_rng(1)
    assert compute_verdict(rng.normal(size=(4000, 1)), rng.choice([-1.0, 1.0], (4000, 1))) != "good"


@pytest.mark.parametrize("seed", range(5))
def test_heavy_tails_are_graded_by_ranks(seed):
    rng = np.random.default_rng(seed)
    reference_draws, other_draws = 1 / rng.gamma(0.4, size=(2, 4000, 1))
    assert compute_verdict(other_draws, reference_draws) == "good"
    assert (
        compute_verdict(other_draws[other_draws < np.quantile(other_draws, 0.8)][:, None], reference_draws)
        != "good"
    )
    # The normal with the peak and curvature of Student's t, whose 95% interval is under half as wide.
    assert compute_verdict(rng.normal(0, (2 / 3) ** 0.5, (4000, 1)), rng.standard_t(2, (4000, 1))) != "good"


def test_chains_that_stay_in_their_modes_are_never_good():
    """Three chains of four start in the heavier mode, which is just its mass."""
    code = """parameters { real x; }
              model { target += log_mix(0.25, normal_lpdf(x | -2, 0.1), normal_lpdf(x | 2, 0.1)); }"""
    nuts = bbstan.compare(bbstan.Model(code), seed=1).table.loc["nuts"]
    assert nuts["mode_mass_error"] < 0.01 and nuts["verdict"] == "rough"


def test_everything_is_good_on_a_large_regression():
    comparison = bbstan.compare(simulate_regression(2000, 3), seed=1)
    assert comparison.reference == "nuts" and comparison.error_bar_verdict == "adequate"
    assert comparison.table["verdict"].to_dict() == dict.fromkeys(METHODS, "good")
    assert comparison.parameters.loc[("bootstrap", "b[1]"), "sd"] == pytest.approx(2000**-0.5, rel=0.1)


def test_wrong_correlation_fails_despite_matching_marginals():
    rng = np.random.default_rng(1)
    reference_draws = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 4000)
    assert compute_verdict(rng.normal(size=(4000, 2)), reference_draws) == "bad"


def test_overconfident_model_is_reported_and_bootstrap_is_robust(tmp_path):
    model = simulate_regression(1000, 2, np.abs)
    comparison = bbstan.compare(model, seed=1)
    assert comparison.find_diagnostic("methods.good").details["methods"] == ["laplace", "variational"]
    assert comparison.error_bar_verdict == "overconfident" and "b[1] (1." in comparison.headline[1]
    assert comparison.table.loc["bootstrap", "verdict"] == "robust"
    # With noise of sd |x|, the slope's variance is E[x^4] = 3 times what the model says.
    assert comparison.error_bars.loc["b[1]", "ratio"] == pytest.approx(np.sqrt(3), rel=0.15)
    page = (comparison.save(tmp_path) / "report.html").read_text(encoding="utf-8")
    assert 'class="grade robust"' in page and 'class="grade good"' in page
    written = {path.name for path in tmp_path.iterdir()}
    assert "modes.png" not in written and written <= {*FILES, *PAGES, ".bbstan-files.json"}


@pytest.mark.parametrize("seed", range(6))
def test_correct_model_is_not_flagged_as_overconfident(seed):
    x, noise = np.split(np.random.default_rng(seed).normal(size=(40, 5)), [4], axis=1)
    comparison = bbstan.compare(bbstan.Model(REGRESSION, {"X": x, "y": noise[:, 0]}), seed=1, draws=2000)
    assert not comparison.error_bars["overconfident"].any()


def test_clusters_and_an_existing_run_are_passed_on():
    rng, labels = np.random.default_rng(1), np.repeat(np.arange(50), 10)
    y = rng.normal(size=50)[labels] + rng.normal(size=500)
    model = bbstan.Model(REGRESSION, {"X": np.ones((500, 1)), "y": y})
    run = bbstan.sample(model, seed=7)
    comparison = bbstan.compare(model, seed=1, reference=run, cluster=labels)
    np.testing.assert_array_equal(comparison.fits["nuts"].values, run.values)
    expected = np.bincount(labels, y).std() * np.sqrt(50) / 500
    np.testing.assert_allclose(
        comparison.error_bars.loc["b[1]", ["robust_sd", "bootstrap_sd"]].tolist(), expected, rtol=0.1
    )
    with pytest.raises(bbstan.BBStanError, match="no variable or column"):
        bbstan.compare(model, cluster="school")


def test_a_method_that_fails_is_reported(monkeypatch):
    monkeypatch.setattr(runner, "laplace", lambda *_, **__: 1 / 0)
    table = bbstan.compare(simulate_regression(200, 1), seed=1).table
    assert table.loc["laplace", "verdict"] == "none" and "ZeroDivisionError" in table.loc["laplace", "reason"]
    assert table.loc["variational", "verdict"] == "good"


def test_a_simulated_sign_is_explained():
    comparison = bbstan.compare(post.post_model(read_case_json("free_lunch", "case_a")["stan_data"]), seed=1)
    assert " z " in str(comparison.find_diagnostic("simulated_discrete"))


@pytest.mark.parametrize("engine", ["embedded", pytest.param("cmdstan", marks=pytest.mark.cmdstan)])
def test_the_bootstrap_is_bad_on_the_posts_model(engine):
    comparison = bbstan.compare(
        post.signed_model(read_case_json("free_lunch", "case_a")["stan_data"], engine), seed=1
    )
    assert list(comparison.table.index) == METHODS + ["pathfinder"] * (engine == "cmdstan")
    assert comparison.table.loc[["bootstrap", "multimodal"], "verdict"].tolist() == ["bad", "good"]
    assert comparison.table.loc["bootstrap", "mode_mass_error"] == pytest.approx(0.2, abs=0.01)
    assert engine == "embedded" or comparison.reasons["pathfinder"].code == "compare.distinct_draws"


@pytest.mark.parametrize("seed", [1, 2])
def test_the_bootstrap_is_never_good_on_a_small_hierarchy(seed):
    comparison = bbstan.compare(
        bbstan.Model(NON_CENTRED, read_case_json("edges/centred_hierarchy", "data")), seed=seed
    )
    assert comparison.table.loc["bootstrap", "verdict"] == "bad"
    assert comparison.find_diagnostic("compare.bootstrap_narrow")


def test_chains_confined_to_one_mode_are_not_the_reference():
    model = load_case_model("multimodal/narrow_and_wide")
    comparison = bbstan.compare(model, seed=1, reference=bbstan.sample(model, seed=1, inits={"theta": 0.19}))
    assert comparison.fits["nuts"].problems == []
    assert comparison.reference == "multimodal"
    assert comparison.table.loc["nuts", "mode_mass_error"] == pytest.approx(0.867, abs=0.01)


def test_no_reference_means_no_verdict(tmp_path):
    comparison = bbstan.compare(load_case_model("refused/unidentified"), seed=1, draws=400)
    assert comparison.reference is None and set(comparison.table["verdict"]) == {"none"}
    assert comparison.reasons["bootstrap"].code == "compare.method_refused"
    assert comparison.headline[0] in (comparison.save(tmp_path) / "report.html").read_text(encoding="utf-8")


def test_page_truncates_tables_and_escapes_names(tmp_path):
    (tmp_path / "<b>x.stan").write_text("parameters { vector[200] v; } model { v ~ std_normal(); }")
    comparison = bbstan.compare(bbstan.Model(tmp_path / "<b>x.stan"), seed=1, draws=2000)
    page = (comparison.save(tmp_path / "out") / "report.html").read_text(encoding="utf-8")
    assert comparison.table.loc[["bootstrap", "laplace"], "verdict"].tolist() == ["none", "good"]
    assert comparison.plot().data["parameter"].nunique() == 9
    assert page.count("<tr>") < 80 and page.count("data:image/png") == 2
    assert "<b>x" not in page + comparison._repr_html_()


def test_page_of_an_improper_posterior_has_its_figures(tmp_path):
    """On separated data NUTS diverges to about 1e200. That run takes half a minute, so its draws are imitated."""
    comparison = bbstan.compare(simulate_regression(200, 1), seed=1, draws=400)
    nuts = comparison.fits["nuts"]
    diverged = replace(nuts, values=np.exp(np.random.default_rng(1).uniform(300, 460, nuts.values.shape)))
    ungraded = replace(
        comparison,
        fits={"nuts": diverged},
        reference=None,
        parameters=pd.DataFrame(),
        error_bars=None,
        modes=None,
    )
    assert (ungraded.save(tmp_path) / "report.html").read_text("utf-8").count("data:image/png") == 2


def test_failing_figure_leaves_the_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr(
        figures, "plot_pairs", lambda *_: p9.ggplot() + p9.geom_point(p9.aes("absent", "absent"))
    )
    comparison = bbstan.compare(simulate_regression(200, 1), seed=1, draws=400)
    page = (comparison.save(tmp_path) / "README.md").read_text("utf-8")
    assert comparison.headline[0] in page and "left out: pairs" in page
    assert [path.name for path in tmp_path.glob("*.png")] == ["marginals.png"]


def test_several_fits_are_pointed_to_compare_models():
    model = bbstan.Model("parameters { real mu; } model { mu ~ std_normal(); }")
    fit = bbstan.laplace(model, 10, seed=1)
    for arguments in ((fit, fit), (model, model), ({"a": fit},)):
        with pytest.raises(bbstan.errors.ArgumentError, match="compare_models"):
            bbstan.compare(*arguments)


def test_centred_hierarchy_has_the_transport_sampler_as_its_reference():
    comparison = bbstan.compare(build_funnel("centred", 12)[0], seed=1, draws=2000, workers=1)
    assert (comparison.reference, comparison.fits["nuts"].sampler) == ("nuts", "transport")
    assert comparison.reasons["multimodal"].code == "compare.stopped_early"


def test_mode_that_only_one_chain_visits_is_weighed():
    code = """transformed data { vector[3] c = [11, -13, 17]'; } parameters { vector[3] x; }
              model { target += -0.5 * dot_self(x) + 330 * exp(-50 * dot_self(x - c)); }"""
    model, centre = bbstan.Model(code), [11, -13, 17]
    run = bbstan.sample(model, 800, seed=1, inits=[{"x": [0, 0, 0]}] * 3 + [{"x": centre}], warmup=100)
    assert len(bbstan.multimodal(model, 400, seed=1).modes) == 1
    comparison = bbstan.compare(model, seed=1, draws=400, reference=run)
    assert comparison.reference == "multimodal"
    # The spike is 40 units of log density higher, and its volume is only 16 units smaller.
    np.testing.assert_allclose(comparison.fits["multimodal"].values.mean(axis=0), centre, atol=0.01)


def test_large_hierarchy_gets_no_full_rank_fit():
    comparison = bbstan.compare(build_funnel("noncentred", 520)[0], seed=1, draws=1600, workers=1)
    assert comparison.reference == "nuts" and "variational" not in comparison.fits
    assert "over 500 parameters" in comparison.table.loc["variational", "reason"]
    assert comparison.table.loc["laplace", "verdict"] != "none"


@pytest.mark.parametrize("spread, expected_draws", [(0, 100), (3, 400)])
def test_bootstrap_of_few_groups_stops_early_only_if_it_is_bad(spread, expected_draws):
    """With no spread between the groups, most optima have tau = 0, which the posterior is far from."""
    code = """data { int J; vector[J] y; } parameters { real mu; real<lower=0> tau; vector[J] u; }
              model { tau ~ normal(0, 5); u ~ normal(mu, tau); y ~ normal(u, 1); }"""
    y = (0.5 + spread) * stats.norm.ppf((np.arange(50) + 0.5) / 50)
    comparison = bbstan.compare(bbstan.Model(code, {"y": y}), seed=1, draws=2000, workers=1)
    assert len(comparison.fits["bootstrap"]) == expected_draws
    assert (comparison.table.loc["bootstrap", "verdict"] == "bad") == (spread == 0)


def test_more_draws_reach_the_costly_methods():
    fits = bbstan.compare(build_funnel("noncentred", 70)[0], seed=1, draws=8000, workers=1).fits
    assert [len(fits[method]) for method in ("nuts", "laplace", "bootstrap")] == [8000, 2000, 800]


def test_variational_fit_in_a_funnel_stops_early_with_the_converged_grade():
    model, _ = build_funnel("centred", 8)
    comparison = bbstan.compare(model, seed=1)
    stopped, converged = comparison.fits["variational"], bbstan.variational(model, seed=1)
    assert converged.converged and len(stopped.elbos) < len(converged.elbos) / 2
    assert comparison.table.loc["variational", "verdict"] == "bad"
    assert "stopped after" in comparison.table.loc["variational", "reason"]
    assert converged.stan_variable("tau").std() < comparison.fits["nuts"].stan_variable("tau").std() / 1.6
    repeated = bbstan.variational(model, seed=1, max_steps=stopped.settings["max_steps"])
    np.testing.assert_array_equal(repeated.values, stopped.values)
