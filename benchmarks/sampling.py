"""`sample` against Stan's default NUTS and nutpie's low-rank sampler, on posteriordb's reference posteriors.

    python benchmarks/sampling.py PATH/TO/posteriordb [--peers FILE] [--only NAME ...]

The measure is the smallest bulk ESS among the parameters for each CPU second, from the program's text to its draws.
All three run on stanli. The peers are slow, so `--peers` keeps their results in a file for the next run.
"""

import argparse
import json
import multiprocessing
import time
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
import nutpie
import stanli
from arviz_stats.base import array_stats
from measure import print_table
from nutpie.compile_stan import CompiledStanModel

import bbstan

SEED = 1
STUCK_ESS = 100
PEER_SECONDS = 120
ONE_CHAIN = {"diamonds-diamonds"}
"""The posteriors on which Stan's default runs one chain, since four would take minutes."""


def read_zipped_json(file):
    with zipfile.ZipFile(file) as archive:
        return json.loads(archive.read(archive.namelist()[0]))


def read_posterior(root, name):
    """Return the program's text and its data."""
    database = Path(root) / "posterior_database"
    posterior = json.loads((database / f"posteriors/{name}.json").read_text())
    text = (database / f"models/stan/{posterior['model_name']}.stan").read_text()
    return text, read_zipped_json(database / f"data/data/{posterior['data_name']}.json.zip")


def iter_reference_posteriors(root):
    """Yield for each name: the program's text, its data, and the file of its reference draws."""
    database = Path(root) / "posterior_database"
    for file in sorted((database / "reference_posteriors/draws/draws").glob("*.json.zip")):
        name = file.name.removesuffix(".json.zip")
        yield name, (*read_posterior(root, name), file)


def measure_cpu_seconds(job):
    start_time = time.process_time()
    result = job()
    return result, time.process_time() - start_time


def compute_scores(draws, seconds):
    """`draws` has shape (chains, draws, parameters)."""
    series = np.moveaxis(draws, -1, 0)
    series = series[np.ptp(series, axis=(1, 2)) > 0]
    tail = array_stats.ess(series, method="tail", prob=(0.05, 0.95))
    return {"seconds": seconds, "bulk": array_stats.ess(series).min(), "tail": tail.min()}


def run_stan_default(text, data, count, chains, seed):
    def run_sampler():
        model = stanli.Model(stan_code=text, data=data)
        return model.sample(chains=chains, seed=seed, refresh=0)

    fit, seconds = measure_cpu_seconds(run_sampler)
    return compute_scores(fit.draws()[..., :count], seconds)


def run_nutpie_low_rank(text, data, variables, chains, seed):
    library = nutpie._lib.StanLibrary(stanli._runtime_lib_path())

    def run_sampler():
        manifest = {"build_id": stanli.build_id(), "mir": stanli.stan_to_mir(text), "name": "program"}
        model = nutpie._lib.StanModel(
            library, {}, {}, {}, SEED, json.dumps({**data, "__stanli": manifest}), None
        )
        compiled = CompiledStanModel(dims={}, _coords={}, code=text, data=None, library=library, model=model)
        # The raw trace spares nutpie the time that its conversion to ArviZ would take.
        options = {"low_rank_modified_mass_matrix": True, "progress_bar": False, "return_raw_trace": True}
        return nutpie.sample(compiled, chains=chains, draws=1000, seed=seed, **options)

    trace, seconds = measure_cpu_seconds(run_sampler)
    chains = [
        np.column_stack([np.array(batch[name].to_pylist()[-1000:]).reshape(1000, -1) for name in variables])
        for batch in trace.get_arrow_trace()[0]
    ]
    return compute_scores(np.stack(chains), seconds)


def warm_up():
    """Exclude the imports and the engine's start-up from every timing."""
    text = "parameters { real<lower=0> x; } model { x ~ gamma(9, 1); }"
    bbstan.sample(bbstan.Model(text), seed=SEED)
    run_stan_default(text, {}, 1, 4, SEED)
    run_nutpie_low_rank(text, {}, ["x"], 4, SEED)


