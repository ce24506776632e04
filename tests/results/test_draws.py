import numpy as np
import pytest

import bbstan
from bbstan.errors import ArgumentError
from bbstan.report import figures

CODE = """parameters { array[2] vector[3] b; real s; }
          model { for (i in 1:2) b[i] ~ normal(10 * i + [1, 2, 3], 0.01); s ~ std_normal(); }"""


@pytest.fixture(scope="module")
def fit():
    return bbstan.sample(bbstan.Model(CODE), 2000, seed=1)


def test_variables_have_their_declared_shape(fit):
    np.testing.assert_allclose(fit.stan_variable("b").mean(axis=0), [[11, 12, 13], [21, 22, 23]], atol=0.01)
    assert fit.stan_variable("s").shape == (2000,)
    assert fit.to_pandas()["b[2,1]"].mean() == pytest.approx(21, abs=0.01)
    with pytest.raises(ArgumentError, match="There are b, s"):
        fit.stan_variable("c")


def test_summary_is_a_frame_that_prints_its_notes_last(fit):
    summary, s = fit.summary("s", level=0.9), fit.stan_variable("s")
    np.testing.assert_allclose(
        summary.loc["s", ["mean", "sd", "95%"]], [s.mean(), s.std(ddof=1), np.quantile(s, 0.95)]
    )
    assert repr(summary).endswith(fit.notes[-1])
    assert "seed 1" in repr(fit) and "<table" in fit._repr_html_()


def test_a_drawn_seed_repeats_the_run():
    model = bbstan.Model(CODE)
    first = bbstan.sample(model, 20, warmup=50)
    np.testing.assert_array_equal(
        bbstan.sample(model, seed=first.seed, **first.settings).values, first.values
    )


def test_plot_holds_the_draws(fit):
    data = fit.plot(["s", "b[1,1]"]).data
    np.testing.assert_array_equal(data.loc[data["variable"] == "s", "value"], fit.stan_variable("s"))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_arviz_gets_the_chains(fit):
    posterior = fit.to_arviz().posterior
    assert posterior["b"].shape == (4, 500, 2, 3)
    np.testing.assert_array_equal(posterior["s"].to_numpy().ravel(), fit.stan_variable("s"))


def test_chains_in_different_modes_are_reported():
    model = bbstan.Model("parameters { real a; } model { square(a) ~ normal(25, 0.1); }")
    fit = bbstan.sample(model, 400, seed=1, inits=[{"a": 5}, {"a": -5}])
    assert fit.diagnostics["r_hat"] > 1.5
    assert fit.problems[0] in repr(fit)


def test_the_hdi_is_the_shortest_interval():
    fit = bbstan.sample(
        bbstan.Model("parameters { real<lower=0> x; } model { x ~ exponential(1); }"), 20_000, 1
    )
    row = fit.summary(level=0.9, interval="hdi").loc["x"]
    assert row["hdi_5%"] < 0.01 and row["hdi_95%"] == pytest.approx(np.log(10), abs=0.12)
    with pytest.raises(ArgumentError, match="for a bootstrap"):
        fit.summary(interval="bca")


def test_a_variable_of_size_zero_exists():
    code = "data { int K; } parameters { real a; matrix[K, 3] b; } model { a ~ std_normal(); }"
    fit = bbstan.laplace(bbstan.Model(code, {"K": 0}), 10, 1)
    assert fit.stan_variable("b").shape == (10, 0, 3) and fit.summary(["a", "b"]).index.tolist() == ["a"]


def test_group_effects_are_listed_last():
    code = """data { vector[60] y; } parameters { vector[60] z; real mu; real<lower=0> tau; }
              model { z ~ std_normal(); y ~ normal(mu + tau * z, 1); }"""
    fit = bbstan.sample(bbstan.Model(code, {"y": 3 * np.cos(np.arange(60))}), 100, 1, warmup=50)
    assert fit.columns[0] == "z[1]" and fit.summary().index[:3].tolist() == ["mu", "tau", "z[1]"]
    names = [line.split()[0] for line in repr(fit).splitlines()]
    assert names[names.index("mean") + 1 :][:2] == ["mu", "tau"]
    assert fit.plot().data["variable"].cat.categories[:2].tolist() == ["mu", "tau"]


def test_labels_are_shown_as_text():
    code = """data { int N; int J; array[N] int<lower=1, upper=J> g; } parameters { vector[J] a; }
              model { a ~ std_normal(); }"""
    fit = bbstan.laplace(bbstan.Model(code, {"g": [r"$\bad{$", "<b>"]}), 50, 1)
    assert fit.summary().index.tolist() == ["a[1]", "a[2]"] and "a[2] <b>" in repr(fit.summary())
    assert "a[2] &lt;b&gt;" in fit._repr_html_()
    assert figures.render_plot(fit.plot()).startswith(b"\x89PNG")
