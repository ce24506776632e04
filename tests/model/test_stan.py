import threading

import numpy as np
import pandas as pd
import pytest

import bbstan
from bbstan import BBStanError

MEAN = "data { int N; vector[N] y; } parameters { real mu; } model { y ~ normal(mu, 1); }"
HIDDEN_MARKOV = """
data { int N; vector[N] y; }
parameters { real<lower=0, upper=1> stay; }
model {
  matrix[2, N] terms;
  for (n in 1:N) for (k in 1:2) terms[k, n] = normal_lpdf(y[n] | k, 1);
  target += hmm_marginal(terms, [[stay, 1 - stay], [1 - stay, stay]], [0.5, 0.5]');
}
"""


def test_data_may_be_a_frame_with_added_values():
    code = "data { int N; vector[N] y; real s; } parameters { real mu; } model { y ~ normal(mu, s); }"
    model = bbstan.Model(code, pd.DataFrame({"y": [1.0, 3.0]}), set={"s": 2})
    assert model.log_density([0.0]) == pytest.approx(-10 / 8)
    assert model.with_data(s=1).log_density([0.0]) == pytest.approx(-5)
    assert model.log_density([0.0]) == pytest.approx(-10 / 8)


def test_old_array_syntax_is_upgraded():
    assert "array[N] real x;" in bbstan.Model("data { int N;\n real x[N]; }", {"N": 1, "x": [1]}).code


def test_a_type_error_points_into_the_included_file(tmp_path):
    (tmp_path / "prior.stan").write_text("// a prior\nmu ~ nromal(0, 1);\n")
    (tmp_path / "model.stan").write_text("parameters { real mu; }\nmodel {\n#include prior.stan\n}\n")
    with pytest.raises(BBStanError, match=r"(?s)prior\.stan, line 2.*nromal"):
        bbstan.Model(tmp_path / "model.stan")


def test_data_that_the_program_rejects():
    code = 'data { real a; } transformed data { if (a > 1) reject("a is big"); } parameters { real mu; }'
    with pytest.raises(BBStanError, match="a is big"):
        bbstan.Model(code, {"a": 2})


def test_falls_back_to_cmdstan_unless_engine_is_explicit(capsys):
    assert bbstan.Model(HIDDEN_MARKOV, {"y": [1, 2, 2]}).engine == "cmdstan"
    assert capsys.readouterr().err.count("\n") == 1
    with pytest.raises(BBStanError, match=r"hmm_marginal.*Use the cmdstan engine"):
        bbstan.Model(HIDDEN_MARKOV, {"y": [1, 2, 2]}, "embedded")


def test_jacobian_false_preserves_lp_function_increments():
    code = """functions { real shifted_lp(real s) { target += -s; return s + 1; } }
              parameters { real<lower=0> s; } transformed parameters { real t = shifted_lp(s); }"""
    model = bbstan.Model(code)
    assert model.log_density([1.0], jacobian=False) == pytest.approx(-np.e)
    assert model.log_density([1.0]) == pytest.approx(1 - np.e)


def test_nuts_runs_outside_the_main_thread():
    code = "parameters { real a; } model { a ~ student_t(5, 0, 1); a ~ von_mises(0, 1); }"
    fits = []
    thread = threading.Thread(target=lambda: fits.append(bbstan.sample(bbstan.Model(code), 50, 1, chains=1)))
    thread.start()
    thread.join()
    assert len(fits[0]) == 50


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: bbstan.sample(model, 0), "draws must be an integer"),
        (lambda model: bbstan.sample(model, seed=-1), "seed must be"),
        (lambda model: bbstan.sample(model, inits={"nu": 1}), "nu is not a parameter"),
        (lambda model: bbstan.sample("model.stan"), "must be a model"),
        (lambda model: model.log_density([1, 2]), "Expected 1 numbers"),
        (lambda model: model.on("stan"), "no engine named"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(BBStanError, match=message):
        call(bbstan.Model(MEAN, {"y": [1, 2]}))


def test_nonfinite_density_reports_stan_message():
    with pytest.raises(BBStanError, match="Scale parameter is -1"):
        bbstan.sample(bbstan.Model("parameters { real a; } model { a ~ normal(0, -1); }"))


@pytest.mark.parametrize("rows", [5, 40])
def test_a_scalar_against_a_vector_in_a_loop(rows):
    y, mu = np.linspace(-1, 2, rows), np.array([0.1, 0.2, 0.4])
    code = """data { int N; vector[N] y; vector[N] w; } parameters { vector[3] mu; }
              model { for (n in 1:N) target += w[n] * normal_lupdf(y[n] | mu, 1); }"""
    model = bbstan.Model(code, {"y": y, "w": np.ones(rows)})
    assert model.log_density(mu) == pytest.approx(-np.square(y[:, None] - mu).sum() / 2)
    fit = bbstan.bootstrap(model, 5, seed=1, weight_variable="w")
    np.testing.assert_allclose(fit.values, np.outer(fit.weights() @ y / rows, np.ones(3)), atol=1e-4)
