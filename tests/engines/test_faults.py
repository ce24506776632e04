"""Programs that unmodified stanli miscomputes or refuses, against closed forms."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from known_cases import load_case_model, read_case_json
from scipy import stats

import bbstan
from bbstan.engines.cmdstan import workspace
from bbstan.engines.embedded import stanc
from bbstan.engines.protocol import SizeMismatchError
from bbstan.errors import DataError, EngineError, LimitExceededError, ProgramError

MEAN = "data { int N; vector[N] y; } parameters { real mu; } %s model { y ~ normal(mu, 1); } %s"
Y = {"y": [-1, 0.5, 0.8, -0.2]}


def load_with_default_engine(name):
    return load_case_model(f"faults/{name}", engine=None)


def test_vectorized_truncation_includes_normalizer():
    model, y = (
        load_case_model("faults/truncated_parameters"),
        np.array(read_case_json("faults/truncated_parameters", "data")["y"]),
    )

    def compute_log_density(mu, tau):
        priors = stats.norm.logpdf([mu, tau], 0, 2).sum()
        return priors + stats.truncnorm.logpdf(y, -mu / tau, np.inf, mu, tau).sum()

    values = [(-1.2, 1.2), (0.6, 0.5)]
    actual = model.log_density(model.bijector.inverse([[*pair, *y] for pair in values]), jacobian=False)
    assert actual[0] - actual[1] == pytest.approx(
        compute_log_density(*values[0]) - compute_log_density(*values[1])
    )


def test_invariant_density_in_branch_counts_every_iteration():
    summary = bbstan.sample(load_case_model("faults/loop_in_a_branch"), 2000, seed=1).summary()
    assert abs(summary.loc["p", "mean"] - 0.9) < 4 * summary.loc["p", "mcse"]


def test_empty_loop_adds_no_terms():
    code = "data { int N; } parameters { real a; } model { for (n in 2:N) a ~ std_normal(); }"
    assert [bbstan.Model(code, {"N": count}).log_density([2.0]) for count in (0, 1, 3)] == [0, 0, -4]


def test_mir_repairs_apply_to_derived_programs():
    model = load_case_model("faults/loop_in_a_branch")
    point = np.array([[0.0, 0.0]])
    assert model.load_variant(model.code).log_density(point, False)[0] == pytest.approx(8 * np.log(0.5))


def test_ordinal_rng_substitute_runs_embedded():
    model = load_case_model("faults/ordinal_outputs")
    table = model.compute_outputs(
        np.tile(model.bijector.inverse({"b": 1, "c": [-0.5, 1]}), (4000, 1)), seed=1
    )
    assert {column.split(".")[0] for column in table.columns} == {"b", "c", "eta", "log_lik", "y_rep"}
    shares = np.bincount(table.values[:, table.columns.index("y_rep.3")].astype(int))[1:] / 4000
    np.testing.assert_allclose(shares, np.diff(stats.logistic.cdf([-np.inf, -1.5, 0, np.inf])), atol=0.03)


def test_failed_generated_quantity_is_reported_without_dropping_draws(capsys):
    fit = bbstan.sample(load_case_model("faults/failing_output"), 2000, seed=1)
    summary, mu = fit.summary(), fit.stan_variable("mu")
    assert abs(summary.loc["mu", "mean"] - 0.025) < 4 * summary.loc["mu", "mcse"]
    np.testing.assert_array_equal(np.isnan(fit.stan_variable("k")), mu < 0)
    assert "poisson_rng: Rate parameter" in capsys.readouterr().err


def test_failed_generated_quantity_preserves_transformed_parameters():
    code = MEAN % (
        "transformed parameters { real twice = 2 * mu; }",
        "generated quantities { int k = poisson_rng(mu); }",
    )
    np.testing.assert_array_equal(
        bbstan.Model(code, Y).compute_outputs(np.array([[-1.0]]), 1).values, [[-1, -2, np.nan]]
    )


def test_a_jacobian_function_counts_only_with_the_jacobian():
    model, point = load_case_model("faults/jacobian_function"), [0.2, 0.7]
    assert model.log_density(point) - model.log_density(point, jacobian=False) == pytest.approx(0.7)
    fit = bbstan.bootstrap(model, 5, seed=1)
    np.testing.assert_allclose(fit.stan_variable("mu"), fit.weights() @ model.data["y"] / 30, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vector_of_one", r"line 3: the length of y is 3 and the length of a is 1"),
        ("wrong_size_output", r"line 12: the size of the value for resid is 4 and its declared size is 2"),
    ],
)
def test_sizes_that_do_not_match_are_an_error_at_their_line(name, message):
    with pytest.raises(SizeMismatchError, match=message):
        load_with_default_engine(name)


def test_size_mismatch_in_unreachable_branch_is_accepted():
    outputs = "generated quantities { vector[N > 9 ? N : 1] r; if (N > 9) r = y - mu; }"
    assert bbstan.Model(MEAN % ("", outputs), Y, "embedded").compute_outputs(
        np.zeros((1, 1)), 1
    ).values.shape == (
        1,
        2,
    )


@pytest.mark.parametrize(("name", "reason"), [("fft_outputs", "fft"), ("array_of_tuples", "")])
def test_unsupported_program_falls_back_with_one_message(name, reason, capsys):
    assert load_with_default_engine(name).engine == "cmdstan"
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line
    assert line.endswith("so CmdStan runs it.")


def test_functions_that_stanli_lacks_or_miscomputes_in_outputs():
    outputs = """generated quantities { array[2] real q = quantile(y * mu, {0.3, 1.0}); real n = norm1(y * mu);
                 int rank = size(dims(y * mu)); row_vector[N] flipped = y' * mu; int length = dims(flipped)[1]; }"""
    row = bbstan.Model(MEAN % ("", outputs), Y, "embedded").compute_outputs(np.array([[2.0]]), 1).values[0]
    scaled = 2 * np.array(Y["y"])
    np.testing.assert_allclose(row[1:], [*np.quantile(scaled, [0.3, 1]), 5, 1, *scaled, 4])


@pytest.mark.parametrize(
    ("code", "data", "message"),
    [
        ("data { simplex[2] p; }", {"p": [0.5, 0.6]}, "sum to 1"),
        (
            "data { vector[2] q; } transformed data { simplex[2] p = q; }",
            {"q": [0.5, 0.6]},
            "not a valid simplex",
        ),
        ("data { int g; } parameters { vector[2] a; } model { a[g] ~ std_normal(); }", {"g": 3}, "index 3"),
    ],
)
def test_invalid_data_raises_without_fallback(code, data, message, capsys):
    with pytest.raises(DataError, match=message):
        bbstan.Model(code, data)
    assert "CmdStan" not in capsys.readouterr().err


def test_stochastic_matrix_data_is_accepted():
    code = "data { row_stochastic_matrix[2, 2] P; } parameters { real a; } model { a ~ normal(P[1, 2], 1); }"
    assert bbstan.Model(code, {"P": [[0.5, 0.5], [0.1, 0.9]]}).dims == 1


RANDOM_DATA = """transformed data { real centre = normal_rng(0, 10); }
                 parameters { real mu; } model { mu ~ normal(centre, 1); }"""


def test_the_models_seed_sets_transformed_data_for_every_variant_and_copy():
    model, point = bbstan.Model(RANDOM_DATA, seed=3), np.zeros((1, 1))
    value = model.log_density(point)
    assert bbstan.Model(RANDOM_DATA, seed=3).log_density(point) == value
    assert bbstan.Model(RANDOM_DATA, seed=4).log_density(point) != value
    assert model.load_variant(RANDOM_DATA).log_density(point, True)[0] == value
    assert pickle.loads(pickle.dumps(model)).log_density(point) == value


def test_a_seed_that_was_drawn_is_reported_and_recorded():
    model = bbstan.Model(RANDOM_DATA)
    fit = bbstan.laplace(model, 10, seed=1)
    assert f"seed={model.seed}" in repr(fit)
    assert bbstan.Model.from_record(fit.record).log_density([0.0]) == model.log_density([0.0])
    assert bbstan.Model(MEAN % ("", ""), Y).to_record().notes == []


def test_stanc_error_from_windows_subprocess_is_a_program_error(monkeypatch):
    def raise_semantic_error(_text):
        raise RuntimeError(
            "stanc failed:\nSemantic error in 'C:\\Temp\\x\\model.stan', line 2, column 1:\nNo such name"
        )

    monkeypatch.setattr(stanc.stanli, "stan_to_mir", raise_semantic_error)
    with pytest.raises(ProgramError, match=r"^Semantic error in program, line 2"):
        bbstan.Model("parameters { real a; }\nmodel { a ~ on_windows(); }")


def test_windows_crash_code_raises(tmp_path, monkeypatch):
    crashed = subprocess.CompletedProcess([], 0xC0000005, "")
    monkeypatch.setattr(workspace.processes, "run_process", lambda *_arguments, **_options: crashed)
    with pytest.raises(EngineError, match="crashed with code 0XC0000005"):
        workspace.Workspace(tmp_path, tmp_path, None, None).run_method("log_prob")


def test_toolchain_libraries_are_on_path_for_cmdstanpy(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "usual")
    with workspace.Workspace(tmp_path, tmp_path, {"PATH": "tbb;usual"}, None).add_libraries_to_path():
        assert workspace.os.environ["PATH"] == "tbb;usual"
    assert workspace.os.environ["PATH"] == "usual"


def test_student_t_lccdf_uses_every_element():
    code = """data { int N; vector[N] y; } transformed data { real tail = student_t_lccdf(y | 3, 1, 2); }
              parameters { real mu; } model { target += tail; }"""
    expected = stats.t.logsf(Y["y"], 3, 1, 2).sum()
    assert bbstan.Model(code, Y, "embedded").log_density([0.0]) == pytest.approx(expected)


@pytest.mark.parametrize(
    "statement",
    [
        "{1, 0, 1} ~ binomial_logit_glm({2, 2, 2}, rep_matrix(1, 3, 3), 0, one);",
        "one ~ normal_id_glm(rep_matrix(1, 3, 1), 0, one, 1);",
        "{1, 2, 1} ~ ordered_probit(one, [0, 1]');",
        "[[one[1]]] ~ wishart(3, identity_matrix(2));",
    ],
)
def test_sizes_that_stanli_does_not_check_are_errors(statement):
    with pytest.raises(SizeMismatchError):
        bbstan.Model(f"parameters {{ vector[1] one; }} model {{ {statement} }}", engine="embedded")


def test_any_thread_can_load_a_program_that_needs_stans_stack_or_prints():
    """Runs in a subprocess, because a failure is a crash or a deadlock."""
    script = """
import bbstan
from concurrent.futures import ThreadPoolExecutor
code = '''transformed data { real c = lkj_corr_lpdf(identity_matrix(2) | 1); print(c); }
          parameters { real x; } model { target += c; }'''
print(ThreadPoolExecutor(1).submit(lambda: bbstan.Model(code).log_density([0.0])).result())
"""
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120, check=True
    )
    # With a shape of 1, the one correlation is uniform on (-1, 1).
    assert float(process.stdout) == pytest.approx(np.log(0.5))


