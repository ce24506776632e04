"""Drawing the effects of new groups from their density in the program, given the other parameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bbstan.analysis.density_sites import SimulationError
from bbstan.analysis.effects.hierarchy import ELEMENTWISE_KINDS
from bbstan.frontend import Program, ast
from bbstan.frontend.constant_evaluation import evaluate_constant
from bbstan.model.prediction.recorder import (
    EventBlock,
    Parameters,
    Recorder,
    Recording,
    count_positions,
    find_changed_values,
)
from bbstan.numerics.arrays import Floats, Ints

Shapes = Mapping[str, tuple[int, ...]]
KNOWN_GROUPS_ADVICE = (
    "Predict for fitted groups only, or give it a hierarchical density such as `normal(mu, tau)`."
)


def find_grown_shapes(
    program: Program, declarations: Sequence[ast.Declare], fitted: Parameters, data: Mapping[str, Any]
) -> dict[str, tuple[int, ...]]:
    """Return the shape under `data` of each of these parameters that is then larger than it was fitted."""
    shapes = {}
    for declaration in (item for item in declarations if item.name in fitted):
        type_spec, fitted_shape = declaration.type_spec, fitted[declaration.name].shape[1:]
        sizes = (evaluate_constant(size, data) for size in type_spec.shape)
        shape = tuple(int(size or length) for size, length in zip(sizes, fitted_shape, strict=True))
        if shape != fitted_shape:
            shapes[declaration.name] = shape
        if (
            type_spec.kind not in ELEMENTWISE_KINDS
            and shape[type_spec.array_rank :] != fitted_shape[type_spec.array_rank :]
        ):
            cause = "constrains its elements jointly, so it cannot gain one for a new group or row"
            raise SimulationError.from_node(program, declaration, cause, "Predict for fitted groups only.")
    return shapes


def pad_parameters(parameters: Parameters, shapes: Shapes) -> dict[str, Floats]:
    """Return `parameters` with these larger shapes. The new elements are placeholders."""
    padded = dict(parameters)
    for name, shape in shapes.items():
        widths = [(0, size - length) for size, length in zip(shape, parameters[name].shape[1:], strict=True)]
        padded[name] = np.pad(parameters[name], [(0, 0), *widths], mode="edge")
    return padded


class EffectSimulator:
    """Draws the elements by which `shapes` exceed those of `fitted`. `base` was recorded at the padded `fitted`."""

    def __init__(self, recorder: Recorder, base: Recording, fitted: Parameters, shapes: Shapes) -> None:
        self.recorder, self._base, self._shapes = recorder, base, shapes
        self._check_parameters = pad_parameters(fitted, shapes)
        self._masks = {name: np.ones(shape, dtype=bool) for name, shape in shapes.items()}
        for name, mask in self._masks.items():
            mask[tuple(map(slice, fitted[name].shape[1:]))] = False
        self._owners = np.repeat(list(shapes), [mask.sum() for mask in self._masks.values()])
        """The parameter that each new element belongs to."""
        self._grid = np.linspace(0.25, 0.5, len(self._owners))
        self._lower, self._upper = (self._evaluate_bounds(side) for side in ("lower", "upper"))
        self._at_grid = self._record_values(self._grid)
        self._levels = self._order_events(self._locate_elements())
        self.value_count = len(self._owners) + sum(count_positions(blocks) for _, blocks, _ in self._levels)

    def _get_declaration(self, name: str) -> ast.Declare:
        return next(
            item for item in self.recorder.program.get_declarations("parameters") if item.name == name
        )

    def _evaluate_bounds(self, side: str) -> Floats:
        bounds = np.full(len(self._owners), np.inf if side == "upper" else -np.inf)
        for name in self._shapes:
            declaration = self._get_declaration(name)
            if expression := declaration.type_spec.constraints.get(side):
                value = evaluate_constant(expression, self._base.data) if expression.type.is_scalar else None
                if value is None:
                    cause = "has a bound that is not one constant, so a new element cannot be drawn"
                    raise SimulationError.from_node(self.recorder.program, declaration, cause)
                bounds[self._owners == name] = value
        return bounds

    def _set_elements(self, parameters: Parameters, elements: Floats) -> dict[str, Floats]:
        """Write the new `elements` into the padded arrays of `parameters`."""
        for name, mask in self._masks.items():
            parameters[name][:, mask] = elements[..., self._owners == name]
        return dict(parameters)

    def _record_values(self, elements: Floats) -> Floats:
        return self.recorder.record_events(
            self._base.data, self._set_elements(self._check_parameters, elements)
        ).values

    def _locate_elements(self) -> list[tuple[EventBlock, Ints]]:
        """Return the events whose variates are new elements, with those elements' indices."""
        is_new = find_changed_values(self._at_grid, self._record_values(self._grid + 0.25))
        located, counts = [], np.zeros(len(self._grid), dtype=int)
        for block in self._base.blocks:
            events = block.select_events(is_new[block.positions[0]].reshape(len(block), -1).any(axis=1))
            variates = events.get_variates(self._at_grid)
            indices = np.searchsorted(self._grid, variates[0]).clip(max=len(self._grid) - 1)
            np.add.at(counts, indices, 1)
            is_bounded = np.isfinite([self._lower[indices], self._upper[indices]]).any()
            if (
                (variates != self._grid[indices]).any()
                or counts.max() > 1
                or (is_bounded and indices.ndim > 1)
            ):
                cause = "is not the density of a new group's effects alone, so they cannot be drawn from it"
                raise self.recorder.create_error(block.site, cause, "Predict for fitted groups only.")
            located += [(events, indices)] if len(events) else []
        if not counts.all():
            declaration = self._get_declaration(self._owners[counts.argmin()])
            cause = "has no density from which to draw an element for a new group or row"
            raise SimulationError.from_node(self.recorder.program, declaration, cause, KNOWN_GROUPS_ADVICE)
        return located

    def _order_events(
        self, pending: list[tuple[EventBlock, Ints]]
    ) -> list[tuple[Callable[[Parameters], Floats], list[EventBlock], list[Ints]]]:
        """Split the events into levels, each of whose arguments depend only on the elements of earlier levels."""
        levels = []
        while pending:
            elements = self._grid.copy()
            for _, indices in pending:
                elements[indices] += 0.25 * elements[indices] ** 2  # nonlinear, so that no difference cancels
            values = self._record_values(elements)
            masks = [events.find_changed_arguments(self._at_grid, values) for events, _ in pending]
            ready = [
                (events.select_events(~mask), indices[~mask])
                for (events, indices), mask in zip(pending, masks, strict=True)
                if not mask.all()
            ]
            if not ready:
                raise self.recorder.create_error(
                    pending[0][0].site, "makes a new group's effects depend on themselves"
                )
            evaluate, blocks = self.recorder.bind_blocks(self._base, [events for events, _ in ready])
            levels.append((evaluate, blocks, [indices for _, indices in ready]))
            pending = [
                (events.select_events(mask), indices[mask])
                for (events, indices), mask in zip(pending, masks, strict=True)
                if mask.any()
            ]
        return levels

    def extend_parameters(self, fitted: Parameters, generator: np.random.Generator) -> Parameters:
        """Return `fitted` with a draw of every new element."""
        parameters, draw_count = pad_parameters(fitted, self._shapes), len(fitted[""])
        elements = np.tile(self._grid, (draw_count, 1))
        for evaluate, blocks, index_arrays in self._levels:
            values = evaluate(self._set_elements(parameters, elements))
            for events, indices in zip(blocks, index_arrays, strict=True):
                bounds = (self._lower[indices], self._upper[indices])
                distribution = events.create_distribution(
                    values, *(bounds if np.isfinite(bounds).any() else ())
                )
                elements[:, indices] = self.recorder.draw_events(events, distribution, draw_count, generator)
        return self._set_elements(parameters, elements)
