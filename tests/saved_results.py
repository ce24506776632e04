"""One small result of every kind, and the values that the public API reads from each.

`results/saved/version-1/` holds files that bbstan 0.2.0 wrote. `expected.json` in that directory holds what
`read_public_values` returned for each of them under that release. They stand for users' files: never write them again.
"""

import hashlib
from functools import cache

import numpy as np
import pandas as pd

import bbstan

ROWS = np.arange(30)
SITES_CODE = """data { int N; int J; array[N] int<lower=1, upper=J> site; vector[N] y; } parameters { vector[J] a; }
    model { a ~ normal(0, 5); y ~ normal(a[site], 1); } generated quantities { real gap = a[2] - a[1]; }"""
SITES_DATA = pd.DataFrame(
    {"site": ["north", "south"] * 15, "y": ROWS % 2 + np.cos(ROWS), "school": ROWS // 2}
)
GROUPS_CODE = """data { int J; vector[J] y; } parameters { real mu; real<lower=0> tau; vector[J] z; }
    model { tau ~ normal(0, 2); z ~ std_normal(); y ~ normal(mu + tau * z, 1); }"""
COUNTS_CODE = """data { int N; array[N] int n; array[N] int k; } parameters { real<lower=0, upper=1> p; }
    model { k ~ binomial(n, p); }"""
BIMODAL_CODE = (
    "parameters { real x; } model { target += log_mix(0.3, normal_lpdf(x | -4, 1), normal_lpdf(x | 4, 1)); }"
)
TRUNCATED_CODE = """transformed data { real shift = normal_rng(0, 0.1); } parameters { real x; }
    model { if (x < -1) reject("negative"); x ~ normal(shift, 1); }"""
TUPLE_CODE = "data { tuple(real, vector[2]) t; } parameters { real x; } model { t.2 ~ normal(x, t.1); }"
MODEL_ARGUMENTS = {
    "sites": (SITES_CODE, SITES_DATA),
    "groups": (GROUPS_CODE, {"y": 3 * np.cos(np.arange(14))}),
    "many_groups": (GROUPS_CODE, {"y": 3 * np.cos(np.arange(64))}),
    "counts": (COUNTS_CODE, {"n": [6, 8, 10], "k": [2, 5, 4]}),
    "bimodal": (BIMODAL_CODE,),
    "truncated": (TRUNCATED_CODE,),
    "tuple": (TUPLE_CODE, {"t": (2.0, [1.0, 3.0])}),
    "improper": ("parameters { real x; real y; } model { x ~ normal(0, 1); }",),
}
GIVEN_WEIGHTS = 1 + 0.9 * np.sin(np.arange(20 * 30).reshape(20, 30))


@cache
def get_model(name):
    return bbstan.Model(*MODEL_ARGUMENTS[name], seed=7)


def compute_statistics(data, weights):
    return {"mean (y)": np.average(data["y"], weights=weights), "first": weights[:4].reshape(2, 2)}


RUNS = {
    "sample_modes": lambda: bbstan.sample(get_model("bimodal"), 200, 1, chains=2),
    "bootstrap_cluster": lambda: bbstan.bootstrap(get_model("sites"), 40, 1, cluster="school"),
    "bootstrap_block": lambda: bbstan.bootstrap(
        get_model("sites"), 40, 1, weights="multinomial", block=3, prior_weight="random"
    ),
    "bootstrap_given": lambda: bbstan.bootstrap(get_model("sites"), seed=1, weights=GIVEN_WEIGHTS),
    "bootstrap_counts": lambda: bbstan.bootstrap(
        get_model("counts"), 40, 1, unit="count", cluster=np.arange(24) % 6
    ),
    "bootstrap_marginal": lambda: bbstan.bootstrap(get_model("groups"), 40, 1),
    "statistic_given": lambda: bbstan.bootstrap_statistic(
        compute_statistics, SITES_DATA, seed=1, weights=GIVEN_WEIGHTS
    ),
    "statistic_strata": lambda: bbstan.bootstrap_statistic(
        compute_statistics, SITES_DATA, 40, 1, strata="site"
    ),
    "laplace_marginal": lambda: bbstan.laplace(get_model("groups"), 40, 1),
    "laplace_truncated": lambda: bbstan.laplace(get_model("truncated"), 40, 1, inits={"x": 0.5}),
    "laplace_tuple": lambda: bbstan.laplace(get_model("tuple"), 40, 1),
    "laplace_function": lambda: bbstan.laplace(
        bbstan.FunctionModel(lambda x: (-x @ x / 2, -x), "real x;"), 40, 1
    ),
    "variational_unconverged": lambda: bbstan.variational(
        get_model("sites"), algorithm="advi", family="mean-field", draws=40, seed=1, steps=3
    ),
    "multimodal_modes": lambda: bbstan.multimodal(get_model("bimodal"), 40, 1),
    "multimodal_marginal": lambda: bbstan.multimodal(get_model("many_groups"), 40, 1),
    "multimodal_unreliable": lambda: bbstan.multimodal(get_model("improper"), 40, 1),
    "jackknife_cluster": lambda: bbstan.jackknife(
        get_model("sites"), 1, draws=200, cluster=SITES_DATA["school"]
    ),
    "jackknife_marginal": lambda: bbstan.jackknife(get_model("groups"), 1, draws=200),
    "bagged_marginal": lambda: bbstan.bagged(get_model("groups"), 40, 1, bags=4),
    "compare_modes": lambda: bbstan.compare(get_model("bimodal"), 1, draws=400),
}

RESULT_ATTRIBUTES = [
    "method",
    "columns",
    "titles",
    "seed",
    "settings",
    "engine",
    "versions",
    "diagnostics",
    "values",
    "points",
    "chains",
    "optimum",
    "starts",
    "failed",
    "on_bound",
    "immobile",
    "unweightable",
    "prior_weights",
    "location",
    "scale",
    "covariance",
    "converged",
    "trace",
    "modes",
    "reliable",
    "robust_sd",
    "robust_sd_mcse",
    "robust_sd_sampling_error",
    "bag",
    "retried",
    "r_hat",
    "divergences",
    "statistics",
    "mode_visits",
    "adaptation",
]
COMPARISON_ATTRIBUTES = ["name", "seed", "engine", "reference", "table", "parameters", "error_bars", "modes"]


def read_public_values(result):
    """Return the values of `result` that need no Stan, as JSON data."""
    if isinstance(result, bbstan.Comparison):
        values = {name: getattr(result, name) for name in COMPARISON_ATTRIBUTES}
        values["fits"] = {method: read_public_values(fit) for method, fit in result.fits.items()}
        return convert_to_json(values)
    values = {name: getattr(result, name) for name in RESULT_ATTRIBUTES if hasattr(result, name)}
    values |= {"program": result.record.text, "data": result.record.data, "data_seed": result.record.seed}
    if hasattr(result, "weights"):
        values["weights"] = [result.weights(index) for index in (0, 3)]
    return convert_to_json(values)


def convert_to_json(value):
    """Convert `value` to JSON data. A long array becomes its shape and a digest of its bytes."""
    if isinstance(value, pd.DataFrame):
        value = {"index": value.index.tolist(), "columns": {name: value[name].to_numpy() for name in value}}
    if isinstance(value, dict):
        return {name: convert_to_json(item) for name, item in value.items()}
    if isinstance(value, np.ndarray) and value.dtype.kind in "fib" and value.size > 30:
        return f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()[:16]}"
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [convert_to_json(item) for item in value]
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value


def compute_model_values(result):
    """Return the values of `result` that evaluate its model again, as flat lists of numbers."""
    values = {}
    if result.record.text in (None, TUPLE_CODE):  # Only CmdStan runs tuples, and a compile is slow.
        return values
    if result.method == "jackknife":
        values["influence"] = result.influence(result.columns[0])
    if result.method == "bootstrap":
        values["gradient"] = result.log_density_gradient(result.points + 0.1)[1][:3]
    if result.method in ("laplace", "variational"):
        values["sample"] = result.sample(3, 2).values[:, :2]
    if result.method == "multimodal" and result.reliable:
        values["probability"] = result.probability(result.columns[0], low=0)
        values["mode_of"] = result.mode_of(result.points[:20])
    return {name: np.ravel(value).tolist() for name, value in values.items()}
