import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from known_cases import CASES

import bbstan
from bbstan import cli

MEAN = "data { int N; vector[N] y; real s; } parameters { real mu; } model { y ~ normal(mu, s); }"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a directory that holds model.stan and data.csv."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: signal.SIG_DFL)
    (tmp_path / "model.stan").write_text(MEAN)
    (tmp_path / "data.csv").write_text("Y;school\n1,5;a\n2,5;a\n3,5;b\n4,5;c\n")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["bbstan", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "method", ["sample", "bootstrap", "variational", "laplace", "multimodal", "jackknife", "bagged"]
)
def test_each_command_gives_the_draws_that_python_gives(run, method):
    code, out, _ = run(f"{method} model.stan data.csv --set s=2 --draws 400 --seed 5 --out draws.csv")
    fit = getattr(bbstan, method)(
        bbstan.Model("model.stan", {"y": [1.5, 2.5, 3.5, 4.5], "s": 2}), draws=400, seed=5
    )
    assert code == 0 and out.strip() == repr(fit)
    saved = pd.read_csv("draws.csv")
    pd.testing.assert_frame_equal(saved, fit.to_pandas())
    assert saved["mu"].mean() == pytest.approx(3, abs=0.3)


def test_the_bootstraps_interval_can_be_chosen(run):
    code, out, _ = run("bootstrap model.stan data.csv --set s=2 --seed 5 --interval hdi")
    fit = bbstan.bootstrap(bbstan.Model("model.stan", "data.csv", set={"s": 2}), seed=5)
    assert code == 0 and f"{fit.summary(interval='hdi').loc['mu', 'hdi_2.5%']:.4g}" in out
    code, _, error = run("bootstrap model.stan data.csv --set s=2 --interval basic")
    assert code == 1 and "bca" in error


def test_bootstrap_options(run, tmp_path):
    (tmp_path / "weights.csv").write_text("4,0,0,0\n0,0,2,2\n")
    assert run("bootstrap model.stan data.csv --set s=2 --weights weights.csv --out draws.csv")[0] == 0
    np.testing.assert_allclose(pd.read_csv("draws.csv")["mu"], [1.5, 4])
    out = run("bootstrap model.stan data.csv --set s=2 --cluster school --prior-weight random")[1]
    assert "Weighted 4 observations of y" in out and "model.stan, line 1" in out
    shown = run("bootstrap model.stan data.csv --set s=2 --show-program")[1]
    weighted = bbstan.Model(shown, "data.csv", set={"s": 2, "bb_weight": [4, 0, 0, 0]})
    assert weighted.log_density_gradient([1.5])[1] == pytest.approx(0)