@pytest.mark.parametrize(
    "block",
    [
        "model { target += mean(empty); }",
        "model { vector[N] local; mu ~ normal(mean(local), 1); }",
        "model { 1 ~ bernoulli_logit(empty + mu); }",
        "generated quantities { vector[N] theta = dirichlet_rng(empty); }",
    ],
)
def test_empty_argument_that_stanli_mishandles_is_refused(block):
    code = f"data {{ int N; vector[N] empty; }} parameters {{ real mu; }} {block}"
    with pytest.raises(EngineError, match="is empty"):
        bbstan.Model(code, {"N": 0, "empty": []}, engine="embedded")


def test_mean_of_an_empty_container_in_an_untaken_branch_is_accepted():
    code = "data { int N; vector[N] y; } parameters { real mu; } model { target += N ? mean(y) : mu; }"
    assert bbstan.Model(code, {"N": 0, "y": []}, engine="embedded").log_density([2.0]) == 2


def test_open_range_past_the_end_of_an_inner_dimension_is_empty():
    code = """transformed data { array[2, 3] real a = {{1, 2, 3}, {4, 5, 6}};
                                 real c = sum(a[1, 4:]) + sum(a[2, 2:]); }
              parameters { real mu; } model { target += c * mu; }"""
    assert bbstan.Model(code, engine="embedded").log_density([1.0]) == 11


