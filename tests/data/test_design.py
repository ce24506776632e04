"""Design matrices: agreement with R's model.matrix, the intercept, and the types of the columns."""

import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from known_cases import CASES

import bbstan
from bbstan.analysis.intercept import has_intercept
from bbstan.data import Design, parse_designs
from bbstan.data.formula.matrix import find_aliased_columns
from bbstan.data.formula.syntax import FormulaError
from bbstan.data.sources import open_data
from bbstan.errors import ArgumentError, DataError, LimitExceededError
from bbstan.frontend import Source, parse

R_DESIGNS = Path(__file__).with_name("r_designs")
TABLE = pd.DataFrame({"age": [30, 40, 50, 20], "site": ["b", "a", "c", "b"], "dose.mg": [1, 2, 2, 1]})


def build_design(formula, data=TABLE, program_has_intercept=False):
    design = Design.from_formula("X", formula, program_has_intercept)
    source = open_data(data, design.columns)
    return design.build_matrix(design.read_inputs(source if hasattr(source, "names") else source.as_table()))


def load_case(name, formula, file_name="data.csv"):
    directory = CASES / "faults" / name
    return bbstan.Model(directory / "model.stan", directory / file_name, design={"X": formula})


@pytest.mark.parametrize(("name", "min_match_count"), [("fixed.tsv", 65), ("random.tsv", 90)])
def test_matrices_and_aliasing_match_r(name, min_match_count):
    weights, match_count = pd.read_csv(R_DESIGNS / "table.csv").weight.to_numpy(), 0
    for line in (R_DESIGNS / name).read_text().splitlines():
        formula, aliased_count, products = line.split("\t")
        try:
            matrix = build_design(formula, R_DESIGNS / "table.csv").values.array
        except FormulaError as error:  # R ignores these parts of a formula
            assert "adds no column" in str(error) or "removes no term" in str(error)
            continue
        np.testing.assert_allclose(
            weights @ matrix, np.array(products.split(), float), 1e-7, 1e-9, err_msg=formula
        )
        assert len(find_aliased_columns(matrix)) == int(aliased_count), formula
        match_count += 1
    assert match_count >= min_match_count


@pytest.mark.parametrize(
    ("formula", "names", "last_column"),
    [
        ("age + site", ["Intercept", "age", "site=b", "site=c"], [0, 0, 1, 0]),
        ("~ 0 + site", ["site=a", "site=b", "site=c"], [0, 0, 1, 0]),
        ("log(age) + I(age^2)", ["Intercept", "log(age)", "I(age^2)"], [900, 1600, 2500, 400]),
        ("age + age:site", ["Intercept", "age", "age:site=b", "age:site=c"], [0, 0, 50, 0]),
        ("factor(dose.mg)", ["Intercept", "factor(dose.mg)=2"], [0, 1, 1, 0]),
        ("center(`age`) - 1", ["center(age)"], [-5, 5, 15, -15]),
        ("0 + poly(age, 1, raw=True)", ["poly(age, 1, raw=True)[1]"], [30, 40, 50, 20]),
        ("C(site, contr.treatment('c'))", None, [1, 0, 0, 1]),
        ("factor(site, contr.sum)", None, [1, 0, -1, 1]),
        ("0 + site:np.sqrt(age)", None, [0, 0, 50**0.5, 0]),
    ],
)
def test_column_names_and_extensions_of_r(formula, names, last_column):
    matrix = build_design(formula)
    assert names in (None, matrix.column_names)
    np.testing.assert_allclose(matrix.values.array[:, -1], last_column)


@pytest.mark.parametrize(
    ("formula", "error_type", "message"),
    [
        ("age + age^2", FormulaError, r"I\(age\^2\)"),
        ("log(age)**2", FormulaError, "adds no column"),
        ("age * age", FormulaError, "adds no column"),
        ("2 * age", FormulaError, "not a term"),
        ("age - dose.mg", FormulaError, "removes no term"),
        ("age > 3", FormulaError, r"inside I\(\)"),
        ("I(1 < age < 3)", FormulaError, "syntax error"),
        ("I(age<-1)", FormulaError, "assignment"),
        ("age + offset(age)", FormulaError, r"offset\(\) is not supported"),
        ("sqrt(age, dose.mg)", FormulaError, "unsupported arguments"),
        ("poly(age, dose.mg)", FormulaError, "degree"),
        ("C(dose.mg, contr.treatment(2))", FormulaError, "in quotes"),
        ("I(site == 'd')", FormulaError, "'d' is not among"),
        ("factor(age - age)", FormulaError, "same level in every row"),
        ("{[x for x in age]}", FormulaError, "syntax error"),
        ("y ~ age", FormulaError, "only the predictors"),
        ("age + (1 | site)", FormulaError, "only the predictors"),
        ("age +", FormulaError, "The design of X.*the end"),
        ("log(site)", FormulaError, "needs numbers"),
        pytest.param("I(" * 2000 + "age" + ")" * 2000, FormulaError, "nested", id="deep"),
        pytest.param("*".join(f"I(age^{k})" for k in range(20)), LimitExceededError, "terms", id="wide"),
        ("aeg + site", DataError, "no column 'aeg'.*Did you mean 'age'"),
        ("log(age - 20)", DataError, "row 4.*not a finite number"),
        ("I(sqrt(age - 25) > 1)", DataError, "row 4.*not a finite number"),
        ("1", DataError, "one or more columns"),
    ],
)
def test_invalid_formulas(formula, error_type, message):
    with pytest.raises(error_type, match=message):
        build_design(formula)


