"""External runs, as `jackknife(fit=)` and `compare(reference=)` take them."""

import numpy as np
import pytest
from known_cases import load_case_model

import bbstan
from bbstan.cli.fit_io import FitArguments, read_fit_arguments
from bbstan.errors import ArgumentError, DataError
from bbstan.inference.external_chains import read_external_run
from bbstan.inference.fits import resolve_fit
from bbstan.inference.provenance import MismatchedRunError, RoundedDrawsError

CODE = """data { int N; vector[N] y; real prior; }
          parameters { real mu; real<lower=0> s; simplex[3] p; matrix[2, 2] m; }
          model { mu ~ normal(0, prior); y ~ normal(mu, s); to_vector(m) ~ normal([1, 2, 3, 4], 0.1); }
          generated quantities { real twice = 2 * mu; }"""
DATA = {"y": 2 + np.random.default_rng(1).normal(size=40), "prior": 10}
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(scope="module")
def model():
    return bbstan.Model(CODE, DATA)


@pytest.fixture(scope="module")
def run(model):
    return bbstan.sample(model, 2000, seed=1)


def write_stan_csv(run, directory):
    """As an older CmdStan writes it: six figures, a constant in lp__, and here the warm-up too."""
    for chain, values in enumerate(run.by_chain()):
        rows = np.column_stack([run.statistics["lp__"][chain] - 50, np.ones(len(values)), values])
        header = "# save_warmup = 1\n# num_warmup = 3\n" + ",".join(
            ["lp__", "accept_stat__", *run.stan_columns]
        )
        np.savetxt(
            directory / f"{chain}.csv",
            np.vstack([0 * rows[:3], rows]),
            "%.6g",
            ",",
            header=header,
            comments="",
        )
    return sorted(directory.glob("*.csv"))


def export_without_lp(run):
    data = run.to_arviz(log_likelihood=False)
    del data.sample_stats["lp"], data.posterior["twice"]
    return data


