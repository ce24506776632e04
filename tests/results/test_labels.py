"""Labels in selections, exported tables and coefficient plots; and the order of a printed summary."""

import io

import numpy as np
import pandas as pd
import pytest

import bbstan
from bbstan.errors import ArgumentError
from bbstan.report.figures import render_plot

CODE = """data { int N, J, K; array[N] int<lower=1, upper=J> site; matrix[N, K] X; vector[N] y; }
    parameters { vector[J] a; vector[K] b; } model { y ~ normal(a[site] + X * b, 1); }
    generated quantities { real two = 2; }"""
LABELS = ["=1+1", "R&D_50% {$x^2$}", "york"]


@pytest.fixture(scope="module")
def fit():
    generator = np.random.default_rng(1)
    table = pd.DataFrame(
        {"site": LABELS * 20, "age": generator.normal(size=60), "y": generator.normal(size=60)}
    )
    return bbstan.sample(bbstan.Model(CODE, table, design={"X": "0 + age"}), 2000, seed=1)


@pytest.mark.parametrize("text", ["york", "a[york]", "a[3] york", "a[3]"])
def test_a_label_selects_its_row(fit, text):
    assert fit.summary([text, "age"]).index.tolist() == ["a[3]", "b[1]"]
    np.testing.assert_array_equal(fit.stan_variable(text), fit.stan_variable("a")[:, 2])


def test_an_unknown_label_is_an_error(fit):
    with pytest.raises(ArgumentError, match="no variable 'b\\[york\\]'"):
        fit.summary("b[york]")


def test_csv_keeps_labels_as_text(fit):
    table = pd.read_csv(io.StringIO(fit.summary(["a", "b"]).round(2).iloc[::-1].to_csv()), index_col=0)
    assert table["label"].to_dict() == {"b[1]": "age", "a[3]": "york", "a[2]": LABELS[1], "a[1]": "'=1+1"}
    assert table.loc["b[1]", "mean"] == round(fit.stan_variable("age").mean(), 2)
    assert "label" not in fit.summary("two").to_csv()


@pytest.mark.parametrize("options", [{}, {"float_format": "%.2f"}])
def test_latex_escapes_labels_and_headers(fit, options):
    latex = fit.summary("a")[["mean", "2.5%", "r_hat"]].to_latex(**options)
    assert r" & mean & 2.5\% & r\_hat \\" in latex
    assert r"a[2] R\&D\_50\% \{\$x\textasciicircum{}2\$\} & " in latex


def test_constant_rows_are_printed_as_one_note_unless_named(fit):
    for text in (repr(fit), repr(fit.summary())):
        assert "Constant in every draw: two = 2." in text and "\ntwo" not in text
    assert fit.summary().loc["two", "mean"] == 2
    assert "\ntwo" in repr(fit.summary(["two", "b"]))


def test_warnings_are_printed_before_the_table():
    fit = bbstan.sample(bbstan.Model("parameters { real mu; } model { mu ~ std_normal(); }"), 40, seed=1)
    warning = next(record for record in fit.diagnostic_records if record.is_problem)
    assert repr(fit).splitlines()[1] == repr(fit.summary()).splitlines()[0] == f"Warning: {warning}"
    assert fit._repr_html_().index("Warning") < fit._repr_html_().index("<table")


def test_interval_plot_has_the_posterior_and_robust_intervals(fit):
    robust = bbstan.jackknife(fit.model, fit=fit, seed=1)
    plot = robust.plot_intervals(level=0.9)
    limits = plot.data.set_index(["interval", "variable"])[["low", "high"]]
    np.testing.assert_allclose(limits.loc["posterior"], fit.summary(["a", "b"], 0.9)[["5%", "95%"]])
    np.testing.assert_allclose(
        limits.loc["robust"], robust.summary(["a", "b"], 0.9)[["robust_5%", "robust_95%"]]
    )
    assert LABELS[1].replace("&", "&amp;") in render_plot(plot, "svg").decode().replace("\\$", "$")
