"""Reads a user's existing MCMC run as `NutsDraws`, after checking that it belongs to the model."""

import glob
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from bbstan.engines.protocol import Outputs
from bbstan.errors import ArgumentError, DataError
from bbstan.inference.nuts import NutsDraws
from bbstan.inference.provenance import (
    MismatchedRunError,
    find_coarse_columns,
    is_same_model,
    require_same_posterior,
)
from bbstan.model.stan import Model
from bbstan.numerics.arrays import Floats, get_column_variable, to_bracketed_name
from bbstan.results import storage
from bbstan.results.draws import Draws, build_draws_fields

_ACCEPTED_FORMS = (
    "a result of bbstan.sample, a cmdstanpy fit, the paths of Stan CSV files, or an ArviZ object"
)
_ARVIZ_STATISTICS = {
    "lp": "lp__",
    "diverging": "divergent__",
    "energy": "energy__",
    "tree_depth": "treedepth__",
}


@dataclass(frozen=True)
class Chains:
    """Named columns of shape (chains, draws), with names such as `beta[1]` and `lp__`."""

    columns: Mapping[str, Floats]
    max_treedepth: int = 10


def read_external_run(model: Model, run: Any, option: str, seed: int) -> NutsDraws:
    """Read the value of the option `fit` or `reference`, and refuse a run of another program or other data."""
    if isinstance(run, str | PathLike):
        run = sorted(glob.glob(str(run))) if "*" in str(run) else [run]  # noqa: PTH207 (the pattern may be absolute)
    if isinstance(run, list | tuple) and len(run) == 1 and storage.is_result_file(run[0]):
        run = _load_saved_run(run[0], option)
    if type(run) is NutsDraws and is_same_model(run.record, model.to_record()):
        return run
    chains = _read_chains(run, option)
    parameters = _select_parameters(model, chains, option)
    statistics = {name: values for name, values in chains.columns.items() if name.endswith("__")}
    points = require_same_posterior(model, parameters, statistics.get("lp__"), option)

    # The run's generated quantities are used where it has them, since they may be random.
    columns = model.compute_outputs(points[:1], seed).columns
    names = [to_bracketed_name(column) for column in columns]
    if all(name in chains.columns for name in names):
        values = np.stack([chains.columns[name].ravel() for name in names], -1).astype(float)
        if (is_coarse := find_coarse_columns(values, parameters.shape[-1])).any():
            values[:, is_coarse] = model.compute_outputs(points, seed).values[:, is_coarse]
        outputs = Outputs(columns, values)
    else:
        outputs = model.compute_outputs(points, seed)
    chain_count, chain_length = parameters.shape[:2]
    settings = {
        "draws": chain_count * chain_length,
        "chains": chain_count,
        "max_treedepth": chains.max_treedepth,
    }
    return NutsDraws(
        **build_draws_fields("sample", model, outputs, seed, settings), points=points, statistics=statistics
    )


def _load_saved_run(path: str | PathLike[str], option: str) -> NutsDraws:
    """Read the MCMC draws of a saved `sample` or `jackknife` result."""
    record = storage.read_result(path, dict)
    if record["kind"] == "jackknife":
        record |= {
            "method": "sample",
            "settings": {"draws": len(record["draws"]), "chains": record["chain_count"]},
        }
    elif record["kind"] != "nuts":
        raise _build_not_mcmc_error(option, record.get("method", "compare"))
    return NutsDraws.from_record(record)


def _build_not_mcmc_error(option: str, method: str) -> ArgumentError:
    return ArgumentError(f"{option} is a result of {method}, which is not MCMC. Give {_ACCEPTED_FORMS}.")


