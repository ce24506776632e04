import numpy as np
import pandas as pd
from typer.testing import CliRunner

import bbstan
from bbstan import cli

CODE = "data { int N; vector[N] x, y; } parameters { real b; } model { y ~ normal(b * x, 1); }"


def test_a_saved_fit_predicts_from_the_same_column_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.stan").write_text(CODE)
    (tmp_path / "data.csv").write_text("dose,score\n1,2\n2,4.5\n3,6\n")
    (tmp_path / "new.csv").write_text("dose\n10\n-1\n")
    for line in (
        "sample model.stan data.csv --design x=dose --design y=score --draws 400 --seed 1 --out fit.bbstan",
        "predict fit.bbstan --new-data new.csv --expected --out means.csv",
        "predict fit.bbstan --new-data new.csv --seed 2 --out outcomes.bbstan",
    ):
        assert CliRunner().invoke(cli.app, line.split()).exit_code == 0
    fit, means = bbstan.load("fit.bbstan"), pd.read_csv("means.csv")
    np.testing.assert_allclose(means[["y[1]", "y[2]"]], np.outer(fit.stan_variable("b"), [10, -1]))
    assert repr(bbstan.load("outcomes.bbstan")) == repr(fit.predict_outcomes("new.csv", seed=2))