def test_compare_prints_a_table_and_writes_a_page(run, tmp_path):
    code, out, _ = run("compare model.stan data.csv --set s=2 --seed 1 --out page")
    assert code == 0 and "laplace        good" in out
    assert "data:image/png" in (tmp_path / "page/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sample model.stan data.csv", "--set s="),
        ("sample missing.stan data.csv", "missing.stan"),
        ("laplace model.stan data.csv --set s=2 --out data.csv", "would overwrite an input"),
        ("laplace model.stan data.csv --set s=2 --out data.csv/draws.csv", "data.csv"),
        ("laplace model.stan data.csv --set s=2 --out new/", "names a folder"),
        ("laplace model.stan data.csv --set s=2 --design X", "give each matrix once"),
        ("laplace model.stan data.csv --set s=2 --inits data.csv", "must be a JSON file"),
        ("bootstrap model.stan data.csv --set s=2 --prior-weight lots", "number or 'random'"),
        ("reproduce lunch", "one of free-lunch"),
        ("reproduce --prob 1.2", "prob must be a number between 0 and 1"),
        ("reproduce --x-sd 0", "x_sd must be a number above 0"),
        ("reproduce constrained --prob 0.5", "no option --prob"),
        ("reproduce --format gif", "no figure format"),
    ],
)
def test_invalid_command_prints_one_line_and_writes_nothing(run, tmp_path, line, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, out, err = run(line)
    assert (code, out, err.count("\n")) == (1, "", 1) and message in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_out_never_overwrites_an_included_file(run, tmp_path):
    (tmp_path / "outer.stan").write_text("#include model.stan\n")
    code, _, err = run("laplace outer.stan data.csv --set s=2 --out model.stan")
    assert code == 1 and "would overwrite an input" in err and (tmp_path / "model.stan").read_text() == MEAN


def test_compare_detects_a_file_name_clash_before_it_runs(run, tmp_path, monkeypatch):
    monkeypatch.setattr(bbstan, "compare", None, raising=False)
    (tmp_path / "parameters.csv").write_text("mine")
    code, _, err = run("compare model.stan data.csv --set s=2 --out .")
    assert code == 1 and "would overwrite parameters.csv" in err


def test_saved_run_is_accepted_by_later_commands(run):
    out = run("sample model.stan data.csv --set s=2 --seed 3 --out fit.bbstan")[1]
    saved = bbstan.load("fit.bbstan")
    assert repr(saved) == out.strip()
    assert run("jackknife model.stan data.csv --set s=2 --fit fit.bbstan --out robust.bbstan")[0] == 0
    np.testing.assert_array_equal(bbstan.load("robust.bbstan").values, saved.values)
    code, _, err = run("compare model.stan data.csv --set s=1 --reference fit.bbstan")
    assert code == 1 and "is not a run of" in err


def test_unreliable_multimodal_fails_and_writes_nothing(run, tmp_path):
    case = CASES / "refused/unidentified"
    code, out, err = run(f"multimodal {case}/model.stan {case}/data.json --seed 1 --out draws.csv")
    assert (code, out) == (1, "") and err.startswith("Error: ") and not (tmp_path / "draws.csv").exists()


def test_the_seed_reaches_transformed_data(run, tmp_path):
    (tmp_path / "random.stan").write_text(
        "transformed data { real c = normal_rng(0, 100); } parameters { real x; } model { x ~ normal(c, 0.001); }"
    )
    centres = []
    for seed in (1, 1, 2):
        run(f"laplace random.stan --seed {seed} --out draws.csv")
        centres.append(pd.read_csv("draws.csv")["x"].mean())
    assert centres[0] == centres[1] and abs(centres[0] - centres[2]) > 0.1


def test_raw_tables_and_old_programs(run, tmp_path):
    (tmp_path / "old.stan").write_text(
        "data { int N; int K; matrix[N, K] X; real y[N]; } parameters { vector[K] b; } model { y ~ normal(X * b, 1); }"
    )
    (tmp_path / "raw.csv").write_text("y,site\n1,a\n3,a\n,a\n7,b\n")
    code, out, _ = run("laplace old.stan raw.csv --design X=site --drop-missing --seed 1 --out draws.csv")
    assert code == 0 and "b[2] site" in out
    np.testing.assert_allclose(pd.read_csv("draws.csv").mean(), [2, 5], atol=0.1)
    assert "array[N] real y;" in run("sample old.stan --show-program")[1]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("line", ["--version", "laplace model.stan data.csv --set s=2"])
def test_a_full_standard_output_is_one_line(run, line):
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "bbstan", *line.split()]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "No space left" in done.stderr


def test_a_small_run_imports_nothing_slow(run):
    script = "from bbstan import cli\ntry: cli.main()\n"
    script += "finally: import sys; print({'pandas', 'scipy'} & set(sys.modules))"
    line = ["sample", "model.stan", "data.csv", "--set", "s=2", "--out", "draws.csv"]
    done = subprocess.run([sys.executable, "-c", script, *line], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.endswith("set()\n")


def test_help_imports_nothing_heavy():
    script = "import sys, bbstan.cli; print({'numpy', 'pandas', 'rich', 'stanli'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize("engine", ["embedded", pytest.param("cmdstan", marks=pytest.mark.cmdstan)])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_bootstrap_and_preserves_the_output_file(tmp_path, monkeypatch, engine, number):
    case, scratch = CASES / "bootstrap/badly_scaled", tmp_path / "tmp"
    bbstan.bootstrap(bbstan.Model(case / "model.stan", case / "data.json", engine), 1)  # compiles
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    (tmp_path / "draws.csv").write_text("earlier")
    options = ["--draws=5000000", "--workers=2", "--engine", engine, "--out", tmp_path / "draws.csv"]
    command = [sys.executable, "-m", "bbstan", "bootstrap", case / "model.stan", case / "data.json", *options]
    process = psutil.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while process.poll() is None and sum(process.cpu_times()[:4]) < 2.5:
        time.sleep(0.05)
    children = process.children(recursive=True)
    process.send_signal(number)
    assert process.communicate(timeout=60)[1].strip() == "Interrupted."
    assert process.returncode == 128 + number
    assert not [child for child in children if child.is_running()] and not list(scratch.iterdir())
    assert (tmp_path / "draws.csv").read_text() == "earlier"
