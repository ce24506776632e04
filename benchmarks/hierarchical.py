"""`sample` on hierarchical programs, against Stan's default NUTS and nutpie's low-rank sampler.

    python benchmarks/hierarchical.py PATH/TO/posteriordb PATH/TO/stanli/tests/brms
        [--peers FILE] [--slow] [--only NAME ...]

The measure is that of `sampling.py`. A peer runs once, whether or not it converges. On `LARGE` posteriors it runs one
chain, which leaves its rate unchanged. Those in `SLOW` take many minutes each, and run only with `--slow`.
"""

import argparse
import json
import multiprocessing
from pathlib import Path

import numpy as np
from measure import print_table
from sampling import (
    SEED,
    compute_scores,
    compute_speedup,
    get_peer_pool,
    measure_cpu_seconds,
    read_posterior,
    run_nutpie_low_rank,
    run_stan_default,
    warm_up,
)

import bbstan

PEER_TIMEOUT_SECONDS = 400
RADON = [
    f"radon_{structure}_{form}"
    for structure in (
        "hierarchical_intercept",
        "partially_pooled",
        "variable_intercept",
        "variable_intercept_slope",
        "variable_slope",
    )
    for form in ("centered", "noncentered")
]
SMALL = [
    *(f"eight_schools-eight_schools_{form}" for form in ("centered", "noncentered")),
    *(f"seeds_data-seeds_{form}model" for form in ("", "centered_", "stanified_")),
    *(f"radon_mn-{name}" for name in RADON),
    "surgical_data-surgical_model",
    "rats_data-rats_model",
    "GLMM_Poisson_data-GLMM_Poisson_model",
    "GLMM_data-GLMM1_model",
    "pilots-pilots",
    "gp_pois_regr-gp_pois_regr",
    "loss_curves-losscurve_sislob",
    *(f"{name}_data-{name}_model" for name in ("Mh", "Mth", "Mtbh")),
    "irt_2pl-irt_2pl",
]
BRMS = [
    *("re_gauss", "re_bern", "re_pois", "re_negbin", "re_slope", "gauss_re", "pois_re", "pois_re2", "negbin_re"),
    *("categorical_re", "dist_sigma_re", "gr_by", "gr_student", "mm", "mmc", "mv_shared_re"),
    *("spline_s", "spline_t2", "s_by", "s_cc", "gp_approx", "car_icar"),
]  # fmt: skip
LARGE = [
    "radon_mod-radon_county",
    *(f"radon_all-{name}" for name in RADON),
    "lsat_data-lsat_model",
    "butterfly-multi_occupancy",
    "dogs-dogs_nonhierarchical",
    "science_irt-grsm_latent_reg_irt",
    "fims_Aus_Jpn_irt-2pl_latent_reg_irt",
    "timssAusTwn_irt-gpcm_latent_reg_irt",
    "sat-hier_2pl",
    "uk_drivers-state_space_stochastic_level_stochastic_seasonal",
    "mcycle_splines-accel_splines",
    "mcycle_gp-accel_gp",
    "state_wide_presidential_votes-hierarchical_gp",
    "election88-election88_full",
]
SLOW = [
    "traffic_accident_nyc-bym2_offset_only",
    *(f"{data}-logistic_regression_rhs" for data in ("ovarian", "prostate")),
    *(f"ecdc0{month}01-covid19imperial_v{version}" for month in (4, 5) for version in (2, 3)),
]
NAMES = [*SMALL, *(f"brms_{name}" for name in BRMS), *LARGE]


def read_program(arguments, name):
    if not name.startswith("brms_"):
        return read_posterior(arguments.posteriordb, name)
    path = Path(arguments.brms) / name
    return path.with_suffix(".stan").read_text(), json.loads(path.with_suffix(".json").read_text())


def run_peer(peer, *arguments):
    """Return the scores of the first seed on which the peer starts, or None if it fails or times out."""
    for seed in range(2, 5):
        try:
            return get_peer_pool().apply_async(peer, (*arguments, seed)).get(PEER_TIMEOUT_SECONDS)
        except multiprocessing.TimeoutError:
            get_peer_pool().terminate()
            get_peer_pool.cache_clear()
            break
        except RuntimeError:
            continue
    return None


def run_peers(text, data, chains):
    columns = bbstan.Model(text, data).bijector.columns
    variables = dict.fromkeys(column.partition(".")[0] for column in columns)
    return {
        "stan": run_peer(run_stan_default, text, data, len(columns), chains),
        "nutpie": run_peer(run_nutpie_low_rank, text, data, variables, chains),
    }


def read_arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("posteriordb")
    parser.add_argument("brms")
    parser.add_argument("--peers", type=Path)
    parser.add_argument("--only", nargs="*", default=NAMES)
    parser.add_argument("--slow", action="store_const", const=SLOW, default=[])
    return parser.parse_args()


def iter_programs_with_peers(arguments):
    """Yield each name, text, data and the peers' scores, which are cached in the file `--peers`."""
    cache_path = arguments.peers
    peer_scores = json.loads(cache_path.read_text()) if cache_path and cache_path.exists() else {}
    for name in arguments.only + arguments.slow:
        text, data = read_program(arguments, name)
        if name not in peer_scores:
            peer_scores[name] = run_peers(text, data, 1 if name in LARGE + SLOW else 4)
            if cache_path:
                cache_path.write_text(json.dumps(peer_scores, indent=1))
        yield name, text, data, peer_scores[name]


def main():
    warm_up()
    rows, ratios = [], []
    for name, text, data, peers in iter_programs_with_peers(read_arguments(__doc__)):
        if not peers["stan"]:
            continue
        fit, seconds = measure_cpu_seconds(
            lambda text=text, data=data: bbstan.sample(bbstan.Model(text, data), seed=SEED)
        )
        scores = compute_scores(fit.by_chain()[..., : fit.parameter_count], seconds)
        ratios.append([])
        for kind in ("bulk", "tail"):
            speedups = [compute_speedup(scores, peer, kind) for peer in peers.values() if peer]
            ratios[-1] += [speedups[0], min(speedups)]
        cells = [fit.sampler, f"{seconds:.2f}", *(f"{ratio:.1f}" for ratio in ratios[-1])]
        rows.append([name, *cells, "no" if fit.problems else "yes"])

    summaries = {
        "geometric mean": np.exp(np.log(ratios).mean(0)),
        "median": np.median(ratios, 0),
        "worst": np.min(ratios, 0),
    }
    for label, values in summaries.items():
        rows.append([label, "", "", *(f"{ratio:.1f}" for ratio in values), ""])
    header = [
        "Posterior",
        "Sampler",
        "CPU s",
        "x Stan",
        "x better peer",
        "x Stan, tail",
        "x better peer, tail",
    ]
    print_table([*header, "Passes"], rows)


if __name__ == "__main__":
    main()