@pytest.mark.parametrize("y", [[], [1.0, 2.5, -3.0]])
@pytest.mark.parametrize("sliced", ["y", "y[1:N]"])
@pytest.mark.parametrize("suffix", ["lpdf", "lupdf"])
def test_reduce_sum_drops_constants_only_for_lupdf(y, sliced, suffix):
    code = f"""
    functions {{
      real part_lpdf(array[] real y, int low, int high, real mu) {{
        return normal_lupdf(y | mu, 2) + mu * (high - low + 1);
      }}
    }}
    data {{ int N; array[N] real y; }}
    parameters {{ real mu; }}
    model {{ target += reduce_sum(part_{suffix}, {sliced}, 1, mu); }}"""
    constant = len(y) * stats.norm.logpdf(0, 0, 2) if suffix == "lupdf" else 0
    expected = stats.norm.logpdf(y, 0.3, 2).sum() + 0.3 * len(y) - constant
    assert bbstan.Model(code, {"N": len(y), "y": y}, engine="embedded").log_density([0.3]) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(("depth", "error"), [(20, EngineError), (40, LimitExceededError)])
def test_deeply_nested_loops_are_refused_before_unrolling(depth, error):
    loops = "".join(f"for (i{level} in 1:N) " for level in range(depth))
    code = f"data {{ int N; }} parameters {{ real mu; }} model {{ {loops} target += mu * i0; }}"
    with pytest.raises(error, match=f"{depth} nested loops run {2**depth:,} iterations"):
        bbstan.Model(code, {"N": 2}, engine="embedded")
    assert bbstan.Model(code, {"N": 1}, engine="embedded").log_density([0.5]) == 0.5


@pytest.mark.parametrize("query", ["size", "num_elements", "rows"])
@pytest.mark.parametrize("column_count", [3, 100])
def test_size_of_a_matrix_product_in_a_condition(query, column_count):
    statement = f"int p = 0; if ({query}(a + x * z) > 0 && p + {query}(x * z) == 5) total = a;"
    code = f"""data {{ int K; matrix[5, K] x; }} parameters {{ real a; vector[K] z; }}
               model {{ real total = 0; {statement} target += total; }}
               generated quantities {{ real total = 0; {{ {statement} }} }}"""
    model, point = (
        bbstan.Model(code, {"x": np.ones((5, column_count))}, "embedded"),
        np.full(column_count + 1, 2.0),
    )
    assert model.log_density(point) == model.compute_outputs(point[None], 1).values[0, -1] == 2