FORMS = {
    "draws": lambda run, directory: run,
    "saved": lambda run, directory: run.save(directory / "run.bbstan"),
    "csv": write_stan_csv,
    "pattern": lambda run, directory: str(write_stan_csv(run, directory)[0].with_name("*.csv")),
    "arviz": lambda run, directory: run.to_arviz(log_likelihood=False),
    "arviz without lp": lambda run, directory: export_without_lp(run),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_draws(model, run, form, tmp_path):
    actual = read_external_run(model, FORMS[form](run, tmp_path), "fit", 1)
    assert actual.columns == run.columns and actual.chains == 4
    np.testing.assert_allclose(actual.values, run.values, rtol=1e-5)


@pytest.mark.parametrize("form", ["draws", "csv", "arviz without lp"])
@pytest.mark.parametrize("change", [{"y": DATA["y"] + 0.2}, {"y": 1.3 * DATA["y"]}, {"prior": 0.5}])
def test_a_run_of_other_data_or_another_prior_is_refused(model, run, form, change, tmp_path):
    with pytest.raises(MismatchedRunError):
        read_external_run(model.with_data(**change), FORMS[form](run, tmp_path), "fit", 1)


def test_invalid_runs_raise_specific_errors(model, run, tmp_path):
    (tmp_path / "table.csv").write_text("mu,s\n1,2\n")
    other = bbstan.Model("parameters { real tau; } model { tau ~ std_normal(); }")
    for target, external_run, error_type, message in [
        (model, bbstan.laplace(model, 100), ArgumentError, "laplace"),
        (model, bbstan.laplace(model, 100).save(tmp_path / "fit.bbstan"), ArgumentError, "laplace"),
        (model, 3, ArgumentError, "bbstan.sample"),
        (model, tmp_path / "table.csv", DataError, "table.csv"),
        (model, tmp_path / "missing.csv", DataError, "missing.csv"),
        (other, run, MismatchedRunError, "tau"),
    ]:
        with pytest.raises(error_type, match=message):
            read_external_run(target, external_run, "fit", 1)


@pytest.mark.cmdstan
def test_a_cmdstanpy_fit_and_its_files(tmp_path):
    import cmdstanpy
    from known_cases import CASES

    from bbstan.engines.cmdstan import compiler

    model = load_case_model("bootstrap/badly_scaled")
    executable = compiler.compile_executable(model.program.text)
    cmdstan_fit = cmdstanpy.CmdStanModel(exe_file=executable).sample(
        CASES / "bootstrap/badly_scaled/data.json",
        chains=2,
        seed=1,
        metric="dense_e",
        output_dir=tmp_path,
        show_progress=False,
    )
    for external_run in (cmdstan_fit, cmdstan_fit.csv_files):
        fit = bbstan.jackknife(model, seed=1, fit=external_run)
        np.testing.assert_allclose(fit.to_pandas(), cmdstan_fit.draws_pd()[fit.columns])


LINE = """data { int N; vector[N] x; vector[N] y; } parameters { real a; real b; }
          model { y ~ normal(a + b * x, 1); } generated quantities { real shifted = b + 1e6; }"""
NOISE = np.random.default_rng(2).normal(size=(2, 50))


@pytest.mark.parametrize(
    "data",
    [
        {"x": NOISE[0], "y": 200_000 + NOISE[1]},
        {"x": NOISE[0], "y": 2e7 + NOISE[1]},
        # Both marginal sds are far above the rounding, but a + 2e5 b is narrow.
        {"x": 2e5 + NOISE[0], "y": 2 * NOISE[0] + NOISE[1]},
    ],
    ids=["coarse", "constant", "correlated"],
)
def test_coarsely_rounded_draws_are_refused(data, tmp_path):
    model = bbstan.Model(LINE, data)
    with pytest.raises(RoundedDrawsError, match="sig_figs"):
        bbstan.jackknife(model, seed=1, fit=write_stan_csv(bbstan.sample(model, 400, seed=1), tmp_path))


def test_coarsely_rounded_generated_quantity_is_recomputed(tmp_path):
    model = bbstan.Model(LINE, {"x": NOISE[0], "y": 2000 + NOISE[1]})
    run = bbstan.sample(model, 1000, seed=1)
    rounded = bbstan.jackknife(model, seed=1, fit=write_stan_csv(run, tmp_path))
    np.testing.assert_allclose(
        rounded.robust_sd, bbstan.jackknife(model, seed=1, fit=run).robust_sd, rtol=0.01
    )


@pytest.mark.parametrize("form", FORMS)
def test_resolve_fit_reads_every_form_with_its_model(form, model, run, tmp_path):
    external_run = FORMS[form](run, tmp_path)
    for actual in (resolve_fit(external_run, model), resolve_fit((model, external_run))):
        np.testing.assert_allclose(actual.values, run.values, rtol=1e-4)


def test_resolve_fit_needs_no_model_for_a_result(run, tmp_path):
    assert resolve_fit(run) is run
    np.testing.assert_array_equal(resolve_fit(run.save(tmp_path / "run.bbstan")).values, run.values)


def test_resolve_fit_rejects_a_model_an_unpaired_run_and_another_posterior(model, run, tmp_path):
    with pytest.raises(ArgumentError, match="sample"):
        resolve_fit(model)
    with pytest.raises(ArgumentError, match="read_fit"):
        resolve_fit(write_stan_csv(run, tmp_path))
    with pytest.raises(MismatchedRunError):
        resolve_fit(run, model.with_data(prior=0.1))


def test_fit_arguments_protect_a_saved_result(run, tmp_path):
    path = run.save(tmp_path / "run.bbstan")
    fit, seed = read_fit_arguments(FitArguments(path, seed=3))
    assert seed == 3
    np.testing.assert_array_equal(fit.values, run.values)
    with pytest.raises(ArgumentError, match="overwrite"):
        read_fit_arguments(FitArguments(path), out=str(path))
    with pytest.raises(ArgumentError, match="DATA"):
        read_fit_arguments(FitArguments(path, tmp_path / "data.csv"))