def test_design_options():
    assert parse_designs(["X = age + I(age == 3)"]) == {"X": "age + I(age == 3)"}
    with pytest.raises(ArgumentError, match="--design"):
        parse_designs(["age + site"])


def test_formula_cases():
    for formula, expected in {"I((a>3)+(b>3))": [0, 2, 1], "log(a, b)": [0, 1.160964, 3]}.items():
        np.testing.assert_allclose(load_case("formula_semantics", formula).data["X"].T, [expected], rtol=1e-6)
    assert load_case("formula_semantics", "I(log(a)+1+b)").data["K"] == 1
    assert load_case("formula_semantics", "1 + a").to_record().labels["beta"] == [["Intercept", "a"]]
    assert load_case("design_second_intercept", "age").to_record().labels["b"] == [["age"]]
    assert load_case("digit_label_refused", "factor(drv)").data["X"][:3].tolist() == [[1, 0], [0, 0], [0, 1]]
    with pytest.raises(FormulaError, match=r"I\(x\^2\)"):
        load_case("design_square_ignored", "x + x^2")
    with pytest.raises(DataError, match=r"'day'.*dates"):
        load_case("design_dates_become_dummies", "day", "data.xlsx")


def test_aliased_columns_are_named(capsys):
    assert build_design("age + site").warnings == []
    assert "I(2 * age) is a linear combination of age." in build_design("age + I(2 * age)").warnings[0]
    assert (
        "site=c is a linear combination of the program's" in build_design("0 + site", TABLE, True).warnings[0]
    )
    assert "more coefficients than rows" in build_design("age * site").warnings[0]
    model = load_case("design_second_intercept", "age + I(age + 1)")
    assert "I(age + 1) is a linear" in capsys.readouterr().err
    assert "I(age + 1) is a linear" in model.to_record().notes[-1]


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-03-01", "2024-03-02"],
        ["3/1/2024", "3/2/2024"],
        ["01.03.2024 10:00", "02.03.2024 10:00"],
        ["2024-03-01T10:00:00Z", "2024-03-01T11:00:00Z"],
        ["March 1, 2024", "March 2, 2024"],
        ["1-Mar-24", "2-Mar-24"],
        ["Mar 2024", "Apr 2024"],
        ["2024-03", "2024-04"],
        ["9:30", "10:45"],
        [datetime.date(2024, 3, 1), datetime.date(2024, 3, 2)],
        pd.to_datetime(["2024-03-01", "2024-03-02"]),
        pd.to_timedelta([1, 2], "D"),
        ["5%", "7,5 %"],
        ["$10", "-$1,200.50"],
        ["10 \u20ac", "12 \u20ac"],
        ["USD 10", "USD 12"],
        ["1.5k", "2.5M"],
        ["<0.5", ">1.5"],
        ["10 kg", "12kg"],
        ["1 year", "2 years"],
        ["4", "f"],
        [4, "f"],
    ],
    ids=lambda cells: str(cells[0]),
)
def test_ambiguous_columns_need_factor(cells):
    data = pd.DataFrame({"v": pd.Series(cells).repeat(3)})
    with pytest.raises(DataError, match=r"column 'v'.*factor\(v\)"):
        build_design("v", data)
    assert build_design("0 + factor(v)", data).values.array.sum(axis=0).tolist() == [3, 3]


def test_unrecognised_measurements_need_factor():
    with pytest.raises(DataError, match=r"factor\(v\)"):
        build_design("v", {"v": [f"5'{inches}\" approx. {inches}" for inches in range(8)]})


@pytest.mark.parametrize(
    "cells",
    [
        ["18-24", "25-64", "65+"],
        ["1st", "2nd", "3rd"],
        ["1A", "1B", "2A", "2B"],
        ["4WD", "FWD", "RWD"],
        ["1 low", "2 medium", "3 high"],
        ["Site 1", "Site 2"],
        ["April", "May"],
        ["Na", "K", "NA", "Nan"],
        ["inf", "sup", "true"],
        pd.Categorical([4, 6, 8]),
    ],
    ids=lambda cells: str(cells[0]),
)
def test_labels_need_no_factor(cells):
    assert build_design("0 + v", {"v": cells}).values.array.sum(axis=0).tolist() == [1] * len(cells)