def _read_chains(run: Any, option: str) -> Chains:
    if isinstance(run, NutsDraws):
        values = run.by_chain()
        statistics = {name: column[:, : values.shape[1]] for name, column in run.statistics.items()}
        return Chains(_split_columns(run.columns, values) | statistics, run.settings.get("max_treedepth", 10))
    if isinstance(run, Draws):
        raise _build_not_mcmc_error(option, run.method)
    if type(run).__name__ == "CmdStanMCMC":
        depth = run.config.method_config.max_depth or 10
        return Chains(_split_columns(run.column_names, run.draws().transpose(1, 0, 2)), depth)
    if hasattr(run, "posterior"):
        return _read_arviz(run, option)
    if isinstance(run, list | tuple) and run and all(isinstance(path, str | PathLike) for path in run):
        return _read_csv_files([Path(path) for path in run])
    raise ArgumentError(f"{option} must be {_ACCEPTED_FORMS}, not {run!r:.60}.")


def _split_columns(names: Sequence[str], values: Floats) -> dict[str, Floats]:
    return dict(zip(names, np.moveaxis(values, -1, 0), strict=True))


def _read_arviz(run: Any, option: str) -> Chains:
    columns = {}
    for name, variable in run.posterior.data_vars.items():
        if not {"chain", "draw"} <= set(variable.dims):
            raise ArgumentError(f"{option} has no dimensions chain and draw for {name}. Unstack it first.")
        values = variable.transpose("chain", "draw", ...).to_numpy()
        for index in np.ndindex(values.shape[2:]):
            columns[to_bracketed_name(".".join([name, *(str(axis_index + 1) for axis_index in index)]))] = (
                values[:, :, *index]
            )
    statistics = getattr(run, "sample_stats", {})
    for arviz_name, stan_name in _ARVIZ_STATISTICS.items():
        if arviz_name in statistics:
            columns[stan_name] = np.asarray(statistics[arviz_name], dtype=float)
    return Chains(columns)


def _read_csv_files(paths: Sequence[Path]) -> Chains:
    headers, chains, depths = zip(*map(_read_csv_file, paths), strict=True)
    for path, header, chain in zip(paths, headers, chains, strict=True):
        if header != headers[0] or len(chain) != len(chains[0]):
            raise DataError(
                f"{path} and {paths[0]} differ in their columns or their number of draws, so they are not "
                "finished chains of one run."
            )
    return Chains(
        _split_columns([to_bracketed_name(name) for name in headers[0]], np.stack(chains)), depths[0]
    )


def _read_csv_file(path: Path) -> tuple[list[str], Floats, int]:
    """Return a Stan CSV file's header, its draws after warm-up, and its limit on the tree depth."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        header, *rows = [line for line in text.splitlines() if line and not line.startswith("#")]
        values = np.loadtxt(rows, delimiter=",", ndmin=2) if rows else np.empty((0, 0))
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read {path} as a Stan CSV file: {error}") from None
    config = dict(re.findall(r"^#\s*(\w+) ?= ?(\w+)", text, flags=re.MULTILINE))
    names = header.split(",")
    if "accept_stat__" not in names or values.shape[1] != len(names):
        raise DataError(f"{path} holds no draws from Stan's sampler. Give the CSV files that `sample` wrote.")
    if config.get("save_warmup") in ("1", "true"):
        warmup = int(config.get("num_warmup", config.get("warmup", 0)))
        values = values[-(-warmup // int(config.get("thin", 1))) :]
    return names, values, int(config.get("max_depth", config.get("max_treedepth", 10)))


def _select_parameters(model: Model, chains: Chains, option: str) -> Floats:
    """Return the model's parameters, in the shape (chains, draws, parameters)."""
    expected = model.bijector.names
    variables = set(map(get_column_variable, model.bijector.columns))
    missing = [name for name in expected if name not in chains.columns]
    unexpected = {name for name in chains.columns if re.split(r"[\[.]", name)[0] in variables} - set(expected)
    if missing or unexpected:
        mismatch = (
            f"lacks {missing[0]}, a parameter" if missing else f"has {min(unexpected)}, which is no parameter"
        )
        raise MismatchedRunError(
            f"{option} {mismatch} of {model.name} with these data. Give a run of this program and data."
        )
    return np.stack([chains.columns[name] for name in expected], axis=-1).astype(float)
