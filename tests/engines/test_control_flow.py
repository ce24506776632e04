"""Control flow and assignments on the embedded engine, against hand-computed values and a generated oracle."""

from collections import Counter

import numpy as np
import pytest
from engines.fuzz.compare import Outcome, compare_cmdstan, compare_embedded
from known_cases import load_case_model, read_case_json

import bbstan
from bbstan.engines.embedded import library
from bbstan.engines.protocol import SizeMismatchError
from bbstan.errors import EngineError

X = 0.7
EMPTY_RETURN = "vector f(real a) { if (a > 0) return rep_vector(1, 0); return rep_vector(2, 3); }"


@pytest.mark.parametrize(
    ("name", "log_density", "gradient"),
    [
        ("void_early_return", 0.7, 1),
        ("overlapping_assignment_in_branch", 2.1, 3),
        ("continue_then_break", 2.1, 3),
        ("carried_size", 224, 320),
        ("target_as_argument", 1.4, 2),
    ],
)
def test_known_faults_are_corrected_in_programs_and_variants(name, log_density, gradient):
    model = load_case_model(f"faults/{name}")
    for loaded in (model.loaded, model.load_variant(model.code)):
        actual = loaded.log_density(np.array([[X]]), jacobian=True)
        np.testing.assert_allclose([actual[0][0], actual[1][0, 0]], [log_density, gradient])


def test_return_inside_while_selects_the_interval_in_the_weighted_program():
    model, data = load_case_model("faults/return_in_while"), read_case_json("faults/return_in_while", "data")
    intervals = np.searchsorted(data["cuts"], data["t"], side="right")
    weights = np.random.default_rng(0).dirichlet(np.ones(len(intervals)), 2) * len(intervals)
    expected = [
        np.bincount(intervals, row * data["y"]) / (np.bincount(intervals, row) + 1 / 400) for row in weights
    ]
    np.testing.assert_allclose(
        bbstan.bootstrap(model, weights=weights).stan_variable("mu"), expected, atol=1e-3
    )


@pytest.mark.parametrize(
    ("functions", "statements", "log_density", "gradient"),
    [
        (
            "",
            "vector[34] v = rep_vector(0, 34); for (i in 1:34) if (i > 2) v[i] = exp(x); target += v;",
            32 * np.exp(X),
            32 * np.exp(X),
        ),
        (
            "",
            "int e = 0; for (i in 1:2) if (e == 0) { real t = 0.5; target += t * x; if (x > 0) e = 1; }",
            X / 2,
            0.5,
        ),
        ("", 'if (x > 0) print("positive"); target += x;', X, 1),
        (
            "real f(real a) { reject(a); return a; }",
            "target += x > 0 ? x : f(x); target += x < 0 && f(x) > 0;",
            X,
            1,
        ),
        (
            "int f_lp(real a) { target += a; return 1; }",
            "int k = 0; while (f_lp(x) && k < 2) k += 1;",
            3 * X,
            3,
        ),
        (
            "real f(real a) { return 2 * a; } real f(int a) { return 10 * a; }",
            "target += f(x) + f(1) + f(1.0);",
            2 * X + 12,
            2,
        ),
        ("real f(real a) { { return a; } reject(a); }", "target += f(x);", X, 1),
        (
            "real f(real a, int n) { if (n == 0) return 1; return a * f(a, n - 1); }",
            "target += f(x, 3);",
            X**3,
            3 * X**2,
        ),
        (
            "real g_lpdf(real y) { return std_normal_lupdf(y); }",
            "x ~ g(); target += g_lpdf(x);",
            -(X**2) - np.log(2 * np.pi) / 2,
            -2 * X,
        ),
    ],
)
def test_statement_forms_match_hand_computed_values(functions, statements, log_density, gradient):
    code = f"functions {{ {functions} }} parameters {{ real x; }} model {{ {statements} }}"
    actual = bbstan.Model(code, engine="embedded").log_density_gradient([X])
    np.testing.assert_allclose([actual[0], actual[1][0]], [log_density, gradient])


def test_a_density_in_a_branch_drops_the_constants_of_data_arguments():
    code = """functions { real g_lpdf(real y, real rate) { return exponential_lupdf(y | rate); } }
              parameters { real x; } model { if (x > 0) x ~ g(2); }"""
    assert bbstan.Model(code, engine="embedded").log_density([X]) == pytest.approx(-2 * X)


def test_map_rect_in_a_branch_is_not_passed_through_a_temporary():
    code = """functions {
                vector shard(vector a, vector b, data array[] real r, data array[] int i) { return a + b; }
                real get_first(vector v) { return v[1]; } }
              parameters { vector[1] v; }
              model { if (v[1] > 0) target += get_first(map_rect(shard, v, {v}, {{1.0}}, {{1}})); }"""
    with pytest.raises(EngineError, match="map_rect"):
        bbstan.Model(code, engine="embedded")


def test_a_random_argument_is_drawn_once():
    code = """functions { real subtract_self(real a) { real s = a; for (n in 1:2) s -= a / 2; return s; } }
              parameters { real x; } generated quantities { real zero = subtract_self(normal_rng(x, 1)); }"""
    values = bbstan.Model(code, engine="embedded").compute_outputs(np.zeros((5, 1)), seed=1).values
    np.testing.assert_allclose(values[:, 1], 0, atol=1e-15)


