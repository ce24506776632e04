"""Every public function and command, on a small and a large logistic regression, against its peer."""

import argparse
import json
import tempfile
from functools import cache
from pathlib import Path

import cmdstanpy
import numpy as np
import pandas as pd
import stanli
from bootstrap import time_optimize_loop
from bootstrap_models import make_regression_problem
from measure import measure_command, measure_mean_seconds, print_table

import bbstan
from bbstan.engines.cmdstan import compiler

METHODS = ("sample", "bootstrap", "laplace", "variational", "multimodal", "jackknife", "bagged", "compare")


def write_inputs(problem, directory):
    data = problem.data
    (directory / "model.stan").write_text(problem.code)
    (directory / "data.json").write_text(json.dumps(data, default=np.ndarray.tolist))
    pd.DataFrame(data["X"]).add_prefix("X").assign(y=data["y"]).to_csv(directory / "data.csv", index=False)


def make_peer_timers(problem, directory):
    """Return each function's peers, as timers that return seconds for 4,000 draws, excluding compilation."""
    stan, data = cmdstanpy.CmdStanModel(exe_file=compiler.compile_executable(problem.code)), problem.data

    def make_timer(function):
        return lambda: measure_mean_seconds(function, 1, min_calls=1)

    def read_csv_data():
        table = pd.read_csv(directory / "data.csv")
        return {**data, "y": table.pop("y").to_numpy(), "X": table.to_numpy()}

    stanli_nuts = cache(make_timer(lambda: stanli.Model(stan_code=problem.code, data=data).sample(refresh=0)))
    return {
        "sample": {
            "cmdstanpy": make_timer(lambda: stan.sample(data, show_progress=False).draws()),
            "stanli": stanli_nuts,
        },
        "bootstrap": {"`optimize` loop": lambda: 4000 * time_optimize_loop(problem)},
        "laplace": {"cmdstanpy": make_timer(lambda: stan.laplace_sample(data, draws=4000).draws())},
        "variational": {
            "cmdstanpy": make_timer(
                lambda: stan.variational(data, algorithm="fullrank", draws=4000, require_converged=False)
            )
        },
        "multimodal": {"Pathfinder": make_timer(lambda: stan.pathfinder(data, draws=4000).draws())},
        "compare": {"stanli's NUTS": stanli_nuts},
        "Model, CSV": {
            "pandas, then stanli": make_timer(
                lambda: stanli.Model(stan_code=problem.code, data=read_csv_data())
            )
        },
        "Model": {"stanli": make_timer(lambda: stanli.Model(stan_code=problem.code, data=data))},
        "Model, JSON": {
            "stanli": make_timer(lambda: stanli.Model(stan_code=problem.code, data=directory / "data.json"))
        },
    }


def benchmark_problem(problem, directory):
    write_inputs(problem, directory)
    peer_timers, rows = make_peer_timers(problem, directory), []

    def load_model(data=problem.data):
        return bbstan.Model(problem.code, data)

    fit, bijector = bbstan.laplace(load_model(), seed=1), load_model().bijector
    functions = {
        "Model": load_model,
        "Model, JSON": lambda: load_model(directory / "data.json"),
        "Model, CSV": lambda: load_model(directory / "data.csv"),
        "weighted_program": lambda: bbstan.weighted_program(load_model()),
        **{
            name: lambda name=name: getattr(bbstan, name)(load_model(), draws=4000, seed=1)
            for name in METHODS
        },
        "Bijector, there and back": lambda: bijector.inverse(bijector.forward(fit.points)),
        "summary": fit.summary,
    }
    for name, function in functions.items():
        duration = measure_mean_seconds(function, 1, min_calls=1)
        with cmdstanpy.disable_logging():
            peer_seconds = {peer: timer() for peer, timer in peer_timers.get(name, {}).items()}
        command_line = f"{name} model.stan data.json --draws 4000 --seed 1 --out {name}-out"
        rows.append(
            [
                name,
                f"{duration:.3f}",
                "{:.2f} s, {} MB".format(*measure_command(command_line, directory))
                if name in METHODS
                else "",
                ", ".join(
                    f"{seconds / duration:.{int(seconds < 10 * duration)}f}x {peer}"
                    for peer, seconds in peer_seconds.items()
                ),
            ]
        )
    return rows


def main(quick=False):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for problem in [
            make_regression_problem("logistic", 200, 3),
            *[make_regression_problem("logistic", 20_000, 15)] * (not quick),
        ]:
            print_table(
                [problem.name, "Python, s", "Command", "Speed against peers"],
                benchmark_problem(problem, directory),
            )
        command_lines = ["--help", "demo --copy class", "reproduce free-lunch --engine embedded"]
        command_lines += (
            [] if quick else [f"reproduce {study}" for study in ("free-lunch", "constrained", "mixture")]
        )
        rows = []
        for command_line in command_lines:
            measure_command(command_line, directory)  # Warm up the compile cache.
            duration, memory = measure_command(command_line, directory)
            rows.append([f"`bbstan {command_line}`", f"{duration:.2f}", memory])
        print_table(["Command, with a warm cache", "seconds", "peak MB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    main(parser.parse_args().quick)
