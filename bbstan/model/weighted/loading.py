"""Where the analysis meets an engine: evaluating transformed data, and loading and checking the weighted program."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from bbstan.analysis.program_analysis import ProgramAnalysis, ProgramAnalyzer
from bbstan.errors import WeightingError
from bbstan.frontend import Source, ast
from bbstan.frontend.builder import ProgramBuilder
from bbstan.frontend.naming import GIVEN_WEIGHT_COUNT, GIVEN_WEIGHTS, choose_prefix
from bbstan.frontend.program import OUTPUT_BLOCKS
from bbstan.frontend.rewriting import build_statements
from bbstan.model.stan import Model
from bbstan.model.step_limit import get_solver_noise
from bbstan.model.weighted.density import WeightsAsParameters
from bbstan.model.weighted.options import ObservationOptions
from bbstan.transforms.weighting.inputs import WeightInput

_CHECK_RADII = (0.1, 0.5, 1.0, 2.0)
"""The weighted program is checked at one random unconstrained point within each of these distances of 0."""
_GRADIENT_TOLERANCE = 1e-4
"""Relative to 1 plus each component of the gradient."""
_CANCELLATION_TOLERANCE = 1e-9
"""Relative to the largest component, whose rounding error reaches the others."""

_analyzers: WeakKeyDictionary[Model, ProgramAnalyzer] = WeakKeyDictionary()


def get_analyzer(model: Model) -> ProgramAnalyzer:
    """Return the model's analyser, which every method shares."""
    if model not in _analyzers:
        # The same model on another engine has the same program and data objects.
        shared = (
            item for item in _analyzers.values() if item.data is model.data and item.program is model.program
        )
        # The analyser must not refer to its key, or the model would never be freed.
        evaluator = _create_stan_evaluator(model.copy_without_caches())
        _analyzers[model] = next(shared, None) or ProgramAnalyzer(model.program, model.data, evaluator)
    return _analyzers[model]


def analyze_model(
    model: Model, options: ObservationOptions, refuses_ambiguity: bool = True
) -> ProgramAnalysis:
    """Return the model's classified terms and weights, or raise a `WeightingError`."""
    return get_analyzer(model).find_observations(options.to_spec(refuses_ambiguity))


def _create_stan_evaluator(model: Model) -> Callable[[ast.Expr], np.ndarray]:
    @cache
    def run_program(text: str) -> np.ndarray:
        loaded = model.select_fastest_engine().load_variant(text, name="the transformed data")
        return loaded.compute_outputs(np.empty((1, 0)), 1).values[0]

    def evaluate_vector(vector: ast.Expr) -> np.ndarray:
        builder = ProgramBuilder(model.program)
        for block_name in ("model", *OUTPUT_BLOCKS):
            builder.remove_block(block_name)
        name = f"{choose_prefix(model.program)}values"
        builder.append_statements(
            "generated quantities", build_statements("vector[rows($x)] $name = $x;", x=vector, name=name)
        )
        return run_program(builder.to_source().text)

    return evaluate_vector


def load_weighted_density(
    model: Model,
    build_program: Callable[[WeightInput], Source],
    weight_count: int,
    jacobian: bool,
    extra_data: Mapping[str, Any] | None = None,
) -> tuple[Model, WeightsAsParameters]:
    """Load a weighted program. Return the model on the engine that can run it, and the density."""
    name, noise = "the weighted form", get_solver_noise(model.program)
    if model.capabilities.in_process:
        loaded = model.load_variant(
            build_program("parameters").text, extra_data, name=name, jacobian=jacobian
        )
        if loaded.engine.capabilities.in_process:
            return model, WeightsAsParameters(loaded, model.bijector, jacobian, weight_count, noise)
        model = model.on(loaded.engine.name)
    no_weights = {GIVEN_WEIGHT_COUNT: 0, GIVEN_WEIGHTS: np.empty(0), **(extra_data or {})}
    loaded = model.load_variant(
        build_program("switch").text, no_weights, name=name, jacobian=jacobian, transform=model.bijector
    )
    loaded.engine.compile_programs([model.loaded, loaded], jacobian)
    return model, WeightsAsParameters(loaded, model.bijector, jacobian, weight_count, noise)


def check_unit_weight_gradient(model: Model, density: WeightsAsParameters) -> None:
    """Raise a `WeightingError` unless the weighted program has the original's gradient at unit weights."""
    radii = np.array(_CHECK_RADII)[:, None]
    points = radii * np.random.default_rng(0).uniform(-1, 1, (len(radii), model.dims))
    if density.jacobian or any(map(_adds_to_jacobian, model.program.iter_nodes())):
        log_densities, expected = model.log_density_gradient(points, density.jacobian)
    else:
        # Subtracting the constraints' Jacobian is cheaper than loading the original program without it.
        log_densities, expected = model.log_density_gradient(points)
        expected = expected - model.bijector.log_jacobian_gradient(points)
    is_valid = np.isfinite(log_densities) & np.isfinite(expected).all(axis=1)
    if not is_valid.any() or not model.dims:
        return
    expected, actual = (
        expected[is_valid],
        density.evaluate(points[is_valid], np.ones(density.weight_count))[1],
    )
    magnitudes = np.abs(expected)
    tolerance = _GRADIENT_TOLERANCE * (1 + magnitudes) + _CANCELLATION_TOLERANCE * magnitudes.max(
        axis=1, keepdims=True
    )
    # A wrong rewrite differs at every point. Rounding far out in a tail differs only at some.
    if not (np.abs(actual - expected) <= tolerance).all(axis=1).any():
        raise WeightingError(
            f"bbstan's weighted form of {model.name} does not match the original at unit weights, so it was not "
            "used. Perhaps a variable carries one row's data over to the next. If the rows are independent, "
            "declare a vector of weights in the program and name it with weight_variable (--weight-variable)."
        )


def _adds_to_jacobian(node: ast.Node) -> bool:
    return isinstance(node, ast.JacobianIncrement) or (
        isinstance(node, ast.Call) and node.function.endswith("_jacobian")
    )
