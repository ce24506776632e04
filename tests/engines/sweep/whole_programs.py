"""Whole programs, for what a line in the model block cannot show: parameters, outputs and the Jacobian."""

from collections.abc import Iterator

import numpy as np
from engines.sweep.compare import AGREES, DISAGREES, FALLS_BACK, Comparison
from engines.sweep.forms import DIRECTORY

from bbstan import Model


def _simulate_regression(offset: float, noise: float) -> tuple[dict, np.ndarray]:
    """Data, and points near their optimum, where sufficient statistics could lose their digits."""
    rng = np.random.default_rng(0)
    x = offset + rng.normal(size=500)
    data = {"x": x, "y": offset + 2 * x + noise * rng.normal(size=500), "g": 1 + np.arange(500) % 2}
    optimum = np.array([offset, offset, 2, np.log(noise)])
    return data, optimum + rng.normal(size=(3, 4)) * noise / (20 * (1 + offset))


def compare_whole_programs() -> Iterator[Comparison]:
    for bound in (0.5, np.inf):
        data = {"bound": bound}
        yield from _compare_form("constraints", f"bound {bound}", data, None, 1e-9)
    for offset, noise in [(0, 1), (5000, 1), (1e6, 1), (0, 1e-6), (1000, 1e-4)]:
        yield from _compare_form(
            "regression", f"offset {offset}, noise {noise}", *_simulate_regression(offset, noise), 1e-5
        )


def _compare_form(
    name: str, form: str, data: dict, points: np.ndarray | None, tolerance: float
) -> Iterator[Comparison]:
    text = (DIRECTORY / "programs" / f"{name}.stan").read_text()
    model = Model(text, data)
    if not model.capabilities.in_process:
        yield Comparison(name, form, text, FALLS_BACK)
        return
    reference = model.on("cmdstan")
    if points is None:
        points = np.random.default_rng(0).uniform(-1, 1, (3, model.dims))
    queries = {
        "with the Jacobian": lambda item: np.column_stack(item.log_density_gradient(points, True)),
        "without the Jacobian": lambda item: np.column_stack(item.log_density_gradient(points, False)),
        "outputs": lambda item: item.compute_outputs(points, 1).values,
    }
    same_columns = model.compute_outputs(points, 1).columns == reference.compute_outputs(points, 1).columns
    yield Comparison(name, f"{form}, columns", text, AGREES if same_columns else DISAGREES)
    for query, evaluate in queries.items():
        actual, expected = evaluate(model), evaluate(reference)
        error = np.max(np.abs(actual - expected) / (1 + np.abs(expected).max(axis=0)))
        yield Comparison(
            name, f"{form}, {query}", text, AGREES if error < tolerance else DISAGREES, f"{error:.1g}"
        )
