"""CmdStan's No-U-Turn sampler and its Pathfinder, through cmdstanpy."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from bbstan.engines.cmdstan.stan_csv import read_table
from bbstan.engines.cmdstan.workspace import Workspace, check_for_size_mismatch, extract_reason
from bbstan.engines.protocol import Outputs, Transform
from bbstan.engines.sampling import Chains, NutsSettings, create_sampler_error
from bbstan.errors import EngineError
from bbstan.runtime import processes
from bbstan.runtime.threads import count_cores

_MAX_CHAIN_ID = 2**30


@contextmanager
def _open_cmdstanpy_model(workspace: Workspace, method: str) -> Iterator[Any]:
    import cmdstanpy

    with processes.kill_children_on_signal(), cmdstanpy.disable_logging(), workspace.add_libraries_to_path():
        try:
            yield cmdstanpy.CmdStanModel(exe_file=workspace.executable)
        except (RuntimeError, ValueError) as error:
            if method == "sample":
                raise create_sampler_error(extract_reason(str(error)), _read_consoles(workspace)) from None
            raise EngineError(f"CmdStan's {method} failed: {extract_reason(str(error))}") from None
        finally:
            workspace.check_disk_space()
            check_for_size_mismatch(_read_consoles(workspace))


def _read_consoles(workspace: Workspace) -> str:
    return "\n".join(path.read_text("utf-8", "replace") for path in _list_chain_files(workspace, "*stdout*"))


def run_nuts(workspace: Workspace, transform: Transform, settings: NutsSettings) -> Chains:
    """Run the chains in parallel, each in a process."""
    seed, first_id = settings.seed, 1
    if workspace.data_seed is not None:
        # CmdStan's one seed also draws the transformed data, so the chains' ids pick their random streams.
        seed, first_id = workspace.data_seed, 1 + settings.seed * settings.chains % _MAX_CHAIN_ID
    starts = [
        str(workspace.write_values(f"start{chain}.json", transform.columns, values))
        for chain, values in enumerate(transform.forward(settings.starts))
    ]
    with _open_cmdstanpy_model(workspace, "sample") as model:
        fit = model.sample(
            **workspace.get_cmdstanpy_arguments(),
            seed=seed,
            chains=settings.chains,
            chain_ids=list(range(first_id, first_id + settings.chains)),
            parallel_chains=min(settings.chains, count_cores()),
            inits=starts,
            iter_warmup=settings.warmup,
            iter_sampling=settings.draws,
            adapt_engaged=settings.adapts,
            adapt_delta=settings.adapt_delta if settings.adapts else None,
            max_treedepth=settings.max_treedepth,
            metric=settings.metric,
            inv_metric=settings.inverse_metric,
            step_size=settings.step_size,
            save_diagnostics=True,
            show_progress=False,
        )
    # A diagnostic file holds the sampler's statistics, then the unconstrained point, its momentum and its gradient.
    tables = [read_table(path) for path in _list_chain_files(workspace, "*diagnostic*.csv")]
    names = [name for name in tables[0].columns if name.endswith("__")]
    values = np.stack([table.values for table in tables])
    statistics = {name: values[..., index] for index, name in enumerate(names)}
    points = values[..., len(names) : len(names) + transform.dims]
    if settings.adapts:
        return Chains(points, statistics, np.asarray(fit.inv_metric))
    initial_metric = np.ones(transform.dims) if settings.inverse_metric is None else settings.inverse_metric
    return Chains(points, statistics, np.array([initial_metric] * settings.chains))


def _list_chain_files(workspace: Workspace, pattern: str) -> list[Path]:
    return sorted((workspace.directory / "out").glob(pattern), key=lambda path: (len(path.name), path.name))


def run_pathfinder(workspace: Workspace, draws: int, seed: int) -> Outputs:
    """Return all columns that CmdStan's Pathfinder writes with its default settings."""
    seed = seed if workspace.data_seed is None else workspace.data_seed
    with _open_cmdstanpy_model(workspace, "pathfinder") as model:
        model.pathfinder(**workspace.get_cmdstanpy_arguments(), draws=draws, seed=seed)
    return read_table(_list_chain_files(workspace, "*.csv")[0])
