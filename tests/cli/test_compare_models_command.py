"""`bbstan compare-models` gives what `compare_models` gives, from saved results, programs and Stan CSV files."""

import signal
import sys

import numpy as np
import pandas as pd
import pytest

import bbstan
from bbstan import cli

PROGRAM = """data { int N; int K; matrix[N, K] X; vector[N] y; } parameters { real a; vector[K] b; }
model { y ~ normal(a + X * b, 1); }"""
FORMULAS = {"full": "x + z", "reduced": "z"}


@pytest.fixture
def fits(tmp_path, monkeypatch):
    """Writes model.stan, data.csv and a saved fit of each formula to the working directory."""
    monkeypatch.chdir(tmp_path)
    x, z, noise = np.random.default_rng(0).normal(size=(3, 40))
    pd.DataFrame({"x": x, "z": z, "y": x + noise, "site": np.arange(40) // 2}).to_csv("data.csv", index=False)
    (tmp_path / "model.stan").write_text(PROGRAM)
    models = {
        name: bbstan.Model("model.stan", "data.csv", design={"X": text}) for name, text in FORMULAS.items()
    }
    fits = {name: bbstan.sample(model, seed=1) for name, model in models.items()}
    for name, fit in fits.items():
        fit.save(f"{name}.bbstan")
    return fits


@pytest.fixture
def run_command(monkeypatch, capsys):
    def run_command(line):
        monkeypatch.setattr(signal, "signal", lambda *_: signal.SIG_DFL)
        monkeypatch.setattr(sys, "argv", ["bbstan", "compare-models", "--seed", "1", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run_command


def test_saved_results_programs_and_csv_files_give_the_same_table(fits, run_command):
    expected = bbstan.compare_models(fits, seed=1)
    fits["full"].to_pandas().assign(accept_stat__=1.0).to_csv("chain.csv", index=False)
    for line in [
        "reduced.bbstan full.bbstan",
        "full=model.stan reduced=model.stan --data data.csv --design full:X=x+z --design reduced:X=z",
        "full=model.stan reduced.bbstan --data data.csv --design X=x+z --fit full:chain.csv",
    ]:
        assert run_command(f"{line} --out table.csv")[:2] == (0, f"{expected!r}\n")
        np.testing.assert_allclose(pd.read_csv("table.csv", index_col="model"), expected.table, atol=1e-6)


def test_cluster_is_read_from_the_data_file(fits, run_command):
    expected = bbstan.compare_models(fits, seed=1, cluster=np.arange(40) // 2)
    assert run_command("full.bbstan reduced.bbstan --cluster site --data data.csv")[1] == f"{expected!r}\n"


def test_invalid_arguments_name_the_next_step(fits, run_command):
    for line, message in [
        ("full.bbstan full.bbstan", "Name them apart"),
        ("model.stan data.csv", "--data"),
        ("model.stan full.bbstan --data data.csv --fit chain.csv", "--fit model:chain.csv"),
        ("full.bbstan reduced.bbstan --cluster site", "--data"),
        ("full.bbstan reduced.bbstan --design X=x", "holds its program"),
        ("full.bbstan reduced.bbstan --out full.bbstan", "overwrite"),
    ]:
        exit_code, _, error = run_command(line)
        assert exit_code == 1 and message in error