@pytest.mark.parametrize(
    "blocks",
    [
        "model { int k = x > 0 ? 1 : 2; vector[k] v = rep_vector(x, k); target += v; }",
        "generated quantities { real s; { vector[poisson_rng(3)] v; s = size(v); } }",
        "model { target += sum(f(x)); }",
        "model { int n = 1; for (i in 1:n) { if (n < 4) n += 1; target += x; } }",
        "model { tuple(real, real) t = (x, 1); target += t.1; }",
    ],
)
def test_forms_outside_the_subset_fall_back_with_one_line(blocks, capsys):
    assert (
        bbstan.Model(f"functions {{ {EMPTY_RETURN} }} parameters {{ real x; }} {blocks}").engine == "cmdstan"
    )
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("so CmdStan runs it.")


def test_transformed_data_iterates_over_and_slices_an_array_of_vectors():
    code = """transformed data { array[2] vector[3] a = {[1, 2, 3]', [4, 5, 6]'}; real s = size(a[3:]);
              for (v in a) s += v[3]; } parameters { real x; } model { target += s; }"""
    assert bbstan.Model(code, engine="embedded").log_density([X]) == 9


def test_cpp_keywords_are_valid_names():
    code = """functions { void signed(real a) { if (a < 0) reject(a); } } data { int long; } parameters { real short; }
              model { signed(short); } generated quantities { real volatile = short * long; }"""
    table = bbstan.Model(code, {"long": 3}, "embedded").compute_outputs(np.array([[2.0]]), seed=1)
    assert dict(zip(table.columns, table.values[0], strict=True)) == {"short": 2, "volatile": 6}


def test_loading_prints_nothing(capfd):
    bbstan.Model(
        "/* a comment */ functions // another\n { } parameters { real unique_to_this_test; }",
        engine="embedded",
    )
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("first_seed", range(0, 300, 50))
def test_generated_programs_match_the_oracle(first_seed):
    results = {seed: compare_embedded(seed) for seed in range(first_seed, first_seed + 50)}
    assert {seed: detail for seed, (outcome, detail) in results.items() if outcome is Outcome.DISAGREES} == {}
    assert Counter(outcome for outcome, _ in results.values())[Outcome.AGREES] >= 35


@pytest.mark.cmdstan
def test_the_oracle_matches_cmdstan():
    differences = compare_cmdstan(15)
    assert set(differences.values()) == {""}


BRANCH_DATA = {"y": [1.0, 2.0, 3.0], "short": [1.0, 2.0], "single": [1.0]}
BRANCH_PROGRAM = """
functions { real shifted_lpdf(vector y, vector mu) { return normal_lpdf(y | mu, 1); } }
data { vector[3] y; vector[2] short; vector[1] single; } parameters { real m; } model { m ~ std_normal(); %s }
"""


def test_a_size_mismatch_in_a_branch_names_both_sizes():
    with pytest.raises(
        SizeMismatchError, match=r"line 3: the length of y is 30 and the length of m\+b\*x is 20"
    ):
        load_case_model("faults/branch_size_mismatch", engine=None)


@pytest.mark.parametrize(
    "statement",
    [
        "if (m < -5) y ~ normal(m * single, 1);",
        "target += m > 5 ? normal_lpdf(y | m * short, 1) : 0;",
        "if (m > 5) y ~ shifted(m * short);",
        "if (m > 5) target += dot_product(y, m * short);",
        "for (n in 1:40) { if (m < 5) break; y ~ normal(m * short, 1); }",
        'if (m < 1) reject("small"); y ~ normal(m * short, 1);',
    ],
)
def test_a_size_mismatch_in_a_branch_is_never_a_rejected_point(statement):
    with pytest.raises((SizeMismatchError, EngineError), match=r"size|length"):
        bbstan.Model(BRANCH_PROGRAM % statement, BRANCH_DATA, "embedded")


def test_a_branch_that_the_data_exclude_may_have_a_size_mismatch():
    statement = "if (m > 0 && rows(y) == rows(short)) y ~ normal(m * short, 1);"
    assert bbstan.Model(BRANCH_PROGRAM % statement, BRANCH_DATA, "embedded").log_density([2.0]) == -2


@pytest.mark.cmdstan
def test_cmdstan_reports_a_distant_size_mismatch_when_it_is_met(capsys):
    statement = "if (m > 50) y ~ normal(m * short, 1); else y ~ normal(m - centre, 1);"
    code = (BRANCH_PROGRAM % statement).replace("data {", "data { real centre;")
    model = bbstan.Model(code, {**BRANCH_DATA, "centre": 0})
    assert model.engine == "cmdstan"
    assert "the length of y differs from the length of m * short" in capsys.readouterr().err
    assert model.log_density([0.0]) == -7
    with pytest.raises(SizeMismatchError, match=r"normal_lpdf: .* 3, .* 2"):
        model.log_density([60.0])
    with pytest.raises(SizeMismatchError):
        bbstan.sample(model.with_data(centre=100), 100, seed=1)


@pytest.mark.parametrize(("version", "abi_version"), [("0.24.1", 2), ("0.24.0", 6)])
def test_another_release_of_stanli_is_refused(version, abi_version):
    with pytest.raises(EngineError, match=r"stanli==0\.24\.0"):
        library.check_stanli_version(version, abi_version)