def test_factors_and_logicals_of_an_r_dump_keep_their_types(tmp_path):
    text = 'g <- structure(c(2L, 1L, 3L), levels = c("z", "y", "x"), class = "factor")\non <- c(TRUE, FALSE, TRUE)'
    (tmp_path / "data.R").write_text(text)
    assert build_design("0 + on + g", tmp_path / "data.R").column_names == [
        "on=FALSE",
        "on=TRUE",
        "g=y",
        "g=x",
    ]


CENTRE = "matrix[N, K] Z; for (k in 1:K) Z[, k] = (X[, k] - mean(X[, k])) / sd(X[, k]);"


@pytest.mark.parametrize(
    ("transformed_data", "model", "expected"),
    [
        ("", "y ~ normal(a + X * b, 1);", True),
        ("", "y ~ normal(X * b - 10 * a, 1);", True),
        ("", "y ~ normal(b[1] + X * b[2:], 1);", True),
        ("", "y - X * b ~ normal(a, 1);", True),
        ("", "y ~ normal_id_glm(X, a, b, 1);", True),
        ("", "y ~ exponential(a * exp(X * b));", True),
        ("", "target += -dot_self(y - a - X * b);", True),
        ("", "y ~ normal(predict(X, a, b), 1);", True),
        ("", "vector[N] mu = X * b; mu += a; y ~ student_t(3, mu, 1);", True),
        ("", "vector[N] mu = rep_vector(a, N); for (k in 1:K) mu += X[, k] * b[k]; y ~ normal(mu, 1);", True),
        ("", "for (n in 1:N) g[n] ~ poisson(exp(a + dot_product(X[n], b)));", True),
        ("", "y ~ normal(X * b + u[g], 1); u ~ normal(a, 1);", True),
        ("", "vector[3] v = a + 2 * u; y ~ normal(X * b + v[g], 1);", True),
        ("", "g ~ ordered_logistic(X * b, c);", True),
        ("", "g ~ ordered_logistic_glm(X, b, c);", True),
        ("", "for (n in 1:N) g[n] ~ categorical_logit(u + B * X[n]');", True),
        (CENTRE, "y ~ normal(a + Z * b, 1);", True),
        (CENTRE, "y ~ normal(Z * b, 1);", True),
        ("matrix[N, K] Q = qr_thin_Q(X) * sqrt(N - 1);", "y ~ normal(Q * b + a, 1);", True),
        ("matrix[N, K + 1] Z = append_col(rep_vector(1, N), X);", "y ~ normal(Z * b, 1);", True),
        ("", "y ~ normal(X * b, exp(a + 1));", False),
        ("", "y ~ normal(X * b + a * y, 1);", False),
        ("", "y ~ normal(a + exp(X * b), 1);", False),
        ("", "y ~ normal(a + X * b, exp(X * b));", False),
        ("", "y ~ normal_id_glm(X, 0, b, a);", False),
        ("", "u ~ normal(0, 1); y ~ normal(X * b + u[g], 1);", False),
        ("", "b ~ normal(a, 1); y ~ normal(X * b + u[g], 1);", False),
        ("", "vector[N] mu = X * b; for (n in 1:N) if (g[n] == 2) mu[n] += a; y ~ normal(mu, 1);", False),
        ("", "g ~ ordered_logistic(X * b, [0, 1]');", False),
        (CENTRE, "y ~ normal(X * b, 1);", False),
        ("matrix[N, K] Q = qr_thin_Q(X);", "y ~ normal(Q * b, 1);", False),
        (
            "matrix[N, K] Z = X; for (k in 1:K) if (sd(X[, k]) > 0) Z[, k] -= mean(X[, k]);",
            "y ~ normal(Z * b, 1);",
            False,
        ),
        # These programs discard the first column, so it must be the ones.
        (CENTRE.replace("1:K) Z[, k]", "2:K) Z[, k - 1]"), "y ~ normal(a + Z * b, 1);", False),
        ("", "y ~ normal(a + X[, 2:K] * b, 1);", False),
    ],
)
def test_detection_of_the_programs_intercept(transformed_data, model, expected):
    text = f"""
    functions {{ vector predict(matrix M, real shift, vector slopes) {{ return shift + M * slopes; }} }}
    data {{ int N; int K; matrix[N, K] X; vector[N] y; array[N] int g; }} transformed data {{ {transformed_data} }}
    parameters {{ real a; vector[K] b; vector[3] u; ordered[2] c; matrix[3, K] B; }} model {{ {model} }}"""
    assert has_intercept(parse(Source.from_text(text)), "X") is expected
