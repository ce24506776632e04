import json

import numpy as np
import pytest
from gaussian_targets import compute_log_sigma_moments

from bbstan.errors import ArgumentError, BBStanError, DataError
from bbstan.studies import constrained
from bbstan.studies.constrained import exact


@pytest.fixture(scope="module")
def study():
    return constrained.run(engine="embedded")


@pytest.mark.parametrize(("n", "scale"), [(2, 1), (30, 1), (30, 1000)])
@pytest.mark.parametrize("jacobian", [True, False])
def test_exact_moments_match_quadrature(n, scale, jacobian):
    y = scale * np.random.default_rng(n).normal(1, 1, n)
    assert exact.moments(exact.posterior(y, jacobian)) == pytest.approx(
        compute_log_sigma_moments(y, jacobian), abs=1e-3
    )


def assert_report_claims(study):
    rows = study.tables["methods"].loc[["NUTS", *constrained.ALGORITHMS]]
    assert (rows["shift_in_sds"].abs() < 0.15).all()
    assert rows["sd_ratio"].between(0.9, 1.1).all()
    assert study.results["routes_differ_by"] < 1e-6
    assert study.tables["routes"]["density_gap"].max() < 1e-9
    small_y, means = study.tables["data"]["y"].to_numpy()[:4], study.tables["jacobian"]["mean"]
    assert means["NUTS, with the Jacobian"] == pytest.approx(compute_log_sigma_moments(small_y)[0], abs=0.04)
    assert means["NUTS, without it"] == pytest.approx(compute_log_sigma_moments(small_y, False)[0], abs=0.04)


def test_report_claims_hold(study):
    assert_report_claims(study)
    assert study.tables["jacobian_shifts"]["shift"].iloc[-1] == pytest.approx(-0.017, abs=0.001)


@pytest.mark.cmdstan
def test_report_claims_hold_on_cmdstan(study):
    reference = constrained.run()
    assert_report_claims(reference)
    assert reference.results["settings"]["engine"] == "cmdstan"
    np.testing.assert_allclose(
        reference.results["tutorial"]["scale"], study.results["tutorial"]["scale"], atol=1e-8
    )


def test_tutorial_histogram_is_normalised_on_tutorial_range(study):
    bins, sigma = study.tables["tutorial_histogram"], study.tables["tutorial_draws"]["sigma"]
    assert (bins["left"].min(), bins["right"].max(), len(sigma)) == (0, 2, 1000)
    assert bins["density"] @ (bins["right"] - bins["left"]) == pytest.approx(1)
    assert study.figures["tutorial"].labels.x == "Posterior of \N{GREEK SMALL LETTER SIGMA}"


def test_report_is_reproducible(study, tmp_path):
    first, second = study.save(tmp_path / "a"), constrained.run(engine="embedded").save(tmp_path / "b")
    assert {path.name: path.read_bytes() for path in first.iterdir()} == {
        path.name: path.read_bytes() for path in second.iterdir()
    }
    assert json.loads((first / "results.json").read_text())["data"]["N"] == 30


@pytest.mark.parametrize(
    "y", [[3.0], [0, 0, 0, 0, 0, 1], 5e4 + 1e3 * np.random.default_rng(0).normal(size=50)]
)
def test_user_data(y, tmp_path):
    study = constrained.run({"y": y}, engine="embedded", draws=500)
    text = (study.save(tmp_path) / "README.md").read_text(encoding="utf-8")
    assert "your own" in text
    assert "published builds" not in text
    assert abs(study.results["log_sigma"]["natural"]["shift_in_sds"]) < 0.4


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"data": [0, 0]}, DataError, "value of y"),
        ({"data": [1, 2], "n": 5}, ArgumentError, "^n "),
        ({"n": 0}, BBStanError, "^n "),
    ],
)
def test_invalid_input_raises(options, error_type, message):
    with pytest.raises(error_type, match=message):
        constrained.run(engine="embedded", **options)
