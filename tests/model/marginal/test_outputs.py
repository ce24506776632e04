"""The effects that a multilevel fit reports, and the options that work on groups."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
from known_cases import CASES, load_case_model, read_case_json
from scipy import stats

import bbstan
from bbstan.errors import ArgumentError
from bbstan.model.marginal import effects, integral
from bbstan.model.marginal.errors import NoIndependentGroupsError, NotIntegrableError
from bbstan.model.marginal.weighted import build_grouped_model
from bbstan.model.weighted.options import ObservationOptions

INTERCEPTS, LOGISTIC = "multilevel/intercepts_centred", "multilevel/logistic_small_groups"


def test_skewed_effects_follow_their_conditional_distribution():
    data = read_case_json("multilevel/positive_effects", "data")
    fit = bbstan.bootstrap(load_case_model("multilevel/positive_effects"), 300, seed=1)
    shape, rate = (fit.stan_variable(name)[:, None] for name in ("shape", "rate"))
    uniform = stats.gamma.cdf(fit.stan_variable("lambda") * (rate + data["exposure"]), shape + data["y"])
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 0.01
    assert stats.kstest(uniform[:, np.array(data["y"]) == 0].ravel(), "uniform").pvalue > 0.01


def test_nested_effects_follow_their_conditional_distribution():
    data = read_case_json("multilevel/nested_levels", "data")
    fit = bbstan.bootstrap(load_case_model("multilevel/nested_levels"), 40, seed=1)
    schools, rooms = data["S"], data["C"]
    identity, school_of_room = np.eye(schools + rooms), np.array(data["school"]) - 1
    residuals = [
        identity[:schools],
        identity[schools:] - identity[school_of_room],
        identity[schools + np.array(data["room"]) - 1],
    ]
    whitened = []
    for _, draw in fit.to_pandas().iterrows():
        sds, targets = (
            draw[["sd_school", "sd_room", "sigma"]],
            [np.full(schools, draw["mu"]), np.zeros(rooms), data["y"]],
        )
        design = np.vstack([rows / sd for rows, sd in zip(residuals, sds, strict=True)])
        mean = np.linalg.lstsq(
            design, np.concatenate([np.array(t) / sd for t, sd in zip(targets, sds, strict=True)])
        )[0]
        whitened.append((draw.filter(like="a_").to_numpy() - mean) @ np.linalg.cholesky(design.T @ design))
    assert stats.kstest(np.ravel(whitened), "norm").pvalue > 0.01


def test_derived_values_come_from_the_drawn_effects():
    fit = bbstan.bootstrap(load_case_model(LOGISTIC), 20, seed=1)
    assert fit.stan_variable("u") == pytest.approx(fit.stan_variable("tau")[:, None] * fit.stan_variable("z"))
    assert "Integrated out z by adaptive quadrature, in 120 independent groups" in str(fit)


def test_generated_quantities_use_the_group_weights():
    data, weights = read_case_json(INTERCEPTS, "data"), np.array(read_case_json(INTERCEPTS)["weights"])
    text = (CASES / INTERCEPTS / "model.stan").read_text()
    text += "generated quantities { real by_row = mean(y - b * x); real by_group = mean(a); }"
    fit = bbstan.bootstrap(bbstan.Model(text, data), weights=weights, seed=1)
    residuals = data["y"] - fit.stan_variable("b")[:, None] * data["x"]
    by_row = np.average(residuals, axis=1, weights=weights[:, np.array(data["g"]) - 1])
    assert fit.stan_variable("by_row") == pytest.approx(by_row)
    assert fit.stan_variable("by_group") == pytest.approx(fit.stan_variable("a").mean(axis=1))


@pytest.mark.parametrize(
    "loop",
    [
        "for (n in 1:N) total[g[n]] += y[n];",
        "for (j in 1:J) for (n in 1:N) if (g[n] == j) total[j] += y[n];",
        "for (n in 1:N) for (j in 1:J) if (j == g[n] && y[n] != 0) total[j] = total[j] + y[n];",
        "for (j in 1:J) { real s = 0; for (n in 1:N) { real v = y[n]; if (g[n] == j) s += v; } total[j] = s; }",
        "for (j in 1:J) for (n in 1:N) total[j] += y[n] * (g[n] == j);",
        "for (j in 1:J) for (n in 1:N) total[j] += g[n] == j ? y[n] : 0;",
        "for (j in 1:J) for (n in 1:N) { if (g[n] != j) continue; total[j] += y[n]; }",
    ],
)
def test_sum_within_a_group_takes_no_weight(loop):
    data, weights = read_case_json(INTERCEPTS, "data"), np.array(read_case_json(INTERCEPTS)["weights"])[:3]
    text = (CASES / INTERCEPTS / "model.stan").read_text()
    text += (
        f"generated quantities {{ vector[J] total = rep_vector(0, J); {loop} real q = mean(square(total)); }}"
    )
    fit = bbstan.bootstrap(bbstan.Model(text, data), weights=weights, seed=1)
    totals = np.bincount(np.array(data["g"]) - 1, data["y"], data["J"])
    assert fit.stan_variable("total") == pytest.approx(np.tile(totals, (3, 1)))
    assert fit.stan_variable("q") == pytest.approx(weights @ totals**2 / weights.sum(axis=1))


@pytest.mark.parametrize("case", [INTERCEPTS, LOGISTIC])
def test_draw_depends_only_on_seed_and_index(case):
    model = load_case_model(case)
    expected = bbstan.bootstrap(model, 150, seed=3, workers=1).values
    with ThreadPoolExecutor(2) as executor:
        assert np.array_equal(bbstan.bootstrap(model, 150, seed=3, executor=executor).values, expected)
    assert np.array_equal(bbstan.bootstrap(model, 7, seed=3, workers=2).values, expected[:7])


def test_density_can_be_pickled():
    density = build_grouped_model(load_case_model(LOGISTIC), for_optima=True).density
    copy, point = pickle.loads(pickle.dumps(density)), np.array([[-0.3, 0.7, 0.5]])
    assert np.array_equal(copy.evaluate(point, np.ones(120))[1], density.evaluate(point, np.ones(120))[1])


def test_clusters_and_strata_apply_to_groups():
    model, g = load_case_model(INTERCEPTS), np.array(read_case_json(INTERCEPTS, "data")["g"])
    by_row = bbstan.bootstrap(model, 10, seed=1, cluster=(g - 1) // 2, strata=g > 20)
    by_group = bbstan.bootstrap(model, 10, seed=1, cluster=np.arange(50) // 2, strata=np.arange(50) >= 20)
    weights = by_row.scheme.get_rows(0, 10)
    assert np.array_equal(by_row.values, by_group.values)
    assert np.array_equal(weights[:, ::2], weights[:, 1::2])
    assert weights[:, :20].sum(axis=1) == pytest.approx(20)
    assert np.array_equal(bbstan.bootstrap(model, seed=1, **by_row.settings).values, by_row.values)
    assert np.array_equal(
        bbstan.bootstrap(model, 10, seed=1, cluster="g").values, bbstan.bootstrap(model, 10, seed=1).values
    )
    with pytest.raises(ArgumentError, match="cluster splits a group: rows"):
        bbstan.bootstrap(model, cluster=np.arange(len(g)) % 7)
    with pytest.raises(bbstan.BBStanError, match="each of 50 weights"):
        bbstan.bootstrap(model, weights=np.ones((3, len(g))))


def test_integer_weight_equals_repeating_the_group():
    data, counts = (
        read_case_json(LOGISTIC, "data"),
        np.random.default_rng(0).multinomial(120, np.full(120, 1 / 120)),
    )
    members = [
        np.flatnonzero(np.array(data["g"]) == group + 1) for group in np.repeat(np.arange(120), counts)
    ]
    rows = np.concatenate(members)
    repeated = {key: np.array(data[key])[rows] for key in "xy"}
    repeated |= {"N": len(rows), "J": 120, "g": np.repeat(np.arange(1, 121), list(map(len, members)))}
    fits = [
        bbstan.bootstrap(load_case_model(LOGISTIC), weights=counts[None], seed=1),
        bbstan.bootstrap(
            bbstan.Model(CASES / LOGISTIC / "model.stan", repeated), weights=np.ones((1, 120)), seed=1
        ),
    ]
    assert np.abs((fits[0].values - fits[1].values)[0, :3] / read_case_json(LOGISTIC)["scale"]).max() < 0.02


def test_inits_restarts_and_the_jacobian():
    model, expected = load_case_model(INTERCEPTS), read_case_json(INTERCEPTS)
    weights, inits = np.array(expected["weights"]), {"tau": 3.0, "a": np.zeros(50)}
    for options in ({"inits": inits}, {"restarts": 2}):
        fit = bbstan.bootstrap(model, weights=weights, seed=1, **options)
        assert fit.values[:, :4] == pytest.approx(np.array(expected["optimum"]), abs=1e-3)
    mode = bbstan.bootstrap(model, weights=np.ones((1, 50)), jacobian=True, seed=1).points[0]
    assert mode == pytest.approx(bbstan.laplace(model, 10, seed=1).location, abs=1e-3)


def test_weight_variable_with_group_effects_is_rejected():
    text = (
        (CASES / INTERCEPTS / "model.stan").read_text().replace("vector[N] y;", "vector[N] y; vector[N] w;")
    )
    text = text.replace(
        "y ~ normal(a[g] + b * x, sigma);",
        "for (n in 1:N) target += w[n] * normal_lpdf(y[n] | a[g[n]] + b * x[n], sigma);",
    )
    with pytest.raises(NotIntegrableError, match="w cannot weight their groups"):
        bbstan.bootstrap(bbstan.Model(text, read_case_json(INTERCEPTS, "data")), weight_variable="w")


@pytest.mark.cmdstan
def test_cmdstan_gives_the_same_draws():
    expected = read_case_json("multilevel/positive_effects")
    model = load_case_model("multilevel/positive_effects", "cmdstan")
    fit = bbstan.bootstrap(model, weights=np.array(expected["weights"]), seed=1)
    assert fit.engine == "cmdstan"
    assert np.abs((fit.values[:, :2] - expected["optimum"]) / expected["scale"]).max() < 0.01


def test_compare_prepares_the_integral_once(monkeypatch):
    model, prepared_models = load_case_model(INTERCEPTS), []

    def prepare_integral(model, grouping):
        prepared_models.append(model)
        return integral.EffectsIntegral(model, grouping)

    monkeypatch.setattr(effects, "EffectsIntegral", prepare_integral)
    comparison = bbstan.compare(model, draws=400, seed=1, workers=1)
    assert {"bootstrap", "laplace", "multimodal"} <= comparison.fits.keys()
    assert prepared_models.count(model) == 1


def test_shared_integral_does_not_change_the_draws():
    model = load_case_model(LOGISTIC)
    bbstan.laplace(model, 10, seed=1)
    bbstan.bootstrap(model, 10, seed=2, jacobian=True, prior_weight=0.5)
    expected = bbstan.bootstrap(load_case_model(LOGISTIC), 10, seed=1).values
    assert np.array_equal(bbstan.bootstrap(model, 10, seed=1).values, expected)


def test_integral_is_not_shared_across_options_or_data():
    model = load_case_model(INTERCEPTS)
    shared = effects.build_marginal_model(model).integral
    assert effects.build_marginal_model(model, ObservationOptions()).integral is shared
    assert effects.build_marginal_model(model, ObservationOptions(effects=[])) is None
    assert effects.build_marginal_model(model.with_data(y=2 * model.data["y"])).integral is not shared


@pytest.mark.parametrize("statement", ["", "sum(a) ~ normal(0, 1);"])
def test_cache_does_not_keep_the_model_alive(statement):
    text = (CASES / INTERCEPTS / "model.stan").read_text().replace("y ~", f"{statement} y ~")
    model = bbstan.Model(text, read_case_json(INTERCEPTS, "data"))
    for _ in range(2):
        with pytest.raises(NoIndependentGroupsError) if statement else nullcontext():
            build_grouped_model(model, for_optima=True)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("case", [INTERCEPTS, LOGISTIC])
def test_effects_do_not_depend_on_other_rows(case):
    marginal = effects.build_marginal_model(load_case_model(case))
    points = np.tile(marginal.mode_search.get_highest_mode().point, (700, 1))
    expected = marginal.sample_joint_points(points, seed=1)
    points[3] = expected[3] = np.nan
    assert np.array_equal(marginal.sample_joint_points(points[:333], seed=1), expected[:333], equal_nan=True)
