"""The two sensitivity commands give what their Python calls give."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import bbstan
from bbstan.cli import app
from bbstan.errors import ArgumentError

PROGRAM = """data { int N; vector[N] y; }
parameters { real mu; }
model {
#include priors.stan
  y ~ normal(mu, 1);
}"""


@pytest.fixture
def fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    y = np.where(np.arange(20) == 6, 30, -0.5)
    pd.DataFrame({"y": y, "village": [f"v{index // 2}" for index in range(20)]}).to_csv(
        "data.csv", index=False
    )
    (tmp_path / "model.stan").write_text(PROGRAM)
    (tmp_path / "priors.stan").write_text("// The prior.\nmu ~ normal(0, 0.5);")
    result = bbstan.sample(bbstan.Model("model.stan", "data.csv"), seed=1)
    result.save("fit.bbstan")
    return result


def run_command(command_line):
    result = CliRunner().invoke(app, command_line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_prior_command_writes_the_table_and_names_included_lines(fit):
    output = run_command("check-prior-sensitivity model.stan data.csv --fit fit.bbstan --out table.csv")
    table = pd.read_csv("table.csv", index_col="variable")
    assert table["prior"].item() == pytest.approx(bbstan.check_prior_sensitivity(fit).table["prior"].item())
    assert list(table.columns)[-1] == "priors.stan, line 2: mu ~ normal(0, 0.5)"
    assert "The likelihood is line 5." in output


def test_search_command_lists_rows_or_clusters(fit, tmp_path):
    output = run_command(
        "find-influential-observations fit.bbstan --variable mu --out rows.csv --plot plot.svg"
    )
    assert output.strip() == repr(bbstan.find_influential_observations(fit, "mu"))
    assert pd.read_csv("rows.csv")["row"].tolist() == [7] and "<svg" in (tmp_path / "plot.svg").read_text()
    command_line = (
        "find-influential-observations model.stan data.csv --variable mu --cluster village --seed 1"
    )
    assert "Clusters: v3" in run_command(command_line)


def test_outputs_are_checked_before_the_run(fit):
    with pytest.raises(ArgumentError, match="no figure format"):
        run_command("check-prior-sensitivity fit.bbstan --plot plot.txt")
    with pytest.raises(ArgumentError, match="would overwrite an input"):
        run_command("check-prior-sensitivity fit.bbstan --out fit.bbstan")