@cache
def get_peer_pool():
    """A peer can hang in an ODE's solver, and only a process can be stopped there."""
    return multiprocessing.get_context("spawn").Pool(1, warm_up)


def retry_until_success(peer, *arguments):
    """Retry a peer with new seeds until it starts, finishes and converges. Failed runs are not counted against it."""
    for seed in range(2, 12):
        try:
            scores = get_peer_pool().apply_async(peer, (*arguments, seed)).get(PEER_SECONDS)
        except multiprocessing.TimeoutError:
            get_peer_pool().terminate()
            get_peer_pool.cache_clear()
        except RuntimeError:
            continue
        else:
            if scores["bulk"] > STUCK_ESS:
                return scores
    raise RuntimeError(f"{peer.__name__} failed on every seed.")


def run_peers(text, data, chains):
    columns = bbstan.Model(text, data).bijector.columns
    variables = dict.fromkeys(column.partition(".")[0] for column in columns)
    return {
        "stan": retry_until_success(run_stan_default, text, data, len(columns), chains),
        "nutpie": retry_until_success(run_nutpie_low_rank, text, data, variables, 4),
    }


def compute_max_error(fit, reference_file):
    """Return the largest difference from the reference in any mean or variance, in Monte Carlo standard errors."""
    chains = read_zipped_json(reference_file)
    names = [name for name in chains[0] if name in fit.columns]
    reference = np.array([[chain[name] for chain in chains] for name in names])
    draws = np.moveaxis(fit.by_chain()[..., [fit.columns.index(name) for name in names]], -1, 0)
    centres, gaps = reference.mean(axis=(1, 2), keepdims=True), []
    for power in (1, 2):
        moments, reference_moments = (draws - centres) ** power, (reference - centres) ** power
        error = np.hypot(array_stats.mcse(moments), array_stats.mcse(reference_moments))
        gaps.append(np.abs(moments.mean(axis=(1, 2)) - reference_moments.mean(axis=(1, 2))) / error)
    return float(np.nanmax(gaps))


def compute_speedup(scores, reference, kind):
    return (scores[kind] / scores["seconds"]) / (reference[kind] / reference["seconds"])


def read_arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("posteriordb")
    parser.add_argument("--peers", type=Path)
    parser.add_argument("--only", nargs="*")
    return parser.parse_args()


def main():
    arguments = read_arguments(__doc__)
    cache_path = arguments.peers
    peer_scores = json.loads(cache_path.read_text()) if cache_path and cache_path.exists() else {}
    warm_up()

    rows, ratios = [], []
    for name, (text, data, reference_file) in iter_reference_posteriors(arguments.posteriordb):
        if arguments.only and name not in arguments.only:
            continue
        if name not in peer_scores:
            peer_scores[name] = run_peers(text, data, 1 if name in ONE_CHAIN else 4)
            if cache_path:
                cache_path.write_text(json.dumps(peer_scores, indent=1))
        fit, seconds = measure_cpu_seconds(
            lambda text=text, data=data: bbstan.sample(bbstan.Model(text, data), seed=SEED)
        )
        scores = compute_scores(fit.by_chain()[..., : fit.parameter_count], seconds)
        ratios.append(
            [
                compute_speedup(scores, peer_scores[name][peer], kind)
                for kind in ("bulk", "tail")
                for peer in ("stan", "nutpie")
            ]
        )
        checks = [f"{compute_max_error(fit, reference_file):.1f}", fit.diagnostics["divergences"]]
        rows.append(
            [name, fit.adaptation, f"{seconds:.2f}", *(f"{ratio:.2f}" for ratio in ratios[-1]), *checks]
        )

    for label, values in (("geometric mean", np.exp(np.log(ratios).mean(0))), ("worst", np.min(ratios, 0))):
        rows.append([label, "", "", *(f"{ratio:.2f}" for ratio in values), "", ""])
    header = ["Posterior", "Adaptation", "CPU s", "x Stan", "x nutpie", "x Stan, tail", "x nutpie, tail"]
    print_table([*header, "Largest error, in MCSEs", "Divergences"], rows)


if __name__ == "__main__":
    main()
