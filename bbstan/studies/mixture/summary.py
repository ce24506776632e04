"""Assembly of the `Study`: the headline, the figures and results.json, from the tables that `run` computed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bbstan.studies.mixture import figures
from bbstan.studies.mixture.data import ASYMMETRIC_PRIOR_MEAN, NARROW_SD, Observations
from bbstan.studies.mixture.tables import LABELLINGS, MIN_COVERED_SHARE
from bbstan.studies.study import Study, read_program_text


def build_study(
    tables: Mapping[str, pd.DataFrame],
    *,
    observations: Observations,
    true_score: float | None,
    true_share_se: float,
    multimodal_failure: str | None,
    settings: Mapping[str, Any],
    versions: Mapping[str, str],
    is_simulated: bool,
) -> Study:
    coverage, shares = tables["coverage"], tables["shares"]
    share_errors = shares["error"].drop("truth")
    return Study(
        name="mixture",
        headline=_format_headline(coverage["covered"], share_errors),
        tables=tables,
        figures={"means": figures.plot_means(tables["means"]), "shares": figures.plot_shares(shares)},
        results={
            "covered": coverage["covered"].to_dict(),
            "score": coverage["score"].to_dict(),
            "true_score": true_score,
            "shares": shares[LABELLINGS].to_dict("index"),
            "share_error": share_errors.to_dict(),
            "truth_se": true_share_se,
            "data": {
                "train": len(observations.train),
                "test": len(observations.test),
                "second": len(observations.asymmetric_train),
            },
            "settings": settings,
            "versions": versions,
        },
        template_values={
            "is_simulated": is_simulated,
            "narrow_sd": NARROW_SD,
            "prior_mean": ASYMMETRIC_PRIOR_MEAN,
            "min_covered_share": MIN_COVERED_SHARE,
            "multimodal_failure": multimodal_failure,
            "stan_code": read_program_text("mixture"),
        },
    )


def _format_headline(covered_counts: pd.Series, share_errors: pd.Series) -> str:
    lines = ["labellings covered, of 6"]
    lines += [f"  {method:18}  {count}" for method, count in covered_counts.items()]
    lines.append("largest error in their shares under an asymmetric prior")
    for method, error in share_errors.items():
        lines.append(f"  {method:18}  {'no draws' if np.isnan(error) else f'{error:.3f}'}")
    return "\n".join(lines)
