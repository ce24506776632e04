"""The default mode search of a program with an explicit ODE solver, under a low limit on the solver's steps.

At a random start the system can be stiff, and one gradient then takes up to a million steps. The limit rejects such
points, and changes no value elsewhere.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bbstan.analysis.multimodality import find_solver_calls
from bbstan.errors import OPTIONAL_STEP_ERRORS
from bbstan.frontend import Program, Source, ast
from bbstan.frontend.builder import ProgramBuilder
from bbstan.frontend.program import DENSITY_BLOCKS
from bbstan.frontend.rewriting import build_expression
from bbstan.model.stan import Model
from bbstan.numerics.optimization import ModeSearch, search_modes
from bbstan.numerics.optimization.maximize import RestrictedTarget
from bbstan.numerics.optimization.multistart import MULTISTART, run_default_search
from bbstan.numerics.target import SOLVER_NOISE


class _StepLimitSettings(NamedTuple):
    max_steps: int = 200
    """Between two output times. That covers some ten oscillations at the default tolerance."""
    min_converged_share: float = 0.25
    """Of the starts, that must reach a mode. With fewer, the limit may have kept the rest from a higher one."""
    max_rejections: int = 30
    """In one run. It is then pressing against the limit, where each trial costs most, and counts as not converged."""


_SETTINGS = _StepLimitSettings()
_CONTROL_INDICES = {"integrate_ode_rk45": 7, "ode_rk45": 4, "ode_ckrk": 4}
"""For each explicit solver, the index of the first of its arguments for two tolerances and the number of steps."""
_DEFAULT_TOLERANCE = "1e-6"


def get_solver_noise(program: Program) -> float:
    """Return `Target.noise` for the program's log density, which is 0 unless it calls one of Stan's solvers."""
    return SOLVER_NOISE * any(not call.overloads for call in find_solver_calls(program))


def limit_solver_steps(program: Program) -> Source | None:
    """Return the program with the limit in each call of an explicit solver, or None if its density has no such call."""

    def get_solver_name(node: ast.Node) -> str | None:
        name = node.function.removesuffix("_tol") if isinstance(node, ast.Call) else None
        return name if name in _CONTROL_INDICES else None

    def limit_call(_original: ast.Node, call: ast.Node) -> ast.Node:
        if not (isinstance(call, ast.Call) and (name := get_solver_name(call))):
            return call
        is_legacy, index = name.startswith("integrate"), _CONTROL_INDICES[name]
        before, after = call.arguments[:index], call.arguments[index:]
        has_controls = bool(after) if is_legacy else call.function != name
        tolerances, after = (
            (after[:2], after[3:]) if has_controls else ([build_expression(_DEFAULT_TOLERANCE)] * 2, after)
        )
        arguments = (*before, *tolerances, ast.IntLiteral(_SETTINGS.max_steps), *after)
        return ast.Call(name if is_legacy else f"{name}_tol", arguments)

    if not any(map(get_solver_name, program.iter_nodes(*DENSITY_BLOCKS))):
        return None
    builder = ProgramBuilder(program)
    builder.rewrite_nodes(limit_call, *DENSITY_BLOCKS)
    builder.remove_block("generated quantities")
    return builder.to_source()


def search_under_step_limit(model: Model) -> ModeSearch | None:
    """Return the modes, confirmed without the limit. None if the limit does not apply, or may have hidden a mode."""
    if not (model.capabilities.in_process and (source := limit_solver_steps(model.program))):
        return None
    target = replace(model.get_hessian_target(), noise=SOLVER_NOISE)
    try:
        loaded = model.load_variant(source.text, name="the form with a step limit", transform=model.bijector)
        limited_target = RestrictedTarget(
            lambda points: loaded.log_density(points, True),
            target.bijector,
            noise=SOLVER_NOISE,
            max_rejections=_SETTINGS.max_rejections,
        )
        search = run_default_search(limited_target)
    except OPTIONAL_STEP_ERRORS:
        return None
    if not search.modes:
        return None
    converged_share = np.any([mode.match_points(search.end_points) for mode in search.modes], axis=0).mean()
    excess = limited_target.log_density(search.end_points)[0].max() - search.get_highest_mode().log_density
    if converged_share < _SETTINGS.min_converged_share or excess > MULTISTART.duplicate_margin:
        return None
    confirmed = search_modes(target, np.array([mode.point for mode in search.modes]))
    return confirmed if confirmed.modes else None
