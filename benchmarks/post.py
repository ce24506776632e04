"""The time for the post's 50 bootstrap draws and 10 curves, on one core, excluding compilation."""

import argparse
import subprocess

from measure import measure_mean_seconds, pin_to_single_core, print_table

from bbstan.studies.free_lunch import DEFAULT_SEED, post
from bbstan.studies.free_lunch.data import build_stan_data


def run_post_bootstrap(engine):
    model = post.weighted_model(build_stan_data(DEFAULT_SEED), engine)
    fits = post.bootstrap_fits(model, "multinomial", 50, 1)
    return post.bootstrap_curves(model, fits, 2.0), post.bootstrap_table(model, fits)


def main(quick=False, peer=None):
    """`peer` is a shell command that runs the post's R code, and prints its time in seconds last."""
    with pin_to_single_core():
        durations = {
            engine: measure_mean_seconds(lambda engine=engine: run_post_bootstrap(engine), 1 if quick else 5)
            for engine in ("cmdstan", "embedded")
        }
        peer_seconds = peer and float(subprocess.check_output(peer, shell=True, text=True).split()[-1])
    rows = [
        [f"bbstan, {name}", f"{duration:.2f}", f"{peer_seconds / duration:.0f}x" if peer else ""]
        for name, duration in durations.items()
    ]
    if peer:
        rows.append(["the post's R", f"{peer_seconds:.2f}", ""])
    print_table(["The post's work", "seconds", "vs R"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--peer", help=main.__doc__)
    main(**vars(parser.parse_args()))
